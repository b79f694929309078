"""The start of every call of a distributed loss: check, plan and agree."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from .comm.agreement import agreement
from .evaluation.catalog import name_of
from .evaluation.overrides import Attributes, learnables
from .evaluation.plan import Plan, plan_term
from .evaluation.reducing import reducer_of, sub_losses
from .evaluation.terms import Term
from .inputs import Inputs, Sizes, whole_labels
from .module import DistributedModule
from .step import Step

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
            return Step(channel, inputs, sizes, plans, learned, self.efficient).run()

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
