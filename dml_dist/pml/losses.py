"""A pml loss as an objective."""

from dataclasses import dataclass
from typing import Any

from pytorch_metric_learning import losses, miners
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from ..base.checks import Indices
from ..base.overrides import Attributes, overriding
from ..objectives.objective import Batch, Objective, Placement, Route, Tally
from . import fusing, reducing
from .arguments import Form
from .by_anchor import tally_by_anchor
from .catalog import MINED_COUNTS, Loss, Miner, name_of, samples_triplets
from .comparison import Comparison, View, anchors_of, compare, joined, restricted
from .description import Description
from .listed import tally_listed
from .mining import mine, mine_in_chunks
from .routes import why_mined_whole
from .statistics import record_statistics


@dataclass
class PmlLoss(Objective):
    loss: Loss
    miner: Miner | None
    view: View
    names: tuple[str, ...]  # of the call's rows
    form: Form
    description: Description
    route: Route
    learned: Attributes
    share: float  # of the loss, where it is the mean of two directions

    def __post_init__(self) -> None:
        description, first, second = self.description, self.names[0], self.names[-1]
        self.name, self.random, self.enqueues_first = description.name, description.random, True
        self.mines_whole = why_mined_whole(description, self.view, self.form) is not None
        self.facts = {"miner": description.miner, "reducer": description.reducers, "compared": self.view.name}
        self.hides_references = isinstance(self.loss, losses.CrossBatchMemory)
        self.writes_by_itself = self.route.method == "whole" and any(
            isinstance(part, losses.CrossBatchMemory) and part.training for part in self.loss.modules()
        )
        self.waits_for_nothing = self.route.fused and not description.waits
        self.reaches_all = self.route.method == "listed" and not self.learned
        partners = self.view is View.BOTH and not self.form.labels
        self.spreads_nan = partners and type(self.loss) is losses.NTXentLoss and description.on_cosines
        if self.form.mined and (self.view is View.QUEUE or self.hides_references):
            self.advice = (
                "A queue was given a DistributedMinerWrapper's tuples. They number the batch's rows, but a "
                "queue reads them as its own slots. Give the unwrapped miner to the queue, as `miner=`."
            )
        self.reads_all_indices = self.route.method == "by row" or description.keeps_statistics
        if self.route.method == "by row":
            self.gathered = None if self.miner is not None or description.keeps_statistics else ()
        elif self.route.placement is Placement.OWN_REFERENCES:
            self.references = (first,)
        elif self.view is not View.QUEUE:
            self.references = {View.BACKWARD: (first,), View.STACKED: self.names}.get(self.view, (second,))
            if (
                self.view is View.BOTH
                and self.route.placement is not Placement.ALL
                and not self.reads_all_indices
            ):
                self.gathered = (second, "labels")

    def look_over(self, batch: Batch) -> None:
        form = self.form
        if (
            self.view is View.GIVEN
            and form.labels
            and form.same_labels
            and not (form.same_rows or form.indices)
        ):
            labels = batch.all.get("labels", ())
            if isinstance(labels, Tensor) and 1 < len(labels) == len(labels.unique()):
                self.advice = (
                    "ref_labels is the same object as labels, so pml drops each row's partner, and no label "
                    "occurs twice: there are no positives. Pass labels.clone(), or use TwoTowerLoss."
                )

    def entries(self, batch: Batch) -> tuple[Tensor, Tensor]:
        rows, labels, mask = (
            batch.all["embeddings"].detach(),
            batch.all["labels"],
            batch.all.get("enqueue_mask"),
        )
        return (rows, labels) if mask is None else (rows[mask], labels[mask])

    def tally(self, batch: Batch, learned: Attributes) -> Tally:
        if self.route.method == "whole":
            with overriding(learned):
                return Tally(local=self._whole(batch))
        if self.route.method == "by row":
            found = self._by_row(batch, learned)
        else:
            found = self._by_anchor(batch, learned)
        if self.description.keeps_statistics:
            whole = self._compare(batch.whole()).for_pml(batch.dtype)
            record_statistics(self.loss, self.miner, self.description, whole, learned)
        mirrored = self.view is View.BOTH and fusing.counts_each_direction(self.loss, self.description)
        return reducing.complete(found, self.description, mirrored, MINED_COUNTS if self.miner else ())

    def finish(self, tally: Tally) -> Any:
        if self.route.method == "whole":
            return tally.local if self.share == 1 else tally.local * self.share
        for name in MINED_COUNTS if self.miner else ():  # training loops print them
            count = tally.counts[name]
            vars(self.miner)[name] = count if isinstance(count, Tensor) and not count.is_cpu else int(count)
        return reducing.value_of(tally, self.description, self.share)

    def _compare(self, batch: Batch) -> Comparison:
        return compare(self.view, batch, self.names, self.form.same_labels)

    def _mined(self, whole: Comparison) -> Indices | None:
        if self.miner is None:
            return None
        return mine(self.miner, whole) if self.mines_whole else mine_in_chunks(self.miner, whole)

    def _whole(self, batch: Batch) -> Any:
        """The loss's own `forward` on the global batch."""
        loss, c = self.loss, self._compare(batch).for_pml(batch.dtype)
        if len(c) == 0 or len(c.refs) == 0:
            return 0
        indices: Any = self._mined(c)
        if c.queue:
            indices = joined(c.all_pairs() if indices is None else indices, c.indices)
            c.refs = c.refs.clone()  # the graph outlives this state of the queue
        elif indices is None:
            indices = batch.all.get("indices_tuple", c.indices)
        with overriding(_queues_left_alone(loss)):
            if isinstance(loss, losses.SelfSupervisedLoss):
                return loss(c.anchors, c.refs)
            if isinstance(loss, losses.CrossBatchMemory):
                return loss(c.anchors, c.labels, indices, batch.all.get("enqueue_mask"))
            references = () if c.refs is c.anchors and c.ref_labels is c.labels else (c.refs, c.ref_labels)
            result = loss(c.anchors, c.labels, indices, *references)
        for part in loss.modules():
            if isinstance(part, losses.DynamicSoftMarginLoss):
                part.hist_ = part.hist_.detach()  # pml keeps the graph, which fails the next backward
        return result

    def _by_anchor(self, batch: Batch, learned: Attributes) -> Tally:
        loss, miner, own, mined = self.loss, self.miner, self._compare(batch), None
        is_empty = len(own.refs) == 0 or (len(own) == 0 and self.view is not View.BOTH)
        if self.route.placement is Placement.OWN_REFERENCES:  # a rank without references still merges
            is_empty = len(own) == 0
        if self.route.fused and not isinstance(miner, miners.BatchHardMiner):
            return Tally() if is_empty else fusing.tally_fused(self, batch, own, learned)
        if self.route.fused and not is_empty:
            own, mined = fusing.mine_batch_hard(self, batch, own)
        own, alone = own.for_pml(batch.dtype), batch.peers is None
        if self.route.method == "listed":
            return Tally() if is_empty else tally_listed(loss, self.description, own, learned, alone)
        # Whatever draws at random runs before any early return, so the ranks' generators stay in step.
        sampled = samples_triplets(loss) and miner is None and own.indices is None and not own.queue
        if self.mines_whole or sampled:
            whole = self._compare(batch.whole()).for_pml(batch.dtype)
            if sampled:
                mined = lmu.get_random_triplet_indices(
                    whole.labels, whole.ref_labels, loss.triplets_per_anchor
                )
            else:
                mined = mine(miner, whole)
            mined = restricted(mined, whole, own)
        if is_empty:
            return Tally()
        return tally_by_anchor(loss, self.description, own, learned, miner, mined, alone)

    def _all_indices(self, batch: Batch) -> Indices | None:
        if self.miner is None:
            return batch.all_indices
        return self._mined(self._compare(batch.whole()).for_pml(batch.dtype))

    def _row_weights(self, indices: Indices, batch: Batch) -> Tensor:
        """pml's weight for each of the global rows: how often the tuples use it, over the largest count."""
        rows, anchors_only = (
            batch.own["labels"].new_empty(sum(batch.counts["labels"])),
            isinstance(self.loss, losses.ProxyNCALoss),
        )
        return lmu.convert_to_weights(indices, rows, batch.dtype, using_ref=anchors_only)

    def _by_row(self, batch: Batch, learned: Attributes) -> Tally:
        """A classification loss needs this rank's rows only. Tuples give each row a weight."""
        loss, rows, labels = self.loss, batch.own["embeddings"], batch.own["labels"]
        indices = self._all_indices(batch)
        if len(rows) == 0:
            return Tally()
        with overriding(learned):
            found = loss.compute_loss(rows, labels, None, rows, labels)
            if indices is not None:
                weights = self._row_weights(indices, batch)
                entry = found["loss"]
                entry["losses"] = entry["losses"] * weights[batch.starts["labels"] + entry["indices"]]
            tally = reducing.tally_terms(loss, self.description, found, rows, labels)
        if indices is not None and batch.starts["labels"] == 0:  # every rank has them all, and one counts
            tally.counts |= reducing.mined_counts(indices)
        return tally


@dataclass
class Regularization(Objective):
    """A loss's embedding regularizer. It may couple the rows, so every rank evaluates it on all of them."""

    loss: Loss
    view: View
    names: tuple[str, ...]
    description: Description
    learned: Attributes
    share: float
    route = Route("whole", Placement.ALL)

    def __post_init__(self) -> None:
        self.name, self.random = name_of(self.loss.embedding_regularizer), self.description.random
        self.hides_references = True

    def tally(self, batch: Batch, learned: Attributes) -> Tally:
        anchors = anchors_of(self.view, batch, self.names)
        with overriding(learned):
            value = self.loss.embedding_regularization_loss(anchors)["losses"] if len(anchors) else 0
        return Tally(local=value * self.share)


def _queues_left_alone(loss: Loss) -> Attributes:
    """A pml queue that runs its own step writes in eval mode too, so there it gets a copy to write to."""
    copies: dict[Any, Any] = {}
    for part in loss.modules():
        if isinstance(part, losses.CrossBatchMemory) and not part.training:
            copies |= {
                (part, name): getattr(part, name).clone() for name in ("embedding_memory", "label_memory")
            }
            copies |= {(part, name): getattr(part, name) for name in ("queue_idx", "has_been_filled")}
    return copies
