"""MaxSim, one block of token scores at a time. Backward needs only each query token's winning position.

A group is some queries with the documents that they all meet. Queries are (groups, n, s, width), and
documents (groups, m, t, width).
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, max_pool2d

from ..base.autograd import Context, refuse_double_backward, widened
from ..base.by_rows import cell_budget
from ..base.cuts import spans


def grouped_maxsim(queries: Tensor, documents: Tensor, mask: Tensor | None) -> Tensor:
    """-> (groups, n, m). `mask` is that of the documents' tokens."""
    dtype = widened(torch.promote_types(queries.dtype, documents.dtype))
    if 0 in (*queries.shape, *documents.shape):  # zeros, but in the graph of both
        return 0 * (queries.sum((2, 3), dtype=dtype)[:, :, None] + documents[:, :, :0].sum((2, 3))[:, None])
    return _MaxSim.apply(queries.to(dtype), documents, mask)


class _MaxSim(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, queries: Tensor, documents: Tensor, mask: Tensor | None) -> Tensor:
        (count, n, s, _), (_, m, t, _) = queries.shape, documents.shape
        scores = queries.new_empty(count, m, n)
        winners = None
        if any(ctx.needs_input_grad):
            winners = queries.new_empty(count, m, n, s, dtype=torch.uint8 if t <= 256 else torch.int32)
        for groups, columns in _blocks(queries, documents):
            tokens, sources = _real_tokens(documents, mask, groups, columns)
            tokens = tokens.to(queries.dtype)
            for rows in spans(n, max(1, cell_budget(queries) // (tokens.shape[:3].numel() * s))):
                best, places = _best_tokens(tokens, queries[groups, rows])
                scores[groups, columns, rows] = best.sum(3)
                if winners is not None:
                    places = (
                        places if sources is None else sources.gather(2, places.flatten(2)).view_as(places)
                    )
                    winners[groups, columns, rows] = places
        ctx.save_for_backward(queries, documents, mask, winners)
        return scores.mT.contiguous()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        refuse_double_backward()
        queries, documents, mask, winners = ctx.saved_tensors
        if mask is not None:
            upstream = upstream * mask.any(2)[:, None]
        of_queries = queries.new_zeros(queries.shape) if ctx.needs_input_grad[0] else None
        of_documents = documents.new_empty(documents.shape) if ctx.needs_input_grad[1] else None
        for groups, columns in _blocks(queries, documents):
            tokens = _real_tokens(documents, mask, groups, columns)[0].to(queries.dtype)
            count, m, t, _ = tokens.shape
            # Each of these is (groups, m, n, s): a winner's number among `tokens`, and its pair's gradient.
            firsts = torch.arange(0, count * m * t, t, device=tokens.device).view(count, m, 1, 1)
            numbers = winners[groups, columns] + firsts
            weights = upstream[groups, :, columns].mT[..., None].expand_as(numbers)
            if of_queries is not None:
                of_queries[groups] += _sum_for_queries(tokens, numbers, weights)
            if of_documents is not None:
                of_documents[groups, columns] = _sum_for_documents(queries[groups], numbers, weights, t)
        return of_queries, of_documents, None


def _blocks(queries: Tensor, documents: Tensor) -> Iterator[tuple[slice, slice]]:
    """Runs of groups and of documents. Their tokens are about the side of a square block of scores."""
    count, m, t, _ = documents.shape
    budget, query_tokens = cell_budget(queries), queries.shape[1] * queries.shape[2]
    tokens = max(2 * int(budget**0.5), budget // max(query_tokens, documents.shape[3]))
    return product(spans(count, max(1, tokens // (m * t))), spans(m, max(1, tokens // t)))


def _real_tokens(
    documents: Tensor, mask: Tensor | None, groups: slice, columns: slice
) -> tuple[Tensor, Tensor | None]:
    """A block of documents, and the position that each of its tokens was taken from.

    A masked token is replaced by a real one of its document, which saves masking the scores. A document
    without any becomes zeros.
    """
    block = documents[groups, columns]
    if mask is None:
        return block, None
    real = mask[groups, columns]
    first_real = real.byte().argmax(2, keepdim=True)
    sources = torch.arange(real.shape[2], device=real.device).where(real, first_real)
    stand_ins = block.take_along_dim(first_real[..., None], 2).where(real.any(2)[..., None, None], 0)
    return block.where(real[..., None], stand_ins), sources


def _best_tokens(documents: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Each query token's best score in each document, and its position there: (groups, m, n, s) each."""
    (count, m, t, _), (_, n, s, _) = documents.shape, queries.shape
    scores = documents.flatten(1, 2) @ queries.flatten(1, 2).mT
    # Pooling with the channels last is vectorised on a CPU, and `max` with indices is not.
    best, places = max_pool2d(
        scores.view(count * m, t, 1, n * s).permute(0, 3, 1, 2), (t, 1), return_indices=True
    )
    return best.reshape(count, m, n, s), places.reshape(count, m, n, s)


def _sum_for_queries(tokens: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
    """For each query token, the weighted sum of its winners: (groups, n, s, width)."""
    count, m, n, s = numbers.shape
    bags, weights = (each.movedim(1, 3).reshape(-1, m) for each in (numbers, weights))
    return embedding_bag(bags, tokens.flatten(0, 2), mode="sum", per_sample_weights=weights).view(
        count, n, s, -1
    )


def _sum_for_documents(queries: Tensor, numbers: Tensor, weights: Tensor, t: int) -> Tensor:
    """For each document token, the weighted sum of the query tokens that it won: (groups, m, t, width)."""
    count, m, n, s = numbers.shape
    ordered, order = numbers.flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count * m * t, device=numbers.device))
    voters = torch.arange(count * n * s, device=numbers.device).view(count, 1, n, s).expand_as(numbers)
    sums = embedding_bag(
        voters.flatten()[order],
        queries.flatten(0, 2),
        starts,
        mode="sum",
        per_sample_weights=weights.flatten()[order],
    )
    return sums.view(count, m, t, -1)
