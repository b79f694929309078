"""MoCo's batch shuffle, which stops BatchNorm's statistics from revealing a query's key."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.checks import describe_tensor, require_tensor
from ..base.tensors import local_slice, move_to
from ..errors import InputError
from .communicator import Communicator
from .handshake import handshake
from .payload import send_rows


@torch.compiler.disable
def shuffle_batch(
    tensor: Tensor, *, group: ProcessGroup | None = None, timeout: float | None = None
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Redistributes the global batch at random. Returns this rank's new rows, and `unshuffle`.

    (rows, ...) -> (rows, ...): each rank keeps its row count. `unshuffle` takes one output for each new row,
    of any trailing shape, and returns the outputs of this rank's original rows in their order. Neither
    carries a gradient. The permutation comes from rank 0's generator.

    Collectives: one handshake and one all-to-all, and the same again in `unshuffle`.
    """
    with Communicator("shuffle_batch", group, timeout, tensor) as comm:
        with handshake(comm) as header:
            header.must_match |= _check("tensor", tensor)
            header.per_rank = {"rows": len(tensor), "seed": int(torch.randint(2**48, (), device="cpu"))}
        counts = header.gathered()["rows"]
        generator = torch.Generator().manual_seed(header.gathered()["seed"][0])
        sources = torch.randperm(sum(counts), generator=generator, device="cpu")
        shuffled = _permute(comm, tensor, counts, sources)

    @torch.compiler.disable
    def unshuffle(outputs: Tensor) -> Tensor:
        with Communicator("unshuffle", group, timeout, outputs) as back:
            with handshake(back) as answer:
                answer.must_match |= _check("outputs", outputs) | {"shuffle": generator.initial_seed()}
                if len(outputs) != counts[back.rank]:
                    raise InputError(
                        f"outputs has {len(outputs)} rows, but {counts[back.rank]} were shuffled"
                    )
            return _permute(back, outputs, counts, sources.argsort())

    return shuffled, unshuffle


def _check(name: str, tensor: Tensor) -> dict[str, object]:
    require_tensor(name, tensor)
    if tensor.ndim == 0:
        raise InputError(f"{name} must have rows, but has 0 axes")
    return describe_tensor(name, tensor)


def _permute(comm: Communicator, rows: Tensor, counts: Sequence[int], sources: Tensor) -> Tensor:
    """This rank's share of `global batch[sources]`. Each row travels once, to the rank that needs it."""
    if comm.size == 1:
        return _rows_at(rows, sources)
    local = local_slice(counts, comm.rank)
    owners = torch.repeat_interleave(torch.tensor(counts, device="cpu"))
    leaving = owners[sources] == comm.rank
    senders = owners[sources[local]]
    send, receive = (ranks.bincount(minlength=comm.size).tolist() for ranks in (owners[leaving], senders))
    received = send_rows(comm, _rows_at(rows, sources[leaving] - local.start), send, receive)
    return _rows_at(received, senders.argsort(stable=True).argsort())


def _rows_at(rows: Tensor, indices: Tensor) -> Tensor:
    """Indexing a GPU tensor with CPU indices would sync the device."""
    return rows.detach()[move_to(indices, rows.device)]
