"""What follows the header in a call of a distributed loss: gather, enqueue, evaluate, reduce."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, reduce
from operator import add
from typing import Any

from pytorch_metric_learning import losses, miners
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor

from .batch import GlobalBatch, Perspective
from .comm.channel import Channel
from .comm.randomness import first_ranks_draw
from .eager import needs_grad
from .evaluation import fusing
from .evaluation.by_anchor import tally_by_anchor
from .evaluation.by_row import miner_weights, tally_by_row
from .evaluation.catalog import may_be_random, samples_triplets
from .evaluation.comparison import Comparison, restricted
from .evaluation.mining import mine, mine_in_chunks
from .evaluation.overrides import Attributes, mapped, overriding
from .evaluation.plan import Plan, Route
from .evaluation.reducing import Count, Share, reduce_globally, sub_losses
from .evaluation.whole import evaluate_whole
from .inputs import Indices, Inputs, Sizes
from .result import global_value, nan_unless_finite, not_a_number, sum_over_ranks
from .ring import Draft


class Step:
    """Each decision here is taken alike on every rank."""

    def __init__(
        self,
        channel: Channel,
        inputs: Inputs,
        sizes: Sequence[Sizes],
        plans: Sequence[Plan],
        learned: Sequence[Attributes],
        efficient: bool,
    ) -> None:
        self.channel, self.inputs, self.plans, self.efficient = channel, inputs, plans, efficient
        self.splitting = efficient and channel.size > 1
        self.enqueued = sum(size.enqueued for size in sizes)
        self.has_queue = any(plan.term.ring is not None for plan in plans)

        self.batch = GlobalBatch(
            channel,
            inputs,
            sizes,
            rows=any(p.route is not Route.BY_ROW or p.term.miner or _regularizes(p) for p in plans),
            tuples=not self.splitting or any(p.route in (Route.WHOLE, Route.BY_ROW) for p in plans),
        )
        self.like = self.batch.embeddings[0].mine
        self.sources = [rows.mine for rows in self.batch.embeddings]
        self.sources += [tensor for attributes in learned for tensor in attributes.values()]
        # pml would cast a parameter to the embeddings' dtype for good, so it gets a cast copy.
        self.learned = [mapped(attributes, lambda tensor: tensor.to(self.like)) for attributes in learned]
        self.drafts: dict[int, Draft] = {}
        self.shares: dict[int, Share] = {}
        self.replicated_parts: dict[int, Any] = {}

    @cached_property
    def everyone(self) -> Perspective:
        return self.batch.replicated()

    def run(self) -> Any:
        self._check_sizes()
        self.mine, shared = self._split() if self.splitting else (self.everyone, [])
        with ExitStack() as stack:
            random = any(may_be_random(p.term.loss) or may_be_random(p.term.miner) for p in self.plans)
            stack.enter_context(first_ranks_draw(self.channel, needed=random))
            checked = [rows.mine if rows.all is None else rows.all for rows in self.batch.embeddings]
            for number, plan in enumerate(self.plans):
                if plan.term.ring is not None:
                    rows, labels = self._rows_to_enqueue()
                    checked.append(plan.term.ring.as_stored(rows))  # a narrower dtype may overflow
                    self.drafts[number] = stack.enter_context(plan.term.ring.drafting(checked[-1], labels))

            # Without efficient or a queue, every rank computes the same, and there is nothing to tell.
            channel = self.channel if self.efficient or self.has_queue else None
            totals = sum_over_ranks(channel, nan_unless_finite(checked), self._evaluate_terms)
            if totals is None:
                weights = [p.term.weight for p in self.plans if isinstance(p.term.weight, Tensor)]
                return not_a_number(self.like, [*self.sources, *weights])
            result = self._combine(totals, [*self.sources, *shared])
            for draft in self.drafts.values():
                draft.succeeded = True
        return result

    def _check_sizes(self) -> None:
        for plan in self.plans:
            ring = plan.term.ring
            if ring is not None:
                ring.require_room(self.enqueued)
                self.batch.check_indices(min(ring.size, ring.filled + self.enqueued))
            elif not isinstance(plan.term.loss, losses.CrossBatchMemory):
                self.batch.check_indices(sum(self.batch.ref_counts))

    def _split(self) -> tuple[Perspective, list[Tensor]]:
        split = [(p, a) for p, a in zip(self.plans, self.learned, strict=True) if p.route is not Route.WHOLE]
        places = [(a, key) for _, a in split for key, tensor in a.items() if needs_grad(tensor)]
        views = [plan.term.view for plan, _ in split if plan.route is not Route.BY_ROW]
        mine, stand_ins, shared = self.batch.split(views, [attributes[key] for attributes, key in places])
        for (attributes, key), stand_in in zip(places, stand_ins, strict=True):
            attributes[key] = stand_in
        return mine, shared

    def _rows_to_enqueue(self) -> tuple[Tensor, Tensor]:
        rows, labels, mask = (self.mine.all(name) for name in ("embeddings", "labels", "enqueue_mask"))
        return (rows, labels) if mask is None else (rows.detach()[mask], labels[mask])

    def _evaluate_terms(self) -> list[Count]:
        numbers: list[Count] = []
        for number, plan in enumerate(self.plans):
            if plan.route is Route.WHOLE:
                self._evaluate_whole(number, plan)
                continue
            self.shares[number] = self._tally(number, plan)
            numbers += self.shares[number].numbers(sub_losses(plan.term.loss))
            if _regularizes(plan) and len(anchors := self._comparison(self.everyone, number).anchors):
                regularization = plan.term.loss.embedding_regularization_loss(anchors)
                self.replicated_parts[number] = regularization["losses"]
        # Unless the anchors are split, the first rank's numbers are already the totals.
        repeated = self.has_queue and not self.splitting and self.channel.rank > 0
        return [0] * len(numbers) if repeated else numbers

    def _comparison(self, perspective: Perspective, number: int) -> Comparison:
        slots = self.drafts[number].slots if number in self.drafts else None
        return perspective.comparison(self.plans[number].term, slots)

    def _evaluate_whole(self, number: int, plan: Plan) -> None:
        comparison = self._comparison(self.everyone, number)
        if len(comparison) and len(comparison.refs):
            mined = self._mine_whole(plan, comparison)
            row_indices, mask = self.everyone.all("row_indices"), self.everyone.all("enqueue_mask")
            with overriding(self.learned[number]):
                result = evaluate_whole(plan.term.loss, comparison, mined, row_indices, mask)
            self.replicated_parts[number] = result

    def _mine_whole(self, plan: Plan, comparison: Comparison) -> Indices | None:
        miner = plan.term.miner
        if miner is None:
            return None
        return mine(miner, comparison) if plan.mined_whole_because else mine_in_chunks(miner, comparison)

    def _tally(self, number: int, plan: Plan) -> Share:
        loss, miner, learned = plan.term.loss, plan.term.miner, self.learned[number]
        assert plan.split is not None
        if plan.route is Route.BY_ROW:
            return self._tally_by_row(number, plan)
        # Whatever draws at random runs before any early return, so the ranks' generators stay in step.
        comparison, mined = self._comparison(self.mine, number), None
        sampled = (
            samples_triplets(loss) and miner is None and comparison.indices is None and not comparison.queue
        )
        if plan.mined_whole_because or sampled:
            whole = self._comparison(self.everyone, number)
            if sampled:
                mined = lmu.get_random_triplet_indices(
                    whole.labels, whole.ref_labels, loss.triplets_per_anchor
                )
            else:
                mined = mine(miner, whole)
            mined = restricted(mined, whole, comparison)
        if len(comparison) == 0 or len(comparison.refs) == 0:
            return Share()
        if plan.route is not Route.BY_ANCHOR:
            if not isinstance(miner, miners.BatchHardMiner):
                backend = fusing.load_backend(plan.route.value, self.inputs.dtype)
                with overriding(learned):
                    return fusing.tally_fused(loss, miner, comparison, backend)
            comparison, mined = fusing.mine_batch_hard(miner, comparison)
        return tally_by_anchor(loss, plan.split, comparison, learned, miner, mined)

    def _tally_by_row(self, number: int, plan: Plan) -> Share:
        loss, rows = plan.term.loss, self.mine.mine("embeddings")
        assert plan.split is not None
        indices = self.batch.global_indices(slots=False)
        if plan.term.miner is not None:
            indices = self._mine_whole(plan, self._comparison(self.everyone, number))
        if len(rows) == 0:
            return Share()
        weights = None
        if indices is not None:
            weights = miner_weights(loss, indices, sum(self.batch.counts), rows)[self.mine.span]
        with overriding(self.learned[number]):
            return tally_by_row(loss, plan.split, rows, self.mine.mine("labels"), weights)

    def _combine(self, totals: list[float], tied: Sequence[Tensor]) -> Any:
        ranks = self.channel.size if self.splitting else 1
        ties, results = [(tensor, 0.0) for tensor in tied], []
        for number, plan in enumerate(self.plans):
            value, slopes = 0.0, []
            if number in self.shares:
                assert plan.split is not None
                names, tallies = sub_losses(plan.term.loss), self.shares[number].tallies
                length = len(Share().numbers(names))
                value, factors = reduce_globally(plan.term.loss, plan.split, names, totals[:length])
                slopes = [(tallies[n].total, ranks * factor) for n, factor in factors.items() if n in tallies]
                totals = totals[length:]
            part = self.replicated_parts.get(number)
            if part is not None and not isinstance(part, Tensor | float | int) and len(self.plans) == 1:
                return part  # DoNothingReducer's dict
            result, ties = global_value(value, self.like, slopes + ties), []
            result = result if part is None else result + part
            weight = plan.term.weight
            results.append(result if isinstance(weight, int) and weight == 1 else result * weight)
        return reduce(add, results)


def _regularizes(plan: Plan) -> bool:
    return getattr(plan.term.loss, "embedding_regularizer", None) is not None
