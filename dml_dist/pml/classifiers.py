"""ArcFace, CosFace and NormalizedSoftmax over classes that are shared out among the ranks."""

from dataclasses import dataclass
from typing import Any

import torch
from pytorch_metric_learning import losses
from torch import Tensor

from ..base.overrides import Attributes, overriding
from ..errors import InputError
from ..fused.pairs import as_number
from ..fused.reductions import LogSumExp, Sum, softplus
from ..fused.relations import Labels, Side
from ..fused.score import COSINE
from ..objectives.objective import Batch, Tally
from ..pipeline.class_shard import cut_of
from . import reducing
from .anchor_function import of_anchors
from .losses import PmlLoss


@dataclass
class ShardedClassifier(PmlLoss):
    """Every rank scores all the rows against its own columns of `W`, and the results are merged."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.learned = {key: value for key, value in self.learned.items() if key != (self.loss, "W")}
        self.own_weights, self.references, self.gathered = [self.loss.W], ("embeddings",), None
        self.reads_all_indices, self.waits_for_nothing = True, False

    def _by_anchor(self, batch: Batch, learned: Attributes) -> Tally:
        loss, rows, labels, cut = self.loss, batch.all["embeddings"], batch.all["labels"], cut_of(self.loss)
        if len(rows) == 0:
            return Tally()
        count = loss.W.shape[1] if cut is None else cut.length
        lowest, highest = torch.stack(torch.aminmax(labels)).tolist()
        if labels.is_floating_point() or lowest < 0 or highest >= count:
            raise InputError(f"labels must be integers from 0 to {count - 1}, but span {lowest} to {highest}")
        first = 0 if cut is None else cut.runs[0][0]
        classes = Labels(labels, torch.arange(first, first + loss.W.shape[1], device=rows.device))
        pairs = self.pairs(batch, rows, loss.W.T, COSINE, classes, peers=batch.peers, shared=len(rows))
        pairs.operands = torch.promote_types(pairs.operands, loss.W.dtype)
        with overriding(learned):
            has_margin = not isinstance(loss, losses.NormalizedSoftmaxLoss)
            temperature = 1 / as_number(loss.scale) if has_margin else as_number(loss.temperature)
            wrong, right = pairs.over(temperature).reduce(LogSumExp(Side.NEGATIVES), Sum(Side.POSITIVES))
            logits: Any = right.value
            if has_margin:
                logits = loss.modify_cosine_of_target_classes(logits * temperature) / temperature
            terms = softplus(wrong.value - logits)
            indices = self._all_indices(batch)
            terms = terms if indices is None else terms * self._row_weights(indices, batch)
            tally = reducing.tally_terms(loss, self.description, of_anchors(terms), rows, labels)
        # Every rank has all the terms. Each takes a share of them, and the first counts them.
        ranks, counts = (
            len(batch.counts["labels"]),
            tally.counts | ({} if indices is None else reducing.mined_counts(indices)),
        )
        sums: dict[str, Tensor | float] = {name: total / ranks for name, total in tally.sums.items()}
        return Tally(sums, counts if batch.rank == 0 else {})
