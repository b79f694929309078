"""Any pml loss, on the global batch."""

from functools import partial
from typing import Any

import torch
from pytorch_metric_learning import losses
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..base.checks import LabelsLike
from ..comm.groups import Group
from ..errors import InputError, InputTypeError, UnsupportedError
from ..pipeline.call import Call
from ..queues.checkpoint import check_shapes
from . import inner_queues
from .arguments import LossPart, read_arguments
from .memory import CrossBatchMemory
from .routing import catalog
from .sharded_head import ShardedHeadOwner
from .terms import split_into_parts, unwrap_miner

WRAPPABLE = (
    losses.BaseMetricLossFunction,
    losses.CrossBatchMemory,
    losses.MultipleLosses,
    losses.SelfSupervisedLoss,
    CrossBatchMemory,
)


class DistributedLossWrapper(ShardedHeadOwner):
    """Gives every rank the value of `loss` on the global batch, and gradients that DDP averages to the
    single-process ones.

    Args:
        loss: any pml loss, including MultipleLosses, SelfSupervisedLoss and CrossBatchMemory.
        efficient: evaluate only this rank's anchors. The results are the same either way.
        miner: a pml miner, run on the same global batch. Where both are fused, no tuples are listed.
        sharded: for ArcFace, SubCenterArcFace, CosFace and NormalizedSoftmax. Each rank keeps a contiguous
            slice of the class weights in `loss.W`, copied from rank 0. Build the wrapper on every rank, and
            keep it outside DDP. The results are the same either way.
        sample_rate: below 1, a sharded head in training mode uses only the classes of the global labels,
            and random others up to this fraction of each rank's classes. This changes the result.
        num_classes: give a sharded head this many classes in place of its own, so that no rank builds them
            all. Each rank initialises its columns with the loss's `weight_init_func`.
        check_labels: refuse labels that number each rank's own rows, as `arange(n)` does, in the first step.
        backend: "auto", "pml", "blockwise" or "triton".
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        loss: nn.Module,
        efficient: bool = False,
        *,
        miner: nn.Module | None = None,
        sharded: bool = False,
        sample_rate: float = 1.0,
        num_classes: int | None = None,
        check_labels: bool = True,
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(efficient, backend, group, timeout)
        if not isinstance(loss, WRAPPABLE):
            raise InputTypeError(
                "loss must extend pml's BaseMetricLossFunction, MultipleLosses, SelfSupervisedLoss or "
                f"CrossBatchMemory, not be a {type(loss).__name__}. A function goes in AnchorLoss."
            )
        self.check_labels = check_labels
        self.loss = loss
        self.miner = miner
        self.sharded = sharded
        self.sample_rate = sample_rate
        inner_queues.check_inner_modules(self, loss)
        self._check_options()
        self._shard_classes(num_classes)

    @torch.compiler.disable
    def forward(
        self,
        embeddings: Tensor,
        labels: LabelsLike | None = None,
        indices_tuple: Any = None,
        ref_emb: Tensor | None = None,
        ref_labels: LabelsLike | None = None,
        enqueue_mask: LabelsLike | None = None,
    ) -> Tensor:
        """(rows, width), (rows,) -> the global loss, a scalar. Rows may differ between ranks.

        `indices_tuple` numbers this rank's rows first, then the other ranks' in rank order; the tuples
        whose anchor is this rank's own are used. `ref_emb` (ref rows, width) is gathered too. A
        SelfSupervisedLoss or a VICRegLoss takes its second view there, or in the place of `labels`.
        `enqueue_mask` is for a CrossBatchMemory.

        Collectives with efficient=False: one handshake and one gather forward, none backward.
        With efficient=True: two handshakes and one gather forward; one handshake, one reduce-scatter for the
        references and one all-reduce for the loss's parameters, if it has any, backward.
        """
        is_second_view = ref_emb is None and isinstance(labels, Tensor) and labels.ndim > 1
        if is_second_view and isinstance(self.loss, catalog.TAKES_TWO_VIEWS):
            labels, ref_emb = None, labels
        with self._checking_arguments(embeddings, labels, ref_labels) as comm:
            self._check_loss(labels)
            per_row = isinstance(self.loss, losses.ManifoldLoss)
            inputs, signature = read_arguments(
                embeddings, labels, indices_tuple, ref_emb, ref_labels, enqueue_mask, indices_per_row=per_row
            )
            call = Call(inputs, self._terms(signature, inputs))
        return self._run(comm, call)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "loss":
            inner_queues.attach_storages(self, value)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        inner_queues.check_inner_modules(self, self.loss)
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Check everything first: torch would load the entries that fit, and only then raise.
        inner_queues.check_inner_modules(self, self.loss)
        inner_queues.check_saved_queues(self, state, prefix)
        check_shapes(self, state | self._saved_shard(state, prefix), prefix)
        super()._load_from_state_dict(state, prefix, *args)

    def _backend(self) -> str:
        is_left_to_queue = self.backend == "auto" and isinstance(self.loss, CrossBatchMemory)
        return self.loss.backend if is_left_to_queue else self.backend

    def _check_loss(self, labels: object) -> None:
        inner_queues.check_inner_modules(self, self.loss)
        if isinstance(self.loss, losses.SelfSupervisedLoss) and labels is not None:
            raise InputError("SelfSupervisedLoss takes two views, and no labels")
        self._check_shard()

    def _group_and_timeout(self) -> tuple[Group, float | None]:
        return inner_queues.shared_group_and_timeout(self, self.loss)

    def _parts(self) -> list[LossPart]:
        self._check_can_shard()
        if self.miner is not None:
            _check_can_mine(self.loss, self.miner)
        sample_rate = self._sample_rate_now()
        whole = LossPart(self.loss, miner=self.miner, is_sharded=bool(self.sharded), sample_rate=sample_rate)
        return list(split_into_parts(whole, partial(inner_queues.storage_of, self)))


def _check_can_mine(loss: nn.Module, miner: nn.Module) -> None:
    catalog.require_miner(unwrap_miner(miner))
    if any(isinstance(part, (losses.CrossBatchMemory, CrossBatchMemory)) for part in loss.modules()):
        raise UnsupportedError("a queue would read the miner's rows as slots: give `miner=` to the queue")
    if isinstance(loss, losses.SelfSupervisedLoss) or getattr(loss, "miners", None):
        raise UnsupportedError(f"this {type(loss).__name__} takes no index tuples: remove `miner=`")
