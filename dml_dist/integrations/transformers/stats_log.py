"""The losses' `.stats` in a Trainer's logs, as means since the last entry."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ...losses.row_loss import RowLoss
from ...pipeline.module import DistributedModule


class StatsLog:
    def __init__(self, trainer: Any) -> None:
        # `on_log` comes after the history is written, and after the callbacks that report it.
        self._log, trainer.log = trainer.log, self.log
        self.losses: list[DistributedModule] = []
        self.seen: list[Mapping[str, Tensor]] = []
        self.sums: dict[bool, dict[str, tuple[Any, int]]] = {True: {}, False: {}}  # in training, and not

    def watch(self, modules: Iterable[nn.Module]) -> None:
        """From now on, log those of `modules` that keep statistics."""
        ours = (module for module in dict.fromkeys(modules) if isinstance(module, DistributedModule))
        self.losses = [loss for loss in ours if getattr(loss, "collect_stats", isinstance(loss, RowLoss))]
        self.seen = [loss.stats for loss in self.losses]

    def note(self, training: bool) -> None:
        """Add the statistics of the losses that have been called since. This does not wait for a device."""
        for number, loss in enumerate(self.losses):
            if loss.stats is not self.seen[number]:
                self.seen[number] = loss.stats
                for name, value in loss.stats.items():
                    key = f"{name}_{number}" if len(self.losses) > 1 else name
                    total, count = self.sums[training].get(key, (0, 0))
                    self.sums[training][key] = total + value, count + 1

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        prefixes = {True: "" if "loss" in logs else None}
        evaluations = (key.removesuffix("runtime") for key in logs if key.endswith("_runtime"))
        prefixes[False] = next(evaluations, None)
        for training, prefix in prefixes.items():
            if prefix is not None:
                for key, (total, count) in self.sums[training].items():
                    logs.setdefault(prefix + key, float(total / count))
                self.sums[training] = {}
        self._log(logs, *args, **kwargs)
