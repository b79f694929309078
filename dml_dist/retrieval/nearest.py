"""Each query's nearest neighbours among one rank's references. No collectives.

A float32 search finds a few more candidates than needed, and exact scores order them. If ties, rounding or
exclusions leave doubt that the candidates hold the true neighbours, all exact scores are scanned.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..base.chunked import chunk_budget
from ..base.tensors import split_range
from ..fused.operations import MIN_NORM
from .corpus import Corpus, QueryBlock
from .exact_scores import Euclidean, Metric, key_bits, sort_keys

SPARE = 8  # candidates beyond those asked for
RETRY_FACTOR = 4  # a query whose candidates were too few is searched once more, for this many times as many
SCAN_SHARE = 16  # with more than 1 candidate per this many references, a scan is faster than fetching them
BLOCK_VALUES = 2**23  # of the references that are converted to float32 at once
TF32_ERROR = 2**-9  # of a dot product, relative to the product of the norms


class Neighbours(NamedTuple):
    """(queries, n) each. Empty entries hold -inf and -1."""

    scores: Tensor
    indices: Tensor

    @classmethod
    def none(cls, queries: int, n: int, dtype: torch.dtype, device: torch.device) -> "Neighbours":
        scores = torch.full((queries, n), -torch.inf, dtype=dtype, device=device)
        return cls(scores, torch.full((queries, n), -1, device=device))

    def best(self, k: int) -> "Neighbours":
        """The k best, best first. Among equal scores, earlier columns go first."""
        scores, indices = self
        free_bits = 64 - key_bits(scores.dtype)
        if scores.shape[1] > 2**free_bits:
            columns = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
        else:  # `topk` breaks ties arbitrarily, so the column goes into the low bits of the key
            keys = sort_keys(scores).long().bitwise_left_shift_(free_bits)
            torch.sub(torch.arange(scores.shape[1], device=scores.device), keys, out=keys)
            columns = _smallest(keys, min(k, scores.shape[1])) & (2**free_bits - 1)
        return Neighbours(scores.gather(1, columns), indices.gather(1, columns))


def _smallest(keys: Tensor, k: int) -> Tensor:
    """Each row's k smallest, ascending. It may reorder `keys`."""
    if not keys.is_cpu:
        return keys.topk(k, largest=False).values
    rows = keys.numpy()  # NumPy selects and sorts with SIMD instructions, and torch does not
    rows.partition(k - 1)
    rows[:, :k].sort()
    return keys[:, :k]


def nearest_local(queries: QueryBlock, corpus: Corpus, k: int) -> Neighbours:
    """(queries, k), with indices into all ranks' references."""
    count = 2 * (k + SPARE) if _uses_tf32(corpus.rows) else k + SPARE  # TF32 leaves more scores in doubt
    result = _search(queries, corpus, k, [count, RETRY_FACTOR * count])
    indices = corpus.global_indices(result.indices).masked_fill(result.scores == -torch.inf, -1)
    return Neighbours(result.scores, indices)


def _search(queries: QueryBlock, corpus: Corpus, k: int, counts: Sequence[int]) -> Neighbours:
    """Tries each of `counts` candidates in turn, for the queries that are still in doubt, and then scans."""
    if not counts or counts[0] * SCAN_SHARE >= len(corpus):
        return _scan(queries, corpus, k)
    candidates, best_of_the_rest = _find_candidates(queries.rows, corpus, counts[0])
    result = Neighbours(corpus.scores_at(queries, candidates), candidates).best(k)
    (unsure,) = torch.where(~(result.scores[:, -1] > best_of_the_rest))
    if len(unsure):
        result.scores[unsure], result.indices[unsure] = _search(queries.part(unsure), corpus, k, counts[1:])
    return result


def _scan(queries: QueryBlock, corpus: Corpus, k: int) -> Neighbours:
    result = Neighbours.none(len(queries.rows), k, corpus.metric.dtype, corpus.rows.device)
    for rows, columns, scores in corpus.tiles(queries):
        indices = torch.arange(columns.start, columns.stop, device=scores.device).expand_as(scores)
        both = torch.cat([result.scores[rows], scores], 1), torch.cat([result.indices[rows], indices], 1)
        result.scores[rows], result.indices[rows] = Neighbours(*both).best(k)
    return result


def count_up_to(queries: QueryBlock, corpus: Corpus, matches: Neighbours) -> Tensor:
    """For each match, the number of this rank's references that rank no lower. `matches` must be sorted."""
    descending = -matches.scores  # torch searches in ascending rows
    last = corpus.global_indices(matches.indices.new_tensor(len(corpus) - 1))
    span = int(matches.indices.max().maximum(last)) + 3
    # A match or a reference is ranked by the number of matches with a higher score, then by its index.
    higher = torch.searchsorted(descending, descending)
    ranks = higher * span + matches.indices.where(matches.indices >= 0, span - 2) + 1
    counts = ranks.new_zeros(len(ranks), ranks.shape[1] + 1)
    for rows, columns, scores in corpus.tiles(queries):
        higher = torch.searchsorted(descending[rows], scores.neg_())
        is_tied = descending[rows].gather(1, higher.clamp(max=ranks.shape[1] - 1)) == scores
        indices = corpus.global_indices(torch.arange(columns.start, columns.stop, device=scores.device)) + 1
        matches_before = torch.searchsorted(ranks[rows], higher.mul_(span).add_(indices * is_tied))
        counts[rows].scatter_add_(1, matches_before, (scores != torch.inf).long())
    return counts.cumsum(1)[:, :-1]


def _uses_tf32(rows: Tensor) -> bool:
    return rows.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _find_candidates(rows: Tensor, corpus: Corpus, count: int) -> tuple[Tensor, Tensor]:
    """Returns the indices of each query's `count` best references, and a bound on the others' scores."""
    kind: type[_Distances | _Products] = _Distances if isinstance(corpus.metric, Euclidean) else _Products
    form = kind(corpus.metric, rows)
    queries, width = form.queries, form.queries.shape[1]
    scores = queries.new_empty(len(queries), 0)
    indices = torch.empty_like(scores, dtype=torch.int64)
    longest = queries.new_zeros(())
    buffer = queries.new_empty(min(len(corpus), max(count, BLOCK_VALUES // max(1, width))), width)
    for span in split_range(len(corpus), len(buffer)):
        block = buffer[: span.stop - span.start]
        longest = longest.maximum(form.fill(block, corpus.take(span)).max())
        new_scores, new_indices = _top(queries, block, min(count, len(block)))
        scores, best = torch.cat([scores, new_scores], 1).topk(count, sorted=False)
        indices = torch.cat([indices, new_indices + span.start], 1).gather(1, best)

    error = TF32_ERROR * _uses_tf32(queries) + (width + 8) * torch.finfo(torch.float32).eps
    return indices.clamp(min=0).sort(1).values, form.bound(scores.amin(1), longest, error)


class _Products:
    """The float32 rows whose dot products approximate a DotProduct."""

    def __init__(self, metric: Metric, queries: Tensor) -> None:
        self.normalize = metric.normalize
        self.queries = queries.new_empty(queries.shape, dtype=torch.float32)
        self.norms = self.fill(self.queries, queries)

    def fill(self, block: Tensor, rows: Tensor) -> Tensor:
        """Writes `rows` to `block`, and returns their norms there."""
        norms = vector_norm(block.copy_(rows), dim=1)
        if not self.normalize:
            return norms
        divisors = norms.clamp(min=MIN_NORM)
        block.div_(divisors[:, None])
        return norms / divisors

    def bound(self, products: Tensor, longest: Tensor, error: float) -> Tensor:
        """The highest exact score of a reference whose computed product is at most `products`."""
        return products + error * self.norms * longest


class _Distances:
    """The same for Euclidean: (q, 1) . (r, -|r|^2 / 2) = (|q|^2 - |q - r|^2) / 2.

    The rows are centred on the queries first, since the error of that grows with their norms.
    """

    def __init__(self, metric: Metric, queries: Tensor) -> None:
        self.metric = metric
        self.center = metric.prepare(queries).values.mean(0)
        self.queries = queries.new_empty(len(queries), queries.shape[1] + 1, dtype=torch.float32)
        self.norms = self.fill(self.queries, queries).double()
        self.queries[:, -1] = 1

    def fill(self, block: Tensor, rows: Tensor) -> Tensor:
        for span in split_range(len(rows), max(1, chunk_budget(rows) // 4 // block.shape[1])):
            block[span, :-1] = self.metric.prepare(rows[span]).values - self.center
        norms = vector_norm(block[:, :-1], dim=1)
        block[:, -1] = norms.square() / -2
        return norms

    def bound(self, products: Tensor, longest: Tensor, error: float) -> Tensor:
        squared = self.norms.square() - 2 * products - 2 * error * (self.norms + longest).square()
        return -squared.clamp(min=0).sqrt()


def _top(queries: Tensor, references: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if queries.is_cpu:
        import faiss

        scores, indices = faiss.knn(queries.numpy(), references.numpy(), count, faiss.METRIC_INNER_PRODUCT)
        return torch.from_numpy(scores), torch.from_numpy(indices)
    blocks = queries.split(max(1, chunk_budget(queries) // len(references)))
    tops = [(part @ references.T).topk(count, sorted=False) for part in blocks]
    return torch.cat([top.values for top in tops]), torch.cat([top.indices for top in tops])
