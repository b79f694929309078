"""Adapts a pml tester: each rank embeds its share of a split, and pml's calculator gets all the rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pytorch_metric_learning.utils import common_functions as c_f
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Subset

from ...base.tensors import even_share
from ...comm.collectives import all_gather
from ...comm.communicator import Communicator, padding_only
from ...comm.handshake import handshake, require_same
from ...comm.payload import object_from_first_rank
from .replicas import copy_state_from_first_rank


def adapt_tester(tester: Any) -> None:
    name = type(tester).__name__
    tester.get_splits_to_compute_embeddings = partial(_in_one_order, tester.get_splits_to_compute_embeddings)
    tester.compute_all_embeddings = partial(_embed_together, name, tester.compute_all_embeddings)
    tester.do_knn_and_accuracies = partial(_agree_on_accuracies, name, tester.do_knn_and_accuracies)


def _in_one_order(get_splits: Callable[..., Any], *args: Any) -> tuple[Any, list[str]]:
    """pml lists the splits from a set, whose order differs between processes."""
    to_evaluate, to_embed = get_splits(*args)
    return to_evaluate, sorted(to_embed)


def _embed_together(
    name: str, compute: Callable[..., Any], loader: DataLoader[Any], *given: nn.Module
) -> Any:
    # DDP's forward would wait for the ranks that have fewer batches.
    models = [model.module if isinstance(model, DistributedDataParallel) else model for model in given]
    state = nn.ModuleList(model for model in models if isinstance(model, nn.Module))
    copy_state_from_first_rank(name, [*state.parameters(), *state.buffers()])
    dataset: Any = loader.dataset
    with Communicator(name, None, None) as comm:
        require_same(comm, "", {"the split's length": len(dataset)})
        share = range(len(dataset))[even_share(len(dataset), comm.rank, comm.size)]
        subset = Subset(dataset, share or [0])  # one row gives the width
        with handshake(comm, "(embedding)"):
            local = compute(
                c_f.get_eval_dataloader(subset, loader.batch_size, loader.num_workers, loader.collate_fn),
                *models,
            )
    with padding_only(not share):
        return tree_map_only(Tensor, all_gather, local)


def _agree_on_accuracies(
    name: str, calculate: Callable[..., None], accuracies: dict[str, Any], *args: Any
) -> None:
    """Schedulers and early stopping act on them, so the ranks must not differ even by rounding."""

    def calculated() -> dict[str, Any]:
        calculate(accuracies, *args)
        return accuracies

    with Communicator(name, None, None) as comm:
        accuracies |= object_from_first_rank(comm, "(calculating the metrics)", calculated)
