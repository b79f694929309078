"""A fast float32 search for candidates, with a bound on the exact scores of all other references."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..base.chunked import chunk_budget
from ..base.tensors import split_range
from ..fused.operations import MIN_NORM
from .corpus import Corpus
from .exact_scores import Euclidean, Metric

BLOCK_VALUES = 2**23  # of the references that are converted to float32 at once
TF32_ERROR = 2**-9  # of a dot product, relative to the product of the norms


def uses_tf32(rows: Tensor) -> bool:
    return rows.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


def find_candidates(rows: Tensor, corpus: Corpus, count: int) -> tuple[Tensor, Tensor]:
    """Returns the indices of each query's `count` best references, ascending, and that bound."""
    form = (
        _Distances(corpus.metric, rows)
        if isinstance(corpus.metric, Euclidean)
        else _Products(corpus.metric, rows)
    )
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

    error = TF32_ERROR * uses_tf32(queries) + (width + 8) * torch.finfo(torch.float32).eps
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
