"""A symmetric loss between the aligned rows of two encoders."""

import torch
from pytorch_metric_learning import losses
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..base.checks import LabelsLike
from ..errors import InputError, InputTypeError, UnsupportedError
from ..pipeline.call import Call, read_two_towers
from .arguments import CallSignature, LossPart, PairingMode
from .module import PmlModule
from .routing.catalog import compares_with_references, name_of
from .terms import split_into_parts


class TwoTowerLoss(PmlModule):
    """The mean of `loss` from a to b and from b to a, over the global batch.

    With `NTXentLoss(temperature=parameter)` this is CLIP's loss.

    Args:
        loss: a pml pair or triplet loss, or a MultipleLosses of them.
        efficient: evaluate only this rank's anchors. The results are the same either way.
        check_labels: refuse labels that number each rank's own rows, as `arange(n)` does, in the first step.
        backend: "auto", "pml", "blockwise" or "triton".
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        loss: nn.Module,
        efficient: bool = True,
        *,
        check_labels: bool = True,
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(efficient, backend, group, timeout)
        if not isinstance(loss, (losses.BaseMetricLossFunction, losses.MultipleLosses)):
            raise InputTypeError(f"loss must be a pml pair or triplet loss, not a {name_of(loss)}")
        self.check_labels = check_labels
        self.loss = loss
        for part in self._parts():
            if not compares_with_references(part.loss):
                raise UnsupportedError(
                    f"TwoTowerLoss cannot serve {name_of(part.loss)}: it does not compare anchors with "
                    "labelled references"
                )
        self._check_options()

    @torch.compiler.disable
    def forward(
        self,
        a: Tensor,
        b: Tensor,
        labels: LabelsLike | None = None,
        *,
        temperature: float | Tensor | None = None,
    ) -> Tensor:
        """(rows, width) twice -> the global loss, a scalar. Rows may differ between ranks.

        Without `labels` (rows,), a row's only positive is its partner. `temperature` replaces the loss's
        own for this call; it must be equal on all ranks, and a tensor gets the single-process gradient.

        Collectives: two handshakes and one gather forward, and one handshake and two small all-reduces for
        each pass of a fused loss; one handshake, one reduce-scatter for each gathered tower and one
        all-reduce for the loss's parameters backward. With efficient=False: a handshake and a gather forward,
        none backward.
        """
        with self._checking_arguments(a, labels) as comm:
            inputs = read_two_towers(a, b, labels)
            inputs.settings["temperature"] = temperature
            if temperature is not None:
                temperature = self._checked_temperature(temperature)
                if not any(hasattr(part.loss, "temperature") for part in self._parts()):
                    raise InputError(f"temperature was given, but {name_of(self.loss)} has none")
            signature = CallSignature(labels=labels is not None, ref_given=True, same_rows=False)
            call = Call(inputs, self._terms(signature, inputs, temperature))
        return self._run(comm, call)

    def _parts(self) -> list[LossPart]:
        return list(split_into_parts(LossPart(self.loss, PairingMode.BOTH)))
