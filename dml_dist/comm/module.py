"""The base of every module that talks to other ranks."""

from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from ..base.migration import Migrating
from ..errors import UnsupportedError
from .communicator import Communicator, check_timeout
from .groups import Group, restore_group, save_group

WHICH_MODULE = "the module's first call (do the ranks call different modules?), counted in collectives"


class GroupModule(Migrating, nn.Module):
    """Holds a `group` and a `timeout`, and no connection: the process group is looked up at each call."""

    def __init__(self, group: ProcessGroup | None = None, timeout: float | None = None) -> None:
        super().__init__()
        check_timeout(timeout)
        self.group: Group = group
        self.timeout = timeout

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"group": save_group(self.group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"group": restore_group(state["group"])})

    def _communicator(self, like: object, method: str = "") -> Communicator:
        """A Communicator for one call, on the device of the tensor `like`."""
        if getattr(self, "_is_replica", False):
            raise UnsupportedError(
                "inside nn.DataParallel, each replica would see only its part of the batch. Call the "
                "loss on the model's gathered output, or use DistributedDataParallel."
            )
        return Communicator(type(self).__name__ + method, *self._group_and_timeout(), like)

    def _group_and_timeout(self) -> tuple[Group, float | None]:
        return self.group, self.timeout
