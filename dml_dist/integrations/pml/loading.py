"""A trainer's data loader, with which each rank loads its share of the batches that rank 0 draws."""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from pytorch_metric_learning.utils import common_functions as c_f
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from ...base.tensors import even_share
from ...comm.collectives import all_gather
from ...comm.communicator import Communicator, padding_only
from ...comm.payload import object_from_first_rank
from .replicas import diverge_rng


class BatchShares:
    """A batch sampler. A rank whose share is empty gets one row, since few datasets and models take none."""

    def __init__(self, call: str, batch_sampler: Any) -> None:
        self.call = call
        self.batch_sampler = batch_sampler
        self.is_padding: deque[bool] = deque()  # for each batch that is still being loaded

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[list[Any]]:
        # Every rank runs the sampler, since it may have side effects: TuplesToWeightsSampler sets the mode.
        self.is_padding.clear()
        return self._shares(iter(self.batch_sampler))

    def _shares(self, batches: Iterator[Any]) -> Iterator[list[Any]]:
        while True:
            with Communicator(self.call, None, None) as comm:
                batch = object_from_first_rank(comm, "(drawing a batch)", partial(next, batches, None))
            if batch is None:
                return
            share = list(batch[even_share(len(batch), comm.rank, comm.size)])
            self.is_padding.append(not share)
            yield share or [batch[0]]


class ShareLoader(DataLoader[Any]):
    """Yields this rank's share of each batch."""

    is_padding = False  # whether the last share was only padding

    def __init__(self, trainer: Any, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        whole = c_f.get_train_dataloader(trainer.dataset, trainer.batch_size, trainer.sampler, 0, None)
        self.shares = BatchShares(type(trainer).__name__, whole.batch_sampler)
        self.device = torch.device(trainer.data_device)
        workers = trainer.dataloader_num_workers
        super().__init__(
            trainer.dataset, batch_sampler=self.shares, num_workers=workers, collate_fn=collate_fn
        )

    def __iter__(self) -> Any:
        diverge_rng(self.device)  # the workers' seeds are drawn now
        return self._batches(super().__iter__())

    def _batches(self, loading: Iterator[Any]) -> Iterator[Any]:
        while True:
            diverge_rng(self.device)
            if (batch := next(loading, None)) is None:
                return
            self.is_padding = self.shares.is_padding.popleft()
            yield self._complete(batch)

    def _complete(self, share: Any) -> Any:
        return share


class WholeBatchLoader(ShareLoader):
    """Gathers the shares, and yields the global batch. `sync_rng` makes the ranks' generators equal again."""

    def __init__(self, trainer: Any, sync_rng: Callable[[], None]) -> None:
        # Shares that a user's collate_fn has padded or packed cannot be joined, so it runs on all samples.
        self.collate_whole = trainer.collate_fn
        self.sync_rng = sync_rng
        super().__init__(trainer, None if self.collate_whole is None else list)

    def _complete(self, share: Any) -> Any:
        self.sync_rng()
        with padding_only(self.is_padding):
            if self.collate_whole is not None:
                return self.collate_whole(_gather_list(share))
            return tree_map(self._gather_column, share, is_leaf=_is_text)

    def _gather_column(self, column: Any) -> Any:
        if isinstance(column, Tensor):
            return all_gather(column.to(self.device)).to(column.device)
        return type(column)(_gather_list(column))


def _is_text(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str | bytes) for item in value)


def _gather_list(items: Any) -> list[Any]:
    # A row of a TensorDataset is a view, whose pickle would hold the whole dataset.
    compact = tree_map(lambda value: value.clone() if isinstance(value, Tensor) else value, list(items))
    data = all_gather(torch.frombuffer(bytearray(pickle.dumps(compact)), dtype=torch.uint8))
    file, parts = io.BytesIO(data.numpy().tobytes()), []
    while file.tell() < len(data):
        parts.append(pickle.load(file))
    return list(chain(*parts))
