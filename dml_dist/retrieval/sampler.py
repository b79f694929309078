"""A sampler of class-balanced global batches, split across the ranks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DistributedSampler

from ..base.checks import require_positive_int
from ..base.migration import Migrating
from ..comm.groups import rank_and_size
from ..errors import InputError


class DistributedMPerClassSampler(Migrating, DistributedSampler[int]):
    """Yields this rank's share of global batches that hold `m` rows of each of their classes.

    The global batches depend only on their size, the seed and the epoch, so every rank draws the same ones
    and takes its own `batch_size` rows of each. A class with fewer than `m` rows repeats some. An epoch has
    len(labels) // (global batch size) steps, and at least one. Give the DataLoader the same `batch_size`.
    Until `set_epoch` is called, each whole pass moves on to the next epoch. Each batch is drawn on its own,
    so an epoch covers about 63% of the rows, and less of a large class's.

    Args:
        labels: one label for each row of the dataset.
        m: the rows of each class in a global batch.
        batch_size: the rows of each rank in a step.
        seed: equal on all ranks.
        num_replicas, rank: by default those of the process group at the time of use, or one rank.

    Collectives: none.
    """

    def __init__(
        self,
        labels: Tensor | np.ndarray | Sequence[Any],
        m: int,
        batch_size: int,
        *,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        # DistributedSampler's constructor is skipped, as it needs the process group to exist already.
        require_positive_int("m", m)
        require_positive_int("batch_size", batch_size)
        values = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels)
        if values.ndim != 1 or len(values) == 0:
            raise InputError(f"labels must be a vector with at least one entry, but has shape {values.shape}")
        _, classes, counts = np.unique(values, return_inverse=True, return_counts=True)
        self._members = np.split(np.argsort(classes, kind="stable"), counts.cumsum()[:-1])
        self._rows, self._num_replicas, self._rank = len(values), num_replicas, rank
        self.m, self.batch_size, self.seed, self.epoch = m, batch_size, seed, 0
        self._is_epoch_set = False
        self.shuffle, self.drop_last = True, True
        if num_replicas is not None:
            require_positive_int("num_replicas", num_replicas)
        if self.num_replicas > 1 or num_replicas is not None:
            self._classes_per_batch()

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return rank_and_size()[1] if self._num_replicas is None else self._num_replicas

    @property
    def rank(self) -> int:  # type: ignore[override]
        if self._rank is not None:
            return self._rank
        return 0 if self._num_replicas == 1 else rank_and_size()[0]

    def __len__(self) -> int:
        return max(1, self._rows // (self.batch_size * self.num_replicas)) * self.batch_size

    def set_epoch(self, epoch: int) -> None:
        """Every pass from now on draws that epoch's batches."""
        self.epoch = epoch
        self._is_epoch_set = True

    def __iter__(self) -> Iterator[int]:
        classes, start = self._classes_per_batch(), self.rank * self.batch_size
        random = np.random.default_rng([self.seed % 2**64, self.epoch])
        steps, epoch = len(self) // self.batch_size, self.epoch
        for step in range(steps):
            # Advance only at the last batch, so that peeking at the first on one rank does not desync it.
            if step == steps - 1 and not self._is_epoch_set:
                self.epoch = epoch + 1
            chosen = random.choice(len(self._members), classes, replace=False)
            batch = np.concatenate([self._draw(random, self._members[label]) for label in chosen])
            yield from batch[start : start + self.batch_size].tolist()

    def _draw(self, random: np.random.Generator, members: np.ndarray) -> np.ndarray:
        return np.resize(random.choice(members, min(self.m, len(members)), replace=False), self.m)

    def _classes_per_batch(self) -> int:
        if not 0 <= self.rank < self.num_replicas:
            raise InputError(f"rank is {self.rank}, but num_replicas is {self.num_replicas}")
        rows = self.batch_size * self.num_replicas
        size = f"the global batch of {rows} rows ({self.num_replicas} ranks x batch_size={self.batch_size})"
        if rows % self.m:
            raise InputError(f"{size} must be a multiple of m={self.m}")
        if rows // self.m > len(self._members):
            raise InputError(
                f"{size} needs {rows // self.m} classes of m={self.m}, but labels has {len(self._members)}"
            )
        return rows // self.m
