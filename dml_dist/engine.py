"""One call of a distributed loss: check, agree, gather, enqueue, evaluate, reduce."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, reduce
from operator import add
from typing import Any

import torch
from pytorch_metric_learning import miners
from pytorch_metric_learning.utils import loss_and_miner_utils as lmu
from torch import Tensor
from torch.distributed import ProcessGroup

from .batch import GlobalBatch, Perspective
from .comm.agreement import agreement
from .comm.channel import Channel
from .comm.randomness import first_ranks_draw
from .eager import needs_grad
from .evaluation import fusing
from .evaluation.by_anchor import tally_by_anchor
from .evaluation.by_row import miner_weights, tally_by_row
from .evaluation.catalog import may_be_random, name_of, samples_triplets
from .evaluation.comparison import Comparison, restricted
from .evaluation.mining import mine, mine_in_chunks
from .evaluation.overrides import Attributes, learnables, mapped, overriding
from .evaluation.plan import Plan, Route, plan_term
from .evaluation.reducing import Count, Share, reduce_globally, reducer_of, sub_losses
from .evaluation.terms import Term
from .evaluation.whole import evaluate_whole
from .inputs import Indices, Inputs, Sizes, whole_labels
from .module import DistributedModule
from .result import global_value, nan_unless_finite, not_a_number, sum_over_ranks
from .ring import Draft

SMALL_BATCH_CELLS = 64 * 64  # so few that a step costs its calls, not its cells


class DistributedLoss(DistributedModule):
    """A module whose value is a weighted sum of pml losses over the global batch."""

    def __init__(
        self, efficient: bool, backend: str, group: ProcessGroup | None, timeout: float | None
    ) -> None:
        super().__init__(group, timeout)
        self.efficient = efficient
        self.backend = backend

    def _terms(self) -> list[Term]:
        raise NotImplementedError

    def _plans(self, inputs: Inputs | None = None) -> list[Plan]:
        return [plan_term(term, self.efficient, self.backend, inputs) for term in self._terms()]

    def extra_repr(self) -> str:
        evaluation = ", ".join(dict.fromkeys(map(str, self._plans())))
        return f"efficient={self.efficient}, backend={self.backend!r}, evaluation=[{evaluation}]"

    def _evaluate(
        self, like: object, read: Callable[[], Inputs], facts: dict[str, object] | None = None
    ) -> Any:
        """`read` checks this rank's arguments. It runs inside the header, so all ranks hear if it raises."""
        channel = self._channel(like)
        with agreement(channel) as header:
            inputs = read()
            plans = self._plans(inputs)
            rings = [plan.term.ring for plan in plans if plan.term.ring is not None]
            for ring in rings:
                assert inputs.labels is not None
                ring.admit("embeddings", inputs.embeddings)
                inputs.labels = whole_labels(inputs.labels)
            learned = [learnables(plan.term.loss, plan.split is not None) for plan in plans]
            header.facts |= inputs.facts() | self._facts(plans, learned) | (facts or {})
            header.numbers = self._is_unsettled(rings), *inputs.sizes()
        if any(row[0] for row in header.by_rank):
            workers = [worker for p in plans for worker in (p.term.loss, p.term.miner) if worker is not None]
            self._settle(channel, rings, [t for w in workers for t in (*w.parameters(), *w.buffers())])
        for plan in plans if self.efficient and channel.size > 1 else ():
            if plan.whole_because:
                self._warn_whole(name_of(plan.term.loss), "evaluates", plan.whole_because)
            elif plan.mined_whole_because:
                self._warn_whole(name_of(plan.term.miner), "mines", plan.mined_whole_because)

        sizes = [Sizes(*map(int, row[1:])) for row in header.by_rank]
        small = sum(s.rows for s in sizes) * sum(s.ref_rows for s in sizes) <= SMALL_BATCH_CELLS
        for plan in plans:
            plan.adapt(self.efficient and channel.size > 1, small, self.backend)
        with torch.autocast(channel.device.type, enabled=False):
            return _Step(channel, inputs, sizes, plans, learned, self.efficient).run(self.training)

    def _facts(self, plans: Sequence[Plan], learned: Sequence[Attributes]) -> dict[str, object]:
        facts: dict[str, object] = {
            "efficient": bool(self.efficient),
            "mode": "train()" if self.training else "eval()",
            "loss": ", ".join(name_of(plan.term.loss) for plan in plans),
            "miner": ", ".join("None" if p.term.miner is None else name_of(p.term.miner) for p in plans),
            "backend": self.backend,
            "evaluation": ", ".join(f"{p.route.value} ({p.term.view.name.lower()} rows)" for p in plans),
            "learnable tensors of the loss": [
                (name, tuple(value.shape))
                for attributes in learned
                for (_, name), value in attributes.items()
                if value.requires_grad
            ],
        }
        for number, plan in enumerate(plans):
            suffix = f" of loss {number}" if len(plans) > 1 else ""
            if plan.split is not None:
                loss = plan.term.loss
                facts["reducer" + suffix] = [name_of(reducer_of(loss, name)) for name in sub_losses(loss)]
            if plan.term.ring is not None:
                facts |= {name + suffix: value for name, value in plan.term.ring.facts().items()}
        return facts


class _Step:
    """What follows the header. Each decision here is taken alike on every rank."""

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

    def run(self, training: bool) -> Any:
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
                draft.keep = training
        return result

    def _check_sizes(self) -> None:
        for plan in self.plans:
            ring = plan.term.ring
            if ring is not None:
                ring.require_room(self.enqueued)
                self.batch.check_indices(min(ring.size, ring.filled + self.enqueued))
            elif not hasattr(plan.term.loss, "memory_size"):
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
        # Whatever draws at random runs before any early return, so the ranks' generators stay in step.
        if plan.route is Route.BY_ROW:
            return self._tally_by_row(number, plan)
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
