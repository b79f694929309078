"""ColBERT's late interaction (Khattab and Zaharia, 2020), one block of token scores at a time.

Backward needs only the position of each query token's best match. Internally, queries are
(groups, n, s, width) and documents (groups, m, t, width): a group's queries meet all of its documents.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, max_pool2d

from ..base.autograd import Context, refuse_double_backward
from ..base.checks import read_embeddings, require_tensor
from ..base.chunked import chunk_budget
from ..base.tensors import split_range, widen_dtype, without_autocast
from ..errors import InputError


@torch.compiler.disable
def maxsim(
    queries: Tensor, documents: Tensor, query_mask: Tensor | None = None, document_mask: Tensor | None = None
) -> Tensor:
    """For each query token the largest dot product with a token of the document, summed over the query.

    (n, s, width), (m, t, width) -> (n, m). Documents of (n, m, t, width) are each query's own m candidates.
    A mask has its tensor's shape without the width, and is true or 1 for real tokens. A masked token never
    counts, and a document without tokens scores 0. Half precision is computed and returned in float32.

    Neither pass holds all the token scores. Collectives: none.
    """
    read_embeddings("queries", queries)
    read_embeddings("documents", documents)
    has_own = documents.ndim == 4 and len(documents) == len(queries)
    if queries.ndim != 3 or not (documents.ndim == 3 or has_own) or queries.shape[-1] != documents.shape[-1]:
        raise InputError(
            "queries must be (n, s, width), and documents (m, t, width) or (n, m, t, width), but they are "
            f"{tuple(queries.shape)} and {tuple(documents.shape)}"
        )
    if query_mask is not None:
        queries = queries.where(_read_mask("query_mask", query_mask, queries)[..., None], 0)
    mask = None if document_mask is None else _read_mask("document_mask", document_mask, documents)
    with without_autocast(queries.device):
        if has_own:
            return _grouped_maxsim(queries[:, None], documents, mask)[:, 0]
        return _grouped_maxsim(queries[None], documents[None], None if mask is None else mask[None])[0]


def _read_mask(name: str, mask: Tensor, tokens: Tensor) -> Tensor:
    require_tensor(name, mask)
    if mask.shape != tokens.shape[:-1]:
        raise InputError(
            f"{name} has shape {tuple(mask.shape)}, but its tokens are {tuple(tokens.shape[:-1])}"
        )
    return mask.to(tokens.device, torch.bool)


def _grouped_maxsim(queries: Tensor, documents: Tensor, mask: Tensor | None) -> Tensor:
    """-> (groups, n, m). `mask` is that of the documents' tokens."""
    dtype = widen_dtype(torch.promote_types(queries.dtype, documents.dtype))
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
            for rows in split_range(n, max(1, chunk_budget(queries) // (tokens.shape[:3].numel() * s))):
                best, indices = _best_tokens(tokens, queries[groups, rows])
                scores[groups, columns, rows] = best.sum(3)
                if winners is not None and sources is not None:
                    indices = sources.gather(2, indices.flatten(2)).view_as(indices)
                if winners is not None:
                    winners[groups, columns, rows] = indices
        ctx.save_for_backward(queries, documents, mask, winners)
        return scores.mT.contiguous()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        refuse_double_backward()
        queries, documents, mask, winners = ctx.saved_tensors
        if mask is not None:
            upstream = upstream * mask.any(2)[:, None]
        grad_queries = queries.new_zeros(queries.shape) if ctx.needs_input_grad[0] else None
        grad_documents = documents.new_empty(documents.shape) if ctx.needs_input_grad[1] else None
        for groups, columns in _blocks(queries, documents):
            tokens = _real_tokens(documents, mask, groups, columns)[0].to(queries.dtype)
            count, m, t, _ = tokens.shape
            # Each of these is (groups, m, n, s): a winner's number among `tokens`, and its pair's gradient.
            firsts = torch.arange(0, count * m * t, t, device=tokens.device).view(count, m, 1, 1)
            numbers = winners[groups, columns] + firsts
            weights = upstream[groups, :, columns].mT[..., None].expand_as(numbers)
            if grad_queries is not None:
                grad_queries[groups] += _sum_for_queries(tokens, numbers, weights)
            if grad_documents is not None:
                grad_documents[groups, columns] = _sum_for_documents(queries[groups], numbers, weights, t)
        return grad_queries, grad_documents, None


def _blocks(queries: Tensor, documents: Tensor) -> Iterator[tuple[slice, slice]]:
    """Slices of groups and of documents, sized so that a block of token scores is roughly square."""
    count, m, t, _ = documents.shape
    budget, query_tokens = chunk_budget(queries), queries.shape[1] * queries.shape[2]
    tokens = max(2 * int(budget**0.5), budget // max(query_tokens, documents.shape[3]))
    return product(split_range(count, max(1, tokens // (m * t))), split_range(m, max(1, tokens // t)))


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
    replacements = block.take_along_dim(first_real[..., None], 2).where(real.any(2)[..., None, None], 0)
    return block.where(real[..., None], replacements), sources


def _best_tokens(documents: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Each query token's best score in each document, and its position there: (groups, m, n, s) each."""
    (count, m, t, _), (_, n, s, _) = documents.shape, queries.shape
    scores = documents.flatten(1, 2) @ queries.flatten(1, 2).mT
    # Pooling with the channels last is vectorised on a CPU, and `max` with indices is not.
    channels_last = scores.view(count * m, t, 1, n * s).permute(0, 3, 1, 2)
    best, indices = max_pool2d(channels_last, (t, 1), return_indices=True)
    return best.reshape(count, m, n, s), indices.reshape(count, m, n, s)


def _sum_for_queries(tokens: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
    """For each query token, the weighted sum of its winners: (groups, n, s, width)."""
    count, m, n, s = numbers.shape
    bags, weights = (each.movedim(1, 3).reshape(-1, m) for each in (numbers, weights))
    sums = embedding_bag(bags, tokens.flatten(0, 2), mode="sum", per_sample_weights=weights)
    return sums.view(count, n, s, -1)


def _sum_for_documents(queries: Tensor, numbers: Tensor, weights: Tensor, t: int) -> Tensor:
    """For each document token, the weighted sum of the query tokens that it won: (groups, m, t, width)."""
    count, m, n, s = numbers.shape
    ordered, order = numbers.flatten().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count * m * t, device=numbers.device))
    query_tokens = torch.arange(count * n * s, device=numbers.device).view(count, 1, n, s).expand_as(numbers)
    sums = embedding_bag(
        query_tokens.flatten()[order],
        queries.flatten(0, 2),
        starts,
        mode="sum",
        per_sample_weights=weights.flatten()[order],
    )
    return sums.view(count, m, t, -1)
