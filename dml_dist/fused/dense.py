"""The dense backend: the whole score matrix, masks, and ordinary autograd. It defines the fused losses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .masks import MASKED, MaskedScores, PairType, Relation
from .reductions import Reduction
from .score_matrix import Backend, Layout, ReductionResult, ScoreFilter


class Dense(Backend):
    has_whole_rows = True

    def __init__(self, all_scores: Tensor, relation: Relation, layout: Layout = Layout.ROWS) -> None:
        self.all_scores = all_scores
        self.relation = relation
        self.layout = layout
        self.rows = slice(0, all_scores.shape[0])
        self.columns = slice(0, all_scores.shape[1])
        self._scores = self._by_anchor(all_scores, padding=0)
        self._by_type: dict[PairType, MaskedScores] = {}

    def reduce(
        self, reductions: Sequence[Reduction], score_filter: ScoreFilter | None, with_grad_bias: bool
    ) -> list[ReductionResult]:
        pair_types = {reduction.pair_type for reduction in reductions}
        by_type = {pair_type: self._masked(pair_type, score_filter) for pair_type in pair_types}
        return [reduce_masked(each, by_type[each.pair_type], with_grad_bias) for each in reductions]

    def positives(self, score_filter: ScoreFilter | None) -> MaskedScores:
        return self._masked(PairType.POSITIVES, score_filter)

    def hardest(self, pair_type: PairType) -> Tensor:
        hardness, columns = hardest_of(pair_type, self._masked(pair_type, None))
        return columns.masked_fill_(hardness < MASKED / 2, -1)

    def scores(self, rows: slice, columns: slice) -> Tensor:
        return self.all_scores.detach()[rows, columns]

    def _masked(self, pair_type: PairType, score_filter: ScoreFilter | None) -> MaskedScores:
        if pair_type not in self._by_type:
            excluded = self.relation.excluded(pair_type, self.rows, self.columns, self.all_scores)
            if excluded is None:
                excluded = torch.zeros_like(self.all_scores)
            self._by_type[pair_type] = MaskedScores(self._scores, self._by_anchor(excluded, padding=1))
        masked = self._by_type[pair_type]
        if score_filter is None:
            return masked
        filtered_by = masked if score_filter.scored_by is None else score_filter.scored_by.positives(None)
        return score_filter.apply(pair_type, masked, filtered_by.scores, slice(None))

    def _by_anchor(self, all_scores: Tensor, padding: float) -> Tensor:
        """One row per anchor. With Layout.BOTH, the transposed matrix follows, padded to the same width."""
        rows, columns = all_scores.shape
        if self.layout is not Layout.BOTH:
            return all_scores
        if rows in (0, columns):
            return torch.cat([all_scores, all_scores.T]) if rows else all_scores.T
        return torch.cat([all_scores, pad(all_scores.T, (0, columns - rows), value=padding)])


def reduce_masked(
    reduction: Reduction, masked: MaskedScores, with_grad_bias: bool = False
) -> ReductionResult:
    """Applies the reduction's definition. Each row of `masked` must hold all the pairs of its anchor."""
    if masked.scores.shape[1] == 0:
        masked = _with_a_masked_column(masked)
    value, counts = reduction.with_counts(masked.logits(reduction.scale, reduction.bias))
    grad_bias = _grad_bias(reduction, masked) if with_grad_bias else None
    return ReductionResult(value, masked.num_pairs, counts, grad_bias)


def hardest_of(pair_type: PairType, masked: MaskedScores) -> tuple[Tensor, Tensor]:
    """The maximum of each row's hardness (about MASKED for a row without pairs), and its column."""
    if masked.scores.shape[1] == 0:
        masked = _with_a_masked_column(masked)
    with torch.no_grad():
        return masked.logits(-1.0 if pair_type is PairType.POSITIVES else 1.0).max(1)


@torch.no_grad()
def _grad_bias(reduction: Reduction, masked: MaskedScores) -> Tensor:
    total, grad_logits, running_max, _ = reduction.reduce_tile(reduction.tile_logits(masked))
    if total is None or grad_logits is None:
        return masked.scores.new_zeros(len(masked.scores))
    return grad_logits.sum(1) if running_max is None else grad_logits.sum(1) / total


def _with_a_masked_column(masked: MaskedScores) -> MaskedScores:
    """A maximum over no columns is an error in torch."""
    scores = pad(masked.scores, (0, 1))
    return MaskedScores(scores, torch.ones_like(scores))
