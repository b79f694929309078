"""The public collectives, for code written by hand: gathers, sums and means with gradients, and a shuffle."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.autograd import needs_grad
from ..base.checks import describe_tensor, require_axis_to_pad, require_tensor
from ..base.tensors import local_slice, move_to, pad_to, widen_dtype
from ..errors import InputError, InputTypeError
from .communicator import Communicator
from .gradients import attach_all_reduce_gradient, attach_summed_gradient, ensure_requires_grad
from .handshake import Header, handshake
from .payload import LocalRows, gather_rows, send_rows


@torch.compiler.disable
def all_gather(
    tensor: Tensor, *, pad: bool = False, group: ProcessGroup | None = None, timeout: float | None = None
) -> Tensor:
    """Concatenate every rank's rows in rank order, keeping the gradient.

    (rows, ...) -> (all rows, ...); rows may differ between ranks. A 0-dim tensor gathers to (ranks,).
    With `pad`, axis 1 may differ between ranks too, and is filled with zeros at its end to the longest.
    A row's gradient is the sum of what every rank's backward gives it, so DDP's average is the
    single-process gradient whether each rank computes the whole loss or a mean over its equal share.

    Collectives: one handshake and one gather forward; one handshake and one reduce-scatter backward.
    """
    with Communicator("all_gather", group, timeout, tensor) as comm:
        with handshake(comm) as header:
            require_tensor("tensor", tensor)
            rows = tensor.unsqueeze(0) if tensor.ndim == 0 else tensor
            if comm.is_padding_only and tensor.ndim:
                rows = rows[:0]
            if pad:
                require_axis_to_pad("tensor", tensor)
            header.must_match |= {"pad": bool(pad), "grad mode": torch.is_grad_enabled()}
            header.must_match |= describe_tensor("tensor", tensor, is_padded=pad)
            header.per_rank = {
                "rows": len(rows),
                "grad": needs_grad(tensor),
                "axis 1": rows.shape[1] if pad else 0,
            }
        if comm.size == 1:
            return rows
        by_rank = header.gathered()
        counts = by_rank["rows"]
        if pad:
            rows = pad_to(rows, max(by_rank["axis 1"]))
        gathered = gather_rows(comm, [LocalRows(rows, counts)])
    if not any(by_rank["grad"]):
        return gathered[0]
    return attach_summed_gradient(comm, [LocalRows(ensure_requires_grad(rows), counts)], gathered)[0][0]


@torch.compiler.disable
def global_arange(
    count: int,
    *,
    device: torch.device | str | None = None,
    group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> Tensor:
    """This rank's part of `arange(the sum of all ranks' counts)`: where its rows lie in the global batch.

    Returns (count,) in int64. Counts may differ between ranks. Collectives: one handshake.
    """
    like = torch.empty(0, device=device)
    with Communicator("global_arange", group, timeout, like) as comm, handshake(comm) as header:
        if not isinstance(count, int | np.integer) or count < 0:
            raise InputError(f"count must be this rank's number of rows, not {count!r}")
        header.per_rank = {"rows": count}
    counts = header.gathered()["rows"]
    start = 0 if comm.is_padding_only else sum(counts[: comm.rank])
    return torch.arange(start, start + count, device=device)


@torch.compiler.disable
def all_sum(tensor: Tensor, *, group: ProcessGroup | None = None, timeout: float | None = None) -> Tensor:
    """The sum of every rank's `tensor`, as a new tensor that keeps the gradient.

    (...) -> (...), with the same shape on all ranks. Half precision is summed and returned in float32, and
    integers and booleans in int64. As with `all_gather`, DDP's average is the single-process gradient.

    Collectives: one handshake and one all-reduce forward, and the same backward.
    """
    with Communicator("all_sum", group, timeout, tensor) as comm:
        with handshake(comm) as header:
            _describe(header, "tensor", tensor)
            header.must_match["tensor shape"] = tuple(tensor.shape)
            local = tensor.to(_sum_dtype(tensor), copy=comm.size == 1)
            if comm.is_padding_only:
                local = local * 0
        return _sum_over_ranks(comm, header, local)


@torch.compiler.disable
def all_mean(rows: Tensor, *, group: ProcessGroup | None = None, timeout: float | None = None) -> Tensor:
    """The mean over axis 0 of every rank's rows, keeping the gradient.

    (rows, ...) -> (...). Row counts may differ between ranks, and may be 0. Without any rows the mean is NaN.
    The result is float32 for half precision, and has the default dtype for integers and booleans.

    Collectives: those of `all_sum`, on a tensor of the result's size.
    """
    with Communicator("all_mean", group, timeout, rows) as comm:
        with handshake(comm) as header:
            _describe(header, "rows", rows)
            if rows.ndim == 0:
                raise InputError("rows has 0 axes: pass one value for each row, not their mean on this rank")
            counted = rows[:0] if comm.is_padding_only else rows
            header.per_rank["rows"] = len(counted)
            local = counted.sum(0, dtype=_sum_dtype(rows))
        return _sum_over_ranks(comm, header, local) / sum(header.gathered()["rows"])


@torch.compiler.disable
def shuffle_batch(
    tensor: Tensor, *, group: ProcessGroup | None = None, timeout: float | None = None
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Redistributes the global batch at random. Returns this rank's new rows, and `unshuffle`.

    (rows, ...) -> (rows, ...): each rank keeps its row count. `unshuffle` takes one output for each new row,
    of any trailing shape, and returns the outputs of this rank's original rows in their order. Neither
    carries a gradient. The permutation comes from rank 0's generator. MoCo does this so that BatchNorm's
    statistics do not reveal a query's key.

    Collectives: one handshake and one all-to-all, and the same again in `unshuffle`.
    """
    with Communicator("shuffle_batch", group, timeout, tensor) as comm:
        with handshake(comm) as header:
            header.must_match |= _describe_rows("tensor", tensor)
            header.per_rank = {"rows": len(tensor), "seed": int(torch.randint(2**48, (), device="cpu"))}
        counts = header.gathered()["rows"]
        generator = torch.Generator().manual_seed(header.gathered()["seed"][0])
        sources = torch.randperm(sum(counts), generator=generator, device="cpu")
        shuffled = _permute(comm, tensor, counts, sources)

    @torch.compiler.disable
    def unshuffle(outputs: Tensor) -> Tensor:
        with Communicator("unshuffle", group, timeout, outputs) as back:
            with handshake(back) as answer:
                answer.must_match |= _describe_rows("outputs", outputs) | {
                    "shuffle": generator.initial_seed()
                }
                if len(outputs) != counts[back.rank]:
                    raise InputError(
                        f"outputs has {len(outputs)} rows, but {counts[back.rank]} were shuffled"
                    )
            return _permute(back, outputs, counts, sources.argsort())

    return shuffled, unshuffle


def _describe(header: Header, name: str, tensor: Tensor) -> None:
    require_tensor(name, tensor)
    if tensor.is_complex():
        raise InputTypeError(f"{name} must be real, not {tensor.dtype}: pass torch.view_as_real({name})")
    header.must_match |= describe_tensor(name, tensor) | {"grad mode": torch.is_grad_enabled()}
    header.per_rank["grad"] = needs_grad(tensor)


def _sum_dtype(tensor: Tensor) -> torch.dtype:
    return widen_dtype(tensor.dtype) if tensor.is_floating_point() else torch.int64


def _sum_over_ranks(comm: Communicator, header: Header, local: Tensor) -> Tensor:
    if comm.size == 1:
        return local
    total = comm.all_reduce(local.detach())
    if not any(header.gathered()["grad"]):
        return total
    return attach_all_reduce_gradient(comm, ensure_requires_grad(local), total)


def _describe_rows(name: str, tensor: Tensor) -> dict[str, object]:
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
