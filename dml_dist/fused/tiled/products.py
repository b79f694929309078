"""The matmuls of the tiled backend: one for a tile's scores, and one for each operand's gradient."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.autograd import detach_number
from ...base.tensors import predates_ampere
from ..operations import MIN_NORM, scaled_product
from ..score import FAR, Positions
from ..score_matrix import ScoreMatrix

HALVES = (torch.bfloat16, torch.float16)


class PreparedRows(NamedTuple):
    """Rows ready for a matmul. The other fields are (rows, 1), or None where they do not apply."""

    rows: Tensor
    norms: Tensor | None  # of the original rows, if the score normalises them
    inverse_norms: Tensor | None  # set if `rows` are left unnormalised, and the products are scaled instead
    squares: Tensor | None  # squared norms after any normalisation, if the score is a distance

    def part(self, span: slice) -> "PreparedRows":
        if span.stop - span.start == len(self.rows):
            return self
        norms, inverse_norms, squares = (None if field is None else field[span] for field in self[1:])
        return PreparedRows(self.rows[span], norms, inverse_norms, squares)

    def compared(self) -> Tensor:
        """The rows that the score compares: normalised, if the score normalises."""
        return self.rows if self.inverse_norms is None else self.rows * self.inverse_norms


class TileScores(NamedTuple):
    scores: Tensor
    close: Positions | None = None  # the entries that may be at distance 0


class Products:
    """Call the methods under no_grad.

    Gradients are with respect to the normalised rows and leave out the matrix's scale, until
    `backward_through_normalization` is applied.
    """

    def __init__(self, matrix: ScoreMatrix) -> None:
        self.matrix = matrix
        self.score = matrix.score
        self.scale = detach_number(matrix.scale)
        self.dtype = matrix.anchors.dtype
        self.matmul_dtype = _dtype_of_products(matrix)
        # Only the last block of references is cached, so that a queue is never copied whole.
        self._last_block: tuple[slice, PreparedRows] | None = None

    @cached_property
    def anchors(self) -> PreparedRows:
        return self._prepare(self.matrix.anchors, self.score.normalized)

    def references(self, columns: slice) -> PreparedRows:
        if self.matrix.references_are_anchors:
            return self.anchors.part(columns)
        if self._last_block is None or self._last_block[0] != columns:
            self._last_block = None  # free the old block before fetching the new one
            self._last_block = columns, self.fetch(columns)
        return self._last_block[1]

    def fetch(self, references: slice | Tensor) -> PreparedRows:
        return self._prepare(self.matrix.references[references], self.score.normalizes_references)

    def prepare_unnormalized(self, rows: Tensor, normalize: bool) -> PreparedRows:
        """`rows` unchanged, with the inverse norms that normalise their products."""
        norms = inverse_norms = squares = None
        if normalize or self.score.euclidean:
            lengths = _lengths(rows, self.dtype)
        if normalize:
            norms = lengths.clamp(min=MIN_NORM)
            # 0 for a zero row, whose weight would swamp the others in float16.
            inverse_norms = (lengths > 0) / norms
        if self.score.euclidean:
            squares = (lengths if inverse_norms is None else lengths * inverse_norms).square()
        return PreparedRows(rows, norms, inverse_norms, squares)

    def scores(self, rows: slice, columns: slice) -> TileScores:
        return self._distances(rows, columns) if self.score.euclidean else self._dot_products(rows, columns)

    def pair_weights(self, grad_logits: Tensor, tile: TileScores) -> Tensor:
        """Turns gradients of the scores, in place, into the weights that `add_gradient` takes."""
        if self.score.power != 1:
            return grad_logits
        weights = grad_logits.div_(tile.scores)
        if tile.close is not None:  # distance 0 has a gradient of 0, as in torch.cdist
            weights[tile.close] = weights[tile.close].masked_fill_(tile.scores[tile.close] == 0, 0)
        return weights

    def add_gradient(
        self, gradient: Tensor, weights: Tensor, rows: PreparedRows, others: PreparedRows
    ) -> None:
        """Adds to `gradient` that of `rows`, from their pairs with `others`. `weights` is (rows, others)."""
        if weights.dtype == others.rows.dtype:
            gradient.addmm_(weights, others.rows, alpha=self._gradient_factor)
        else:
            gradient.add_(self._gradient_in_half(weights, others))
        self._add_distance_gradient(gradient, weights, rows)

    def add_gradient_per_anchor(self, gradient: Tensor, weights: Tensor, others: Tensor) -> None:
        """Like `add_gradient` for all anchors, with separate `others` for each: (anchors, others, width)."""
        gradient.unsqueeze(1).baddbmm_(weights.unsqueeze(1), others, alpha=self._gradient_factor)
        self._add_distance_gradient(gradient, weights, self.anchors)

    def backward_through_normalization(self, gradient: Tensor, operand: PreparedRows) -> Tensor:
        """Turns `gradient`, in place, into that of the original rows.

        Returns (rows, 1): for a dot product, each row's part of the scale's gradient.
        """
        compared = operand.compared()
        along = (gradient * compared).sum(1, keepdim=True)
        if operand.norms is None:
            gradient.mul_(self.scale)
        else:
            gradient.addcmul_(compared, along, value=-1).mul_(self.scale / operand.norms)
        return along

    def _prepare(self, given: Tensor, normalize: bool) -> PreparedRows:
        # Rows with a large norm would overflow float16.
        if normalize and self.matmul_dtype == torch.float16 != given.dtype:
            norms = _lengths(given, self.dtype).clamp_(min=MIN_NORM)
            return self.prepare_unnormalized((given / norms).half(), normalize)._replace(norms=norms)
        rows = given if given.dtype == self.matmul_dtype else given.to(self.matmul_dtype)
        # Dividing would round half precision a second time.
        if not normalize or self.matmul_dtype != self.dtype:
            return self.prepare_unnormalized(rows, normalize)
        lengths = _lengths(rows, self.dtype)
        norms = lengths.clamp(min=MIN_NORM)
        squares = lengths.div_(norms).square_() if self.score.euclidean else None
        return PreparedRows(rows / norms, norms, None, squares)

    def _dot_products(self, rows: slice, columns: slice) -> TileScores:
        anchors = self.anchors.part(rows)
        references = self.references(columns)
        is_scale_on_host = not isinstance(self.scale, Tensor) or self.scale.is_cpu
        if is_scale_on_host and self.matmul_dtype == self.dtype:
            return TileScores(scaled_product(anchors.rows, references.rows.T, float(self.scale)))
        products = self._product(anchors.rows, references.rows.T)
        products.mul_(self.scale if anchors.inverse_norms is None else anchors.inverse_norms * self.scale)
        if references.inverse_norms is not None:
            products.mul_(references.inverse_norms.T)
        return TileScores(products)

    def _distances(self, rows: slice, columns: slice) -> TileScores:
        anchors = self.anchors.part(rows)
        references = self.references(columns)
        assert anchors.squares is not None and references.squares is not None
        squared = (anchors.squares + references.squares.T).addmm_(anchors.rows, references.rows.T, alpha=-2)
        self.matrix.relation.add_to_self_pairs(squared, rows, columns, FAR)
        close = self.score.recompute_close_entries(squared, anchors.squares, anchors.rows, references.rows)
        distances = squared.sqrt_() if self.score.power == 1 else squared
        return TileScores(distances.neg_(), close)

    @property
    def _gradient_factor(self) -> int:
        """The gradient of a score with respect to one row is this factor * weight * the other row."""
        return {None: 1, 1: -1, 2: 2}[self.score.power]

    def _add_distance_gradient(self, gradient: Tensor, weights: Tensor, rows: PreparedRows) -> None:
        """A distance's gradient also has a term along the row itself, which normalisation would remove."""
        if self.score.euclidean and not self.score.normalized:
            gradient.addcmul_(rows.rows, weights.sum(1, keepdim=True), value=-self._gradient_factor)

    def _gradient_in_half(self, weights: Tensor, others: PreparedRows) -> Tensor:
        weights = weights if others.inverse_norms is None else weights * others.inverse_norms.T
        if others.rows.dtype == torch.bfloat16:
            return self._product(weights.bfloat16(), others.rows)
        # float16 would flush small weights to zero, so each row is scaled up first.
        largest = torch.linalg.vector_norm(weights, torch.inf, dim=1, keepdim=True).clamp_(min=1e-30)
        return self._product((weights / largest).half(), others.rows).mul_(largest)

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        if left.dtype == self.dtype:
            return torch.mm(left, right)
        return torch.mm(left, right, out_dtype=self.dtype)


def _dtype_of_products(matrix: ScoreMatrix) -> torch.dtype:
    anchors, operands = matrix.anchors, matrix.matmul_dtype
    # A distance's gradient is a difference of close terms, which half precision would lose.
    if operands is None or operands not in HALVES or matrix.score.euclidean:
        return anchors.dtype
    if not anchors.is_cuda or torch.version.hip:  # only CUDA has mm(out_dtype=)
        return anchors.dtype
    if operands == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        return anchors.dtype  # mm(out_dtype=) would raise
    return anchors.dtype if operands == torch.bfloat16 and predates_ampere(anchors.device) else operands


def _lengths(rows: Tensor, dtype: torch.dtype) -> Tensor:
    # A CPU's vector_norm is many times slower on transposed rows, such as class weights.
    if rows.is_cpu and rows.stride(-1) != 1:
        return rows.to(dtype).square().sum(-1, keepdim=True).sqrt_()
    return torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=dtype)
