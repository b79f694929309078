"""Any pml loss, on the global batch."""

from typing import Any

import torch
from pytorch_metric_learning import losses
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .checkpoint import Keys, prepare_queue
from .engine import DistributedLoss
from .errors import InputError, InputTypeError, UnsupportedError
from .evaluation.terms import Term, flatten, is_plain_pml_queue
from .inputs import Inputs, Labels, read_inputs
from .memory import CrossBatchMemory
from .module import DistributedModule
from .ring import BorrowedRing, Ring

WRAPPABLE = (
    losses.BaseMetricLossFunction,
    losses.CrossBatchMemory,
    losses.MultipleLosses,
    losses.SelfSupervisedLoss,
    CrossBatchMemory,
)


class DistributedLossWrapper(DistributedLoss):
    """Gives every rank the value that `loss` has on the global batch, and gradients that DDP averages to
    the single-process ones.

    Args:
        loss: any pml loss, including MultipleLosses, SelfSupervisedLoss and CrossBatchMemory.
        efficient: evaluate only this rank's anchors. The results are the same either way.
        backend: "auto", "pml", "blockwise" or "triton".
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        loss: nn.Module,
        efficient: bool = False,
        *,
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(efficient, backend, group, timeout)
        if not isinstance(loss, WRAPPABLE):
            raise InputTypeError(
                "loss must extend pml's BaseMetricLossFunction, MultipleLosses, SelfSupervisedLoss or "
                f"CrossBatchMemory, not be a {type(loss).__name__}"
            )
        self.loss = loss
        self.register_load_state_dict_pre_hook(_before_load)
        for plan in self._plans():
            if any(isinstance(module, DistributedModule) for module in plan.term.loss.modules()):
                raise UnsupportedError("the loss holds a dml_dist module, which would gather a second time")

    @torch.compiler.disable
    def forward(
        self,
        embeddings: Tensor,
        labels: Labels | None = None,
        indices_tuple: Any = None,
        ref_emb: Tensor | None = None,
        ref_labels: Labels | None = None,
        enqueue_mask: Labels | None = None,
    ) -> Tensor:
        """(rows, width), (rows,) -> the global loss, a scalar. Rows may differ between ranks.

        `indices_tuple` numbers this rank's rows first, then the other ranks' in rank order; the tuples
        whose anchor is this rank's own are used. `ref_emb` (ref rows, width) is gathered too, and is the
        second view of a SelfSupervisedLoss. `enqueue_mask` is for a CrossBatchMemory.

        Collectives with efficient=False: one header and one gather forward, none backward.
        With efficient=True: two headers and one gather forward; one header, one all-to-all for the
        references and one all-reduce for the loss's parameters, if it has any, backward.
        """

        def read() -> Inputs:
            if isinstance(self.loss, losses.SelfSupervisedLoss) and labels is not None:
                raise InputError("SelfSupervisedLoss takes no labels: pass the second view as ref_emb=")
            arguments = embeddings, labels, indices_tuple, ref_emb, ref_labels, enqueue_mask
            return read_inputs(*arguments, indices_per_row=isinstance(self.loss, losses.ManifoldLoss))

        return self._evaluate(embeddings, read)

    def _terms(self) -> list[Term]:
        return list(flatten(Term(self.loss), self._ring_of))

    def _ring_of(self, module: nn.Module) -> Ring | None:
        if isinstance(module, CrossBatchMemory):
            return module.queue
        if not is_plain_pml_queue(module):
            return None
        for ring in self._borrowed_rings():
            if ring.store is module:
                return ring
        ring = BorrowedRing(module)
        self.add_module(f"queue{len(self._borrowed_rings())}", ring)
        return ring

    def _borrowed_rings(self) -> list[BorrowedRing]:
        return [child for child in self.children() if isinstance(child, BorrowedRing)]


def _before_load(wrapper: DistributedLossWrapper, state: dict[str, Any], prefix: str, *_: object) -> None:
    paths = {module: prefix + name for name, module in wrapper.named_modules()}
    for ring in wrapper._borrowed_rings():
        memory = paths[ring.store]
        keys = Keys(f"{memory}.embedding_memory", f"{memory}.label_memory", f"{paths[ring]}._extra_state")
        prepare_queue(ring, state, keys, may_be_pml=True)
