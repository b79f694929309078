"""What the wrapper does for a classification loss whose class weights are sharded across the ranks."""

from collections.abc import Mapping
from typing import Any

from pytorch_metric_learning import losses
from torch import Tensor

from ..base.checks import require_positive_int
from ..comm.communicator import Communicator
from ..comm.groups import rank_and_size
from ..errors import InputError, UnsupportedError
from ..sharding import class_weights
from ..sharding.state_tensor import local_part
from .memory import CrossBatchMemory
from .module import PmlModule
from .routing.catalog import Loss


class ShardedHeadOwner(PmlModule):
    """A base class of the wrapper. It does nothing for a loss that is not sharded."""

    loss: Loss
    sharded: bool
    sample_rate: float

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._has_shard:
            class_weights.register_shard(self.loss, self.group)

    @property
    def _shards_classes(self) -> bool:
        return self.sharded and not isinstance(self.loss, CrossBatchMemory)

    @property
    def _has_shard(self) -> bool:
        """Also true if another wrapper has sharded the loss."""
        return self._shards_classes or class_weights.shard_spec(self.loss) is not None

    def _shard_classes(self, num_classes: int | None) -> None:
        """Replaces the class weights by this rank's slice: of rank 0's, or of `num_classes` new ones."""
        if num_classes is not None:
            require_positive_int("num_classes", num_classes)
            self._require_sharded_head("num_classes")
        if not self._shards_classes:
            return
        with self._communicator(self.loss.W) as comm:
            if num_classes is None:
                class_weights.scatter_classes(comm, self.loss, self.group)
            else:
                class_weights.allocate_classes(comm, self.loss, num_classes, self.group)

    def _saved_shard(self, state: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        """This rank's part of the class weights in a state dict, under their key."""
        spec, key = class_weights.shard_spec(self.loss), f"{prefix}loss.W"
        return {key: local_part(spec, state[key], key)} if spec is not None and key in state else {}

    def _check_can_shard(self) -> None:
        is_sharded_queue = isinstance(self.loss, CrossBatchMemory) and self.loss.queue.is_sharded
        if self.sharded and not (isinstance(self.loss, losses.BaseMetricLossFunction) or is_sharded_queue):
            raise UnsupportedError(
                f"sharded=True cannot serve a {type(self.loss).__name__}: wrap one classification loss, "
                "or use dml_dist.CrossBatchMemory(..., sharded=True)"
            )

    def _check_shard(self) -> None:
        if self._has_shard:
            class_weights.check_shard(self.loss, *rank_and_size(self.group), self.sharded)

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
        options = super()._options() | ({"sharded": True} if self.sharded else {})
        return options | ({"sample_rate": float(self.sample_rate)} if self._shards_classes else {})

    def _sync_state(self, comm: Communicator, settings: Mapping[str, Tensor]) -> None:
        if self._shards_classes:
            class_weights.scatter_classes(comm, self.loss, self.group)
        super()._sync_state(comm, settings)
