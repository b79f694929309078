"""Any pml loss, on the global batch."""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_metric_learning import losses
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..base.checks import LabelsLike, require_positive_int
from ..comm.communicator import Communicator
from ..comm.groups import Group, rank_and_size
from ..errors import InputError, InputTypeError, UnsupportedError
from ..pipeline.module import DistributedModule
from ..queues.checkpoint import check_shapes
from ..queues.pml_names import PmlStorage
from ..queues.storage import QueueStorage
from ..sharding import class_weights
from ..sharding.state_tensor import local_part
from .arguments import read_arguments
from .memory import CrossBatchMemory
from .module import PmlModule
from .parts import LossPart, split_into_parts, unwrap_miner
from .routing import catalog
from .routing.routes import Options

WRAPPABLE = (
    losses.BaseMetricLossFunction,
    losses.CrossBatchMemory,
    losses.MultipleLosses,
    losses.SelfSupervisedLoss,
    CrossBatchMemory,
)


class DistributedLossWrapper(PmlModule):
    """Gives every rank the value that `loss` has on the global batch, and gradients that DDP averages to
    the single-process ones.

    Args:
        loss: any pml loss, including MultipleLosses, SelfSupervisedLoss and CrossBatchMemory.
        efficient: evaluate only this rank's anchors. The results are the same either way.
        miner: a pml miner, run on the same global batch. Where both are fused, no tuples are listed.
        sharded: for ArcFace, SubCenterArcFace, CosFace and NormalizedSoftmax, keep in `loss.W` only this
            rank's run of rank 0's classes. Build it on every rank, and keep it outside DDP. The results are
            the same either way.
        sample_rate: below 1, a sharded head in training mode takes only the classes of the global labels,
            and random others up to this share of each rank's. This changes the result.
        num_classes: give a sharded head this many classes in place of its own, so that no rank builds them
            all. Each rank initialises its columns with the loss's `weight_init_func`.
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
        self.loss = loss
        self.miner = miner
        self.sharded = sharded
        self.sample_rate = sample_rate
        self._adopt()
        self._terms()
        if num_classes is not None:
            require_positive_int("num_classes", num_classes)
            self._require_sharded_head("num_classes")
        if self._shards_classes:
            with self._channel(None) as comm:
                if num_classes is None:
                    class_weights.scatter_classes(comm, loss, group)
                else:
                    class_weights.allocate_classes(comm, loss, num_classes, group)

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

        Collectives with efficient=False: one header and one gather forward, none backward.
        With efficient=True: two headers and one gather forward; one header, one reduce-scatter for the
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
            call = self._build_call(inputs, signature)
        return self._run(comm, call)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        class_weights.register_shard(self.loss, self.group)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._adopt()
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        _check_state(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *args)

    @property
    def _shards_classes(self) -> bool:
        return self.sharded and not isinstance(self.loss, CrossBatchMemory)

    def _require_sharded_head(self, argument: str) -> None:
        if not self._shards_classes:
            raise UnsupportedError(f"{argument} is for a classification loss with sharded=True")

    def _sample_rate_now(self) -> float:
        if not isinstance(self.sample_rate, int | float) or not 0 < self.sample_rate <= 1:
            raise InputError(f"sample_rate must be above 0 and at most 1, not {self.sample_rate!r}")
        if self.sample_rate < 1:
            self._require_sharded_head("sample_rate")
        return self.sample_rate if self.training else 1.0

    def _options(self) -> dict[str, object]:
        return super()._options() | ({"sample_rate": float(self.sample_rate)} if self._shards_classes else {})

    def _sync_state(self, comm: Communicator, settings: Mapping[str, Tensor]) -> None:
        if self._shards_classes:
            class_weights.scatter_classes(comm, self.loss, self.group)
        super()._sync_state(comm, settings)

    def _check_loss(self, labels: object) -> None:
        if isinstance(self.loss, losses.SelfSupervisedLoss) and labels is not None:
            raise InputError("SelfSupervisedLoss takes two views, and no labels")
        if self._shards_classes or class_weights.shard_spec(self.loss) is not None:
            class_weights.check_shard(self.loss, *rank_and_size(self.group), self.sharded)

    def _group_and_timeout(self) -> tuple[Group, float | None]:
        """A queue of ours inside has a say in what the wrapper leaves open."""
        queues = self._adopt()
        groups = {module.group for module in (self, *queues) if module.group is not None}
        if len(groups) > 1 or (groups and self.group is None and queues != [self.loss]):
            raise UnsupportedError(
                "a CrossBatchMemory inside has its own group: give the wrapper the same one"
            )
        if groups and any(queue.queue.is_sharded and queue.group is None for queue in queues):
            raise UnsupportedError("a sharded CrossBatchMemory inside needs the wrapper's group as its own")
        timeouts = (module.timeout for module in (self, *queues) if module.timeout is not None)
        return next(iter(groups), None), next(timeouts, None)

    def _route_options(self) -> Options:
        inherits = self.backend == "auto" and isinstance(self.loss, CrossBatchMemory)
        return Options(
            bool(self.efficient), self.loss.backend if inherits else self.backend, bool(self.sharded)
        )

    def _parts(self) -> list[LossPart]:
        is_sharded_queue = isinstance(self.loss, CrossBatchMemory) and self.loss.queue.is_sharded
        if self.sharded and not (isinstance(self.loss, losses.BaseMetricLossFunction) or is_sharded_queue):
            raise UnsupportedError(
                f"sharded=True cannot serve a {type(self.loss).__name__}: wrap one classification loss, "
                "or use dml_dist.CrossBatchMemory(..., sharded=True)"
            )
        if self.miner is not None:
            catalog.require_miner(unwrap_miner(self.miner))
            if any(
                isinstance(part, (losses.CrossBatchMemory, CrossBatchMemory)) for part in self.loss.modules()
            ):
                raise UnsupportedError(
                    "a queue would read the miner's rows as slots: give `miner=` to the queue"
                )
            if isinstance(self.loss, losses.SelfSupervisedLoss) or getattr(self.loss, "miners", None):
                raise UnsupportedError(f"this {type(self.loss).__name__} takes no tuples, and so no miner")
        whole = LossPart(self.loss, miner=self.miner, sample_rate=self._sample_rate_now())
        return list(split_into_parts(whole, self._storage_of))

    def _storage_of(self, module: nn.Module) -> QueueStorage | None:
        if isinstance(module, CrossBatchMemory):
            return module.queue
        if not catalog.is_plain_queue(module):
            return None
        known = [ring for ring in self._borrowed_rings() if ring.memory is module]
        return known[0] if known else PmlStorage(module)

    def _borrowed_rings(self) -> list[PmlStorage]:
        return [child for child in vars(self)["_modules"].values() if isinstance(child, PmlStorage)]

    def _adopt(self) -> list[CrossBatchMemory]:
        """Keep a ring, which saves its position, for each pml queue now in the loss. Returns our queues."""
        inside, rings = _queues_in(self.loss), self._borrowed_rings()
        if not inside and not rings:
            return []
        parts = self._parts()
        if any(isinstance(module, DistributedModule) for part in parts for module in part.loss.modules()):
            raise UnsupportedError(
                "the loss holds a dml_dist module, which would gather a second time: unwrap that"
            )
        stepped = [part.queue.memory for part in parts if isinstance(part.queue, PmlStorage)]
        stores = list(
            dict.fromkeys(
                [*stepped, *(module for module in inside if isinstance(module, losses.CrossBatchMemory))]
            )
        )
        if stores != [ring.memory for ring in rings]:
            for number in range(len(rings)):
                delattr(self, f"queue{number}")
            for number, store in enumerate(stores):
                self.add_module(f"queue{number}", PmlStorage(store))
        return [module for module in inside if isinstance(module, CrossBatchMemory)]


def _queues_in(module: nn.Module) -> list[nn.Module]:
    """pml's, and any module of ours. This runs in every call, and is quicker than `modules()`."""
    result = [module] if isinstance(module, (losses.CrossBatchMemory, DistributedModule)) else []
    for child in vars(module)["_modules"].values():
        result += () if child is None else _queues_in(child)
    return result


def _check_state(wrapper: DistributedLossWrapper, state: dict[str, Any], prefix: str) -> None:
    """Everything inside is checked before anything is loaded."""
    queues = wrapper._adopt()
    paths = {module: prefix + name for name, module in wrapper.named_modules()}
    for queue in queues:
        queue._check_state(state, f"{paths[queue]}.")
    local = {}
    if (spec := class_weights.shard_spec(wrapper.loss)) is not None and (key := f"{prefix}loss.W") in state:
        local[key] = local_part(spec, state[key], key)
    for ring in wrapper._borrowed_rings():
        ring.check_state(state, f"{paths[ring.memory]}.", f"{paths[ring]}.")
    check_shapes(wrapper, state | local, prefix)
