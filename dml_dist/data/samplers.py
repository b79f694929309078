"""Samplers that draw the same global batches on every rank, and yield this rank's share of each."""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, Sampler

from ..base.checks import require_positive_int
from ..base.migration import Migrating
from ..base.random_state import current_state, replay_rng, seed_rng
from ..base.tensors import even_share
from ..comm.groups import rank_and_size
from ..errors import InputError, InputTypeError


class GlobalBatchSampler(Migrating, DistributedSampler[Any]):
    """Keeps the epoch and the position in it. A subclass yields an epoch's items from `_draw`."""

    _yielded = 0  # items of the current pass
    _resumes = False  # whether the next pass starts there

    def __init__(self, seed: int, num_replicas: int | None, rank: int | None) -> None:
        # DistributedSampler's constructor is skipped, as it needs the process group to exist already.
        if num_replicas is not None:
            require_positive_int("num_replicas", num_replicas)
        self._num_replicas, self._rank = num_replicas, rank
        self.seed, self.epoch = seed, 0
        self._is_epoch_set = False
        self.shuffle, self.drop_last = True, True

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return rank_and_size()[1] if self._num_replicas is None else self._num_replicas

    @property
    def rank(self) -> int:  # type: ignore[override]
        if self._rank is not None:
            return self._rank
        return 0 if self._num_replicas == 1 else rank_and_size()[0]

    def set_epoch(self, epoch: int) -> None:
        """Every pass from now on draws that epoch's batches."""
        if epoch != self.epoch:
            self._yielded = 0
        self.epoch = epoch
        self._is_epoch_set = True

    def state_dict(self) -> dict[str, int]:
        """The epoch and the position in it, which are the same on every rank."""
        return {"epoch": self.epoch, "yielded": self._yielded, "is_epoch_set": self._is_epoch_set}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass goes on from there."""
        # A stateful loader passes its state on only when it is iterated, which is after `set_epoch`.
        if self._is_epoch_set and self.epoch > state["epoch"] and state["yielded"] >= len(self):
            return
        self.epoch, self._yielded, self._resumes = state["epoch"], state["yielded"], True
        self._is_epoch_set = self._is_epoch_set or bool(state["is_epoch_set"])

    def __iter__(self) -> Iterator[Any]:
        self._check_rank()
        if not self._resumes:
            self._yielded = 0
        return self._iterate()

    def _iterate(self) -> Iterator[Any]:
        epoch, start, length = self.epoch, self._yielded, len(self)
        self._resumes = False
        for position, item in enumerate(islice(self._draw(epoch), start, None), start + 1):
            self._yielded = position
            # Advance only at the last item, so that peeking at the first on one rank does not desync it.
            if position == length and not self._is_epoch_set:
                self.epoch, self._yielded = epoch + 1, 0
            yield item

    def _check_rank(self) -> None:
        if not 0 <= self.rank < self.num_replicas:
            raise InputError(f"rank is {self.rank}, but num_replicas is {self.num_replicas}")

    def _draw(self, epoch: int) -> Iterator[Any]:
        raise NotImplementedError


class DistributedMPerClassSampler(GlobalBatchSampler):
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
        super().__init__(seed, num_replicas, rank)
        require_positive_int("m", m)
        require_positive_int("batch_size", batch_size)
        values = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels)
        if values.ndim != 1 or len(values) == 0:
            raise InputError(f"labels must be a vector with at least one entry, but has shape {values.shape}")
        _, classes, counts = np.unique(values, return_inverse=True, return_counts=True)
        self._members = np.split(np.argsort(classes, kind="stable"), counts.cumsum()[:-1])
        self._rows, self.m, self.batch_size = len(values), m, batch_size
        if self.num_replicas > 1 or num_replicas is not None:
            self._check_rank()
            self._classes_per_batch()

    def __len__(self) -> int:
        return max(1, self._rows // (self.batch_size * self.num_replicas)) * self.batch_size

    def _draw(self, epoch: int) -> Iterator[int]:
        classes, start = self._classes_per_batch(), self.rank * self.batch_size
        generator = np.random.default_rng([self.seed % 2**64, epoch])
        for _ in range(len(self) // self.batch_size):
            chosen = generator.choice(len(self._members), classes, replace=False)
            batch = np.concatenate([self._draw_rows(generator, self._members[label]) for label in chosen])
            yield from batch[start : start + self.batch_size].tolist()

    def _draw_rows(self, generator: np.random.Generator, members: np.ndarray) -> np.ndarray:
        return np.resize(generator.choice(members, min(self.m, len(members)), replace=False), self.m)

    def _classes_per_batch(self) -> int:
        rows = self.batch_size * self.num_replicas
        size = f"the global batch of {rows} rows ({self.num_replicas} ranks x batch_size={self.batch_size})"
        if rows % self.m:
            raise InputError(f"{size} must be a multiple of m={self.m}")
        if rows // self.m > len(self._members):
            raise InputError(
                f"{size} needs {rows // self.m} classes of m={self.m}, but labels has {len(self._members)}"
            )
        return rows // self.m


class DistributedSamplerWrapper(GlobalBatchSampler):
    """Yields this rank's share of each global batch that any sampler draws.

    The draw depends only on the seed and the epoch, and leaves your generators as they were. Until
    `set_epoch` is called, each whole pass moves on to the next epoch.

    Args:
        sampler: a sampler or batch sampler with a length, built for one process, and alike on all ranks.
        batch_size: the rows of each rank in a step, as in the DataLoader. A last incomplete global batch is
            dropped. None is for a batch sampler: each of its batches is dealt out, unless it has fewer rows
            than there are ranks. Pass the wrapper to the DataLoader as `batch_sampler` then.
        seed: equal on all ranks.
        num_replicas, rank: by default those of the process group at the time of use, or one rank.

    Collectives: none.
    """

    def __init__(
        self,
        sampler: Any,
        batch_size: int | None = None,
        *,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(seed, num_replicas, rank)
        if not isinstance(sampler, Sized):
            raise InputTypeError(f"sampler must have a length, and a {type(sampler).__name__} has none")
        if getattr(sampler, "num_replicas", 1) > 1:
            raise InputError(f"this {type(sampler).__name__} already yields one rank's share: do not wrap it")
        if batch_size is not None:
            require_positive_int("batch_size", batch_size)
        self.sampler: Any = sampler
        self.batch_size = batch_size
        # The last seed and epoch, and their items.
        self._drawn: tuple[tuple[int, int], list[Any]] | None = None

    def __len__(self) -> int:
        if self.batch_size is None:
            return sum(len(batch) >= self.num_replicas for batch in self._items(self.epoch))
        return len(self.sampler) // (self.batch_size * self.num_replicas) * self.batch_size

    def _draw(self, epoch: int) -> Iterator[Any]:
        items, rank, ranks = self._items(epoch), self.rank, self.num_replicas
        if self.batch_size is None:
            yield from (batch[even_share(len(batch), rank, ranks)] for batch in items if len(batch) >= ranks)
            return
        if len(self) == 0:
            raise InputError(
                f"the sampler's {len(items)} indices do not fill {ranks} x {self.batch_size} rows"
            )
        for step in range(len(self) // self.batch_size):
            start = (step * ranks + rank) * self.batch_size
            yield from items[start : start + self.batch_size]

    def _items(self, epoch: int) -> list[Any]:
        if self._drawn is None or self._drawn[0] != (self.seed, epoch):
            self._drawn = (self.seed, epoch), self._run_sampler(epoch)
        return self._drawn[1]

    def _run_sampler(self, epoch: int) -> list[Any]:
        seed = int(np.random.SeedSequence([self.seed % 2**64, epoch]).generate_state(1)[0])
        device = (
            torch.device("cuda", torch.cuda.current_device())
            if torch.cuda.is_initialized()
            else torch.device("cpu")
        )
        with replay_rng(current_state([device])), ExitStack() as restore:
            seed_rng(seed, device)
            _isolate(self.sampler, seed, epoch, restore)
            items = [_plain(item) for item in islice(self.sampler, len(self.sampler))]
        if items and isinstance(items[0], list) != (self.batch_size is None):
            wanted = (
                "batch_size=None, since it yields batches" if self.batch_size else "this rank's batch_size"
            )
            raise InputError(f"a {type(self.sampler).__name__} needs {wanted}")
        return items


def _isolate(sampler: Any, seed: int, epoch: int, restore: ExitStack) -> None:
    """Lends the sampler seeded generators, and copies of its lists, which pml's samplers shuffle in place."""
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    for name, value in dict(getattr(sampler, "__dict__", {})).items():
        lent: object = None
        if isinstance(value, Sampler):
            _isolate(value, seed, epoch, restore)
        elif isinstance(value, torch.Generator):
            lent = torch.Generator(value.device).manual_seed(seed)
        elif isinstance(value, np.random.Generator):
            lent = np.random.default_rng(seed)
        elif isinstance(value, np.random.RandomState | random.Random):
            lent = type(value)(seed)
        elif isinstance(value, list | np.ndarray) and name != "data_source":
            lent = copy.copy(value)
        if lent is not None:
            restore.callback(setattr, sampler, name, value)
            setattr(sampler, name, lent)


def _plain(item: Any) -> Any:
    """An index or a list of them, in Python's own types."""
    if isinstance(item, list):
        return list(map(_plain, item))
    return item.tolist() if isinstance(item, Tensor | np.ndarray | np.generic) else item
