"""The Triton kernels of one reduction. Importing this imports Triton.

A program holds one block of rows in registers and loops over a range of the other operand's rows.
`forward_kernel` holds anchors; `gradient_kernel` holds the operand whose gradient it writes. For positives,
both operands are visited in class order, so the range is short. The range is split over the second grid axis,
so that a few anchors still fill the device, and the caller adds up the parts.
"""

import triton
import triton.language as tl

LOGSUMEXP, CIRCLE, SUM, HINGE, SOFTPLUS = map(tl.constexpr, range(5))
MASKED = tl.constexpr(-1e35)
NOTHING = tl.constexpr(-1e30)  # the log-sum-exp of no pairs
SLAB = tl.constexpr(64)  # the columns multiplied at a time, when a whole row does not fit in a program
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _as_operand(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and DTYPE == tl.bfloat16:
        # The interpreter can neither round to bfloat16 nor multiply it, so the bits are rounded in float32.
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        operand = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        operand = values.to(DTYPE)
    return operand


@triton.jit
def _nearest_tf32(values: tl.tensor) -> tl.tensor:
    return ((values.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13).to(tl.float32, bitcast=True)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "tf32":  # tl.dot would truncate the operands, which shrinks every product
        left, right = _nearest_tf32(left), _nearest_tf32(right)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def _range(
    first: tl.tensor,
    end: tl.tensor,
    held: tl.tensor,
    others: tl.tensor,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """This program's range of the other operand's rows, within `first` and `end` if they are given."""
    if first is None:
        start = tl.full((), 0, tl.int64)
        stop = start + others
    else:
        top = tl.program_id(0).to(tl.int64) * HELD
        start = tl.load(first + top)
        stop = tl.load(end + tl.minimum(top + HELD, held) - 1)
    share = tl.cdiv(tl.cdiv(stop - start, STEP), tl.num_programs(1)) * STEP
    start += tl.program_id(1) * share
    return start, tl.minimum(stop, start + share)


@triton.jit
def _rows_at(order: tl.tensor, indices: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return indices if order is None else tl.load(order + indices, valid, 0)


@triton.jit
def _load(
    matrix: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    inside = valid[:, None] & (columns < WIDTH)[None, :]
    return _as_operand(tl.load(matrix + rows[:, None] * WIDTH + columns[None, :], inside, 0.0), DTYPE)


@triton.jit
def _wide_products(
    x: tl.tensor,
    x_rows: tl.tensor,
    x_valid: tl.tensor,
    y: tl.tensor,
    y_rows: tl.tensor,
    y_valid: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    products = tl.zeros((x_rows.shape[0], y_rows.shape[0]), tl.float32)
    for left in range(0, WIDTH, SLAB):
        columns = left + tl.arange(0, SLAB)
        x_slab = _load(x, x_rows, x_valid, columns, WIDTH, DTYPE)
        y_slab = _load(y, y_rows, y_valid, columns, WIDTH, DTYPE)
        products = _dot(x_slab, tl.trans(y_slab), products, PRECISION)
    return products


@triton.jit
def _scores(
    products: tl.tensor,
    a: tl.tensor,
    a_valid: tl.tensor,
    r: tl.tensor,
    r_valid: tl.tensor,
    metric: tl.tuple,
    labels: tl.tuple,
    POWER: tl.constexpr,
    POSITIVES: tl.constexpr,
) -> tl.tuple:
    """A tile's scores, and the mask of the pairs that count. `a` and `r` are broadcast row indices."""
    anchor_inverse_norms, ref_inverse_norms, anchor_squares, ref_squares = metric
    anchor_classes, ref_classes, self_index = labels
    scores = products
    if anchor_inverse_norms is not None:
        scores *= tl.load(anchor_inverse_norms + a, a_valid, 1.0)
    if ref_inverse_norms is not None:
        scores *= tl.load(ref_inverse_norms + r, r_valid, 1.0)
    if POWER != 0:
        squares = tl.load(anchor_squares + a, a_valid, 0.0) + tl.load(ref_squares + r, r_valid, 0.0)
        squared = tl.maximum(squares - 2 * scores, 0.0)
        scores = squared if POWER == 2 else tl.sqrt_rn(squared)
    counted = a_valid & r_valid
    if anchor_classes is not None:
        same = tl.load(anchor_classes + a, a_valid, 0) == tl.load(ref_classes + r, r_valid, 0)
        counted &= same if POSITIVES else ~same
        if self_index is not None:
            counted &= tl.load(self_index + a, a_valid, 0) != r
    return scores, counted


@triton.jit
def _log1p_exp_negative(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.where(small < 1e-3, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.where(x >= 0, 1.0, small) / (1 + small)


@triton.jit
def _terms(
    logits: tl.tensor, counted: tl.tensor, gamma: tl.tensor, gap: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """Each pair's term (its exponent, for a log-sum-exp), and the term's derivative in the logit."""
    grad_logits = tl.full(logits.shape, 1.0, tl.float32)
    if KIND == LOGSUMEXP:
        terms = tl.where(counted, logits, MASKED)
    elif KIND == CIRCLE:
        grad_logits = tl.maximum(logits / gamma + gap, 0.0)
        terms = tl.where(counted, logits * grad_logits, MASKED)
    elif KIND == SUM:
        terms = tl.where(counted, logits, 0.0)
        grad_logits = tl.where(counted, 1.0, 0.0)
    elif KIND == HINGE:
        grad_logits = tl.where(counted & (logits > 0), 1.0, 0.0)
        terms = logits * grad_logits
    else:
        uncapped = tl.maximum(logits, 0.0) + _log1p_exp_negative(logits)
        headroom = gap - uncapped
        terms = tl.where(counted, tl.minimum(uncapped, gap) - _log1p_exp_negative(headroom), 0.0)
        grad_logits = tl.where(counted, _sigmoid(logits) * _sigmoid(headroom), 0.0)
    return terms, grad_logits


@triton.jit
def _add_gradient(
    gradient: tl.tensor,
    weight_sums: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    others: tl.tensor,
    inverse_norms: tl.tensor,
    POWER: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Adds weights @ others to `gradient`. For a distance, `weight_sums` * the row is subtracted later."""
    if POWER == 1:
        weights = tl.where(scores > 0, -weights, 0.0) / tl.where(scores > 0, scores, 1.0)
    elif POWER == 2:
        weights *= -2
    if inverse_norms is not None:
        weights *= inverse_norms
    if DTYPE == tl.float16:  # its narrow range would flush small weights to zero
        unit = tl.maximum(tl.max(tl.abs(weights), 1), 1e-30)[:, None]
        rounded = (weights / unit).to(tl.float16)
        gradient += tl.dot(rounded, others) * unit
        weights = rounded.to(tl.float32) * unit
    else:
        rounded = _as_operand(weights, DTYPE)
        gradient = _dot(rounded, others, gradient, PRECISION)
        weights = rounded.to(tl.float32)
    if POWER != 0:  # summed after rounding, so that the gradient's two terms still cancel for close rows
        weight_sums += tl.sum(weights if inverse_norms is None else weights / inverse_norms, 1)
    return gradient, weight_sums


@triton.jit
def _distance_gradient(
    weight_sums: tl.tensor, held: tl.tensor, inverse_norms: tl.tensor, rows: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    if inverse_norms is not None:
        weight_sums *= tl.load(inverse_norms + rows, valid, 1.0)
    return weight_sums[:, None] * held.to(tl.float32)


@triton.jit
def forward_kernel(
    rows: tl.tuple,  # anchors (B, WIDTH), refs (K, WIDTH), and the counts B and K
    # Anchor_inverse_norms, ref_inverse_norms, anchor_squares, ref_squares: each a vector or None.
    metric: tl.tuple,
    labels: tl.tuple,  # anchor_classes, ref_classes, self_index: likewise
    ranges: tl.tuple,  # ref_order, first, end: likewise
    logit: tl.tuple,  # scale (0-dim), bias (B,), gamma, gap (or a softplus's cap)
    sums: tl.tensor,  # out (4, parts, B): running_max, total, grad_bias, grad_scale
    grad_anchor: tl.tensor,  # out (parts, B, WIDTH), or None
    KIND: tl.constexpr,
    POSITIVES: tl.constexpr,
    POWER: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
    GRAD_BIAS: tl.constexpr,
    GRAD_SCALE: tl.constexpr,
) -> None:
    anchors, refs, anchor_count, ref_count = rows
    ref_order, first, end = ranges
    a = tl.program_id(0).to(tl.int64) * HELD + tl.arange(0, HELD)
    a_valid = a < anchor_count
    columns = tl.arange(0, COLUMNS)
    held = _load(anchors, a, a_valid, columns, WIDTH, DTYPE)
    logit_scale = tl.load(logit[0])
    bias = tl.load(logit[1] + a, a_valid, 0.0)[:, None]

    running_max = tl.full((HELD,), NOTHING, tl.float32)
    total = tl.zeros((HELD,), tl.float32)
    grad_bias = tl.zeros((HELD,), tl.float32)
    grad_scale = tl.zeros((HELD,), tl.float32)
    weight_sums = tl.zeros((HELD,), tl.float32)
    gradient = tl.zeros((HELD, COLUMNS), tl.float32)
    start, stop = _range(first, end, anchor_count, ref_count, HELD, STEP)
    for index in range(start, stop, STEP):
        indices = index + tl.arange(0, STEP).to(tl.int64)
        r_valid = indices < stop
        r = _rows_at(ref_order, indices, r_valid)
        if WIDTH <= COLUMNS:
            others = _load(refs, r, r_valid, columns, WIDTH, DTYPE)
            products = _dot(held, tl.trans(others), None, PRECISION)
        else:
            products = _wide_products(anchors, a, a_valid, refs, r, r_valid, WIDTH, DTYPE, PRECISION)
        scores, counted = _scores(
            products,
            a[:, None],
            a_valid[:, None],
            r[None, :],
            r_valid[None, :],
            metric,
            labels,
            POWER,
            POSITIVES,
        )
        terms, grad_logits = _terms(scores * logit_scale + bias, counted, logit[2], logit[3], KIND)
        if KIND <= CIRCLE:
            new_max = tl.maximum(running_max, tl.max(terms, 1))
            decay = tl.exp(running_max - new_max)
            running_max = new_max
            total *= decay
            grad_bias *= decay
            grad_scale *= decay
            weight_sums *= decay
            gradient *= decay[:, None]
            terms = tl.exp(terms - running_max[:, None])
            grad_logits *= terms
        total += tl.sum(terms, 1)
        if GRAD_BIAS:
            grad_bias += tl.sum(grad_logits, 1)
        if GRAD_SCALE:
            grad_scale += tl.sum(grad_logits * scores, 1)
        if grad_anchor is not None:
            inverse_norms = None if metric[1] is None else tl.load(metric[1] + r, r_valid, 1.0)[None, :]
            gradient, weight_sums = _add_gradient(
                gradient, weight_sums, grad_logits, scores, others, inverse_norms, POWER, DTYPE, PRECISION
            )

    out = tl.program_id(1).to(tl.int64) * anchor_count + a
    plane = tl.num_programs(1).to(tl.int64) * anchor_count
    tl.store(sums + out, running_max, a_valid)
    tl.store(sums + plane + out, total, a_valid)
    tl.store(sums + 2 * plane + out, grad_bias, a_valid)
    tl.store(sums + 3 * plane + out, grad_scale, a_valid)
    if grad_anchor is not None:
        if POWER != 0:
            gradient -= _distance_gradient(weight_sums, held, metric[0], a, a_valid)
        inside = a_valid[:, None] & (columns < WIDTH)[None, :]
        tl.store(grad_anchor + out[:, None] * WIDTH + columns[None, :], gradient, inside)


@triton.jit
def gradient_kernel(
    rows: tl.tuple,  # as in forward_kernel; `first` and `end` are those of the held operand
    metric: tl.tuple,
    labels: tl.tuple,
    ranges: tl.tuple,
    logit: tl.tuple,
    upstream: tl.tuple,  # value (B,), factor (B,)
    out: tl.tensor,  # out (parts, held rows, WIDTH)
    KIND: tl.constexpr,
    POSITIVES: tl.constexpr,
    POWER: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    HELD: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
    HOLDS_ANCHORS: tl.constexpr,
) -> None:
    ref_order, first, end = ranges
    X: tl.constexpr = 0 if HOLDS_ANCHORS else 1  # the held operand's index in `rows` and `metric`
    Y: tl.constexpr = 1 - X
    x, y, x_count, y_count = rows[X], rows[Y], rows[2 + X], rows[2 + Y]
    x_indices = tl.program_id(0).to(tl.int64) * HELD + tl.arange(0, HELD)
    x_valid = x_indices < x_count
    x_rows = x_indices if HOLDS_ANCHORS else _rows_at(ref_order, x_indices, x_valid)
    columns = tl.arange(0, COLUMNS)
    held = _load(x, x_rows, x_valid, columns, WIDTH, DTYPE)
    logit_scale = tl.load(logit[0])

    weight_sums = tl.zeros((HELD,), tl.float32)
    gradient = tl.zeros((HELD, COLUMNS), tl.float32)
    start, stop = _range(first, end, x_count, y_count, HELD, STEP)
    for index in range(start, stop, STEP):
        y_indices = index + tl.arange(0, STEP).to(tl.int64)
        y_valid = y_indices < stop
        y_rows = _rows_at(ref_order, y_indices, y_valid) if HOLDS_ANCHORS else y_indices
        others = _load(y, y_rows, y_valid, columns, WIDTH, DTYPE)
        products = _dot(held, tl.trans(others), None, PRECISION)
        if HOLDS_ANCHORS:
            a, a_valid, r, r_valid = x_rows[:, None], x_valid[:, None], y_rows[None, :], y_valid[None, :]
        else:
            a, a_valid, r, r_valid = y_rows[None, :], y_valid[None, :], x_rows[:, None], x_valid[:, None]
        scores, counted = _scores(products, a, a_valid, r, r_valid, metric, labels, POWER, POSITIVES)
        logits = scores * logit_scale + tl.load(logit[1] + a, a_valid, 0.0)
        terms, grad_logits = _terms(logits, counted, logit[2], logit[3], KIND)
        if KIND <= CIRCLE:
            grad_logits *= tl.exp(terms - tl.load(upstream[0] + a, a_valid, 0.0))
        grad_logits *= tl.load(upstream[1] + a, a_valid, 0.0)
        inverse_norms = None if metric[Y] is None else tl.load(metric[Y] + y_rows, y_valid, 1.0)[None, :]
        gradient, weight_sums = _add_gradient(
            gradient, weight_sums, grad_logits, scores, others, inverse_norms, POWER, DTYPE, PRECISION
        )

    if POWER != 0:
        gradient -= _distance_gradient(weight_sums, held, metric[X], x_rows, x_valid)
    indices = tl.program_id(1).to(tl.int64) * x_count + x_rows
    inside = x_valid[:, None] & (columns < WIDTH)[None, :]
    tl.store(out + indices[:, None] * WIDTH + columns[None, :], gradient, inside)
