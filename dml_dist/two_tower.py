"""A symmetric loss between the aligned rows of two encoders."""

from contextlib import ExitStack
from dataclasses import replace

import torch
from pytorch_metric_learning import losses
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .engine import DistributedLoss
from .errors import InputError, InputTypeError, UnsupportedError
from .evaluation.catalog import compares_with_references, name_of
from .evaluation.overrides import overriding
from .evaluation.terms import Term, View, flatten
from .inputs import (
    Inputs,
    Labels,
    check_temperature,
    presence,
    read_embeddings,
    read_labels,
    require_aligned,
    require_matrix,
    tensor_facts,
)


class TwoTowerLoss(DistributedLoss):
    """The mean of `loss` from a to b and from b to a, over the global batch.

    With `NTXentLoss(temperature=parameter)` this is CLIP's loss.

    Args:
        loss: a pml pair or triplet loss, or a MultipleLosses of them.
        efficient: evaluate only this rank's anchors. The results are the same either way.
        backend: "auto", "pml", "blockwise" or "triton".
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        loss: nn.Module,
        efficient: bool = True,
        *,
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(efficient, backend, group, timeout)
        if not isinstance(loss, losses.BaseMetricLossFunction | losses.MultipleLosses):
            raise InputTypeError(f"loss must be a pml pair or triplet loss, not a {name_of(loss)}")
        self.loss = loss
        for term in self._terms():
            if not compares_with_references(term.loss):
                raise UnsupportedError(
                    f"TwoTowerLoss cannot serve {name_of(term.loss)}: it does not compare anchors with "
                    "labelled references"
                )
        self._plans()

    @torch.compiler.disable
    def forward(
        self, a: Tensor, b: Tensor, labels: Labels | None = None, *, temperature: float | Tensor | None = None
    ) -> Tensor:
        """(rows, width) twice -> the global loss, a scalar. Rows may differ between ranks.

        Without `labels` (rows,), a row's only positive is its partner. `temperature` replaces the loss's
        own for this call; it must be equal on all ranks, and a tensor gets the single-process gradient.

        Collectives: two headers and one gather of both towers forward; one header, one all-to-all for
        each tower and one all-reduce for the loss's parameters backward. With efficient=False: one header
        and one gather forward, none backward.
        """
        facts: dict[str, object] = {"temperature": presence(temperature)}
        with ExitStack() as stack:

            def read() -> Inputs:
                for name, rows in (("a", a), ("b", b)):
                    require_matrix(name, read_embeddings(name, rows))
                    facts.update(tensor_facts(name, rows))
                require_aligned("a and b", a, b)
                if temperature is not None:
                    stack.enter_context(overriding(self._temperature_attributes(temperature)))
                return Inputs(
                    a, read_labels("labels", labels, "a", a), ref_emb=b.to(a.device), ref_given=True
                )

            return self._evaluate(a, read, facts)

    def _temperature_attributes(self, temperature: float | Tensor) -> dict[tuple[nn.Module, str], object]:
        check_temperature(temperature)
        owners = [term.loss for term in self._terms() if hasattr(term.loss, "temperature")]
        if not owners:
            raise InputError(f"temperature was given, but {name_of(self.loss)} has none")
        return {(owner, "temperature"): temperature for owner in owners}

    def _terms(self) -> list[Term]:
        terms = list(flatten(Term(self.loss, View.FORWARD, weight=0.5), lambda _: None))
        return terms + [replace(term, view=View.BACKWARD) for term in terms]
