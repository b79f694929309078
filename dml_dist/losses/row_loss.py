"""Any loss that is a mean over rows, as a plain function."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves

from ..base.autograd import Number, needs_grad
from ..base.checks import require_axis_to_pad, require_positive_int, require_tensor
from ..base.chunked import PartialLoss, chunk_budget, sum_over_chunks
from ..base.modules import override_attributes
from ..base.random_state import per_rank_rng
from ..base.row_functions import TRIED_ROWS, differ_beyond_rounding, running_function, try_function
from ..base.tensors import move_to, split_range, widen_dtype
from ..comm.absence import name_ranks
from ..comm.handshake import gather_json, require_same
from ..errors import InputError, InputTypeError, RankMismatchError
from ..fused.cross_rank import ADDING_UP
from ..pipeline.call import AnyTensors, Call, Term
from ..pipeline.module import DistributedModule
from ..pipeline.objective import FIRST_TRAINING_CALL, Batch, Method, Objective, Placement, Route


class RowLoss(DistributedModule):
    """The mean of `function(rows, batch, index, **shared)` over every rank's rows.

    The function gets dicts of tensors: `rows`, some consecutive rows of the global batch, and `batch`, all
    of them. `index` says where the former lie in the latter. It returns one value for each row, or a dict of
    such with the key "loss". The means of the other keys are left in `.stats`.

    Args:
        function: it runs once for each chunk of rows, so a row's value must depend neither on earlier calls
            nor on the rest of its chunk. The first training call tries that on a few rows. The function is
            never called with no rows, and may be a module with parameters.
        chunk_size: the most rows in one call. None picks it so that memory is linear in the batch.
        pad: the names of the tensors whose axis 1 may differ between ranks. It is filled up with zeros.
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    def __init__(
        self,
        function: Callable[..., Tensor | Mapping[str, Tensor]],
        *,
        chunk_size: int | None = None,
        pad: Collection[str] = (),
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(group, timeout)
        if not callable(function):
            raise InputTypeError(f"function must be callable, not a {type(function).__name__}")
        if chunk_size is not None:
            require_positive_int("chunk_size", chunk_size)
        self.function = function
        self.chunk_size = chunk_size
        self.pad = (pad,) if isinstance(pad, str) else tuple(pad)

    @torch.compiler.disable
    def forward(
        self, rows: Mapping[str, Tensor], references: Mapping[str, Tensor] | None = None, **shared: Any
    ) -> Tensor:
        """Named tensors (rows, ...) -> the global loss, a scalar. Rows may differ between ranks.

        `references` are named tensors with any number of rows each, which appear in `batch` alone. `shared`
        must be equal on all ranks, and a tensor among them gets the single-process gradient.

        Collectives: two handshakes and one gather forward, or three of each if a rank has no rows. Backward:
        one handshake, one reduce-scatter for each tensor that needs a gradient, and one all-reduce for shared
        tensors and parameters.
        """
        given = list(rows.values()) if isinstance(rows, Mapping) else []
        with self._checking_arguments(next(iter(given), None)) as comm:
            references = {} if references is None else references
            inputs = self._read(rows, references)
            inputs.must_match["keyword arguments"] = sorted(shared)
            inputs.settings = {"function": self.function} | {f"{key}=": shared[key] for key in sorted(shared)}
            objective = RowFunction(self.function, list(rows), list(references), shared, self.chunk_size)
        return self._run(comm, Call(inputs, [Term(objective)]))

    def _read(self, rows: Mapping[str, Tensor], references: Mapping[str, Tensor]) -> AnyTensors:
        _check_named("rows", rows)
        _check_named("references", references)
        lengths = {name: len(tensor) for name, tensor in rows.items()}
        if len(set(lengths.values())) != 1:
            raise InputError(f"rows must have one tensor or more, with equally many rows, but has {lengths}")
        if twice := sorted(rows.keys() & references.keys()):
            raise InputError(f"{twice} are in both rows and references")
        given, device = {**rows, **references}, next(iter(rows.values())).device
        for name in self.pad:
            if name not in given:
                raise InputError(f"pad has {name!r}, but the tensors are {list(given)}")
            require_axis_to_pad(name, given[name])
        # Sorted, since the ranks' dicts may be in different orders.
        tensors = {name: given[name].to(device) for name in (*sorted(rows), *sorted(references))}
        must_match: dict[str, object] = {
            "keys of rows": sorted(rows),
            "keys of references": sorted(references),
        }
        return AnyTensors(tensors, must_match=must_match, padded=sorted(set(self.pad)))

    def _options(self) -> dict[str, object]:
        return {"pad": tuple(sorted(self.pad))}

    def _routes(self) -> list[tuple[str, Route]]:
        objective = RowFunction(self.function, (), (), {}, self.chunk_size)
        return [(objective.name, objective.route)]


def _check_named(argument: str, tensors: object) -> None:
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise InputTypeError(
            f"{argument} must be a dict from names to tensors, not a {type(tensors).__name__}"
        )
    for name, tensor in tensors.items():
        require_tensor(f"{argument}[{name!r}]", tensor)
        if tensor.ndim == 0:
            raise InputError(f"{argument}[{name!r}] has no rows: pass a scalar as a keyword argument")


MIN_CHUNK_ROWS = 128  # with fewer rows, a matmul is bound by memory bandwidth


class Arguments(NamedTuple):
    """Everything that the function is given and that may need a gradient."""

    # Split in advance, since the gradient of a slice would be as large as all the rows.
    local: dict[str, tuple[Tensor, ...]]
    gathered: dict[str, Tensor]
    parameters: dict[Any, Any]


@dataclass
class RowFunction(Objective):
    function: Callable[..., Any]
    rows: Sequence[str]  # the names of the tensors that have one row for each term
    others: Sequence[str]  # the names of those that appear in the batch alone
    shared: Mapping[str, Any]
    chunk_size: int | None
    name = "RowLoss"
    route = Route(Method.BY_ROWS, Placement.LOCAL_ANCHORS, syncs_device=True)

    def __post_init__(self) -> None:
        self.references = [*self.rows, *self.others]
        # A shared tensor is known by its keyword, and a parameter by its module and name.
        self.parameters = {key: each for key, each in sorted(self.shared.items()) if needs_grad(each)}
        for module in self.function.modules() if isinstance(self.function, nn.Module) else ():
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                self.parameters[module, name] = weight

    def compute_partial(self, batch: Batch) -> PartialLoss:
        first = batch.local[self.rows[0]]
        whole = {name: batch.gathered[name] for name in self.references}
        size = self.chunk_size or _default_chunk_size(
            [*whole.values(), *tree_leaves(dict(self.shared))], first
        )
        local = {name: batch.local[name].split(size) for name in self.rows}
        arguments = Arguments(local, whole, batch.parameters)
        chunks = split_range(len(first), size)
        constants = {key: value for key, value in self.shared.items() if key not in batch.parameters}
        shared = {key: _constant(value, first.device) for key, value in constants.items()}
        shared |= {key: batch.parameters[key] for key in self.shared if key in batch.parameters}
        keys: list[list[str]] = []

        def compute_chunk(span: slice, given: Arguments) -> PartialLoss:
            rows = {name: parts[span.start // size] for name, parts in given.local.items()}
            index = torch.arange(span.start, span.stop, device=first.device) + batch.starts[self.rows[0]]
            result = self._call(rows, index, given, shared, batch.autocast)
            partial_loss = _sum_result(result, len(index), batch.dtype)
            keys.append(list(partial_loss.stats))
            if keys[-1] != keys[0]:
                raise InputError(
                    f"the function returned the keys {keys[0]} for some rows, and {keys[-1]} for others"
                )
            return partial_loss

        if batch.flags[FIRST_TRAINING_CALL] and len(whole[self.rows[0]]):
            self._try_function(batch, shared, size)
        with (
            running_function(self.name, _by_name({name: batch.local[name] for name in self.rows}, whole)),
            per_rank_rng(batch.rank, first.device) if batch.is_split else nullcontext(),
        ):
            result = sum_over_chunks(
                compute_chunk,
                chunks,
                arguments,
                name=self.name,
                other_ranks_add=batch.is_split,
                may_keep_graph=False,
            )
        stats = result.stats
        if batch.cross_rank is not None and 0 in batch.counts[self.rows[0]]:
            require_same(batch.cross_rank, ADDING_UP)  # a rank without rows learns the keys from the others
            of_others = max(gather_json(batch.cross_rank, list(stats)), key=len)
            stats = stats if chunks else dict.fromkeys(of_others, 0)
        return PartialLoss({"loss": result.sums.get("loss", 0)}, {"loss": len(first)}, stats=stats)

    def _try_function(self, batch: Batch, shared: dict[str, Any], chunk_size: int) -> None:
        """Every rank tries it on the first rows of the global batch, and must get the same values."""
        first, precision = batch.gathered[self.rows[0]], batch.autocast or batch.dtype
        whole = {name: batch.gathered[name].clone() for name in self.references}

        def values_of(span: slice) -> Tensor:
            rows = {name: whole[name][span].clone() for name in self.rows}
            index = torch.arange(span.start, span.stop, device=first.device)
            with running_function(self.name, _by_name(rows, whole)):
                result = self._call(
                    rows, index, Arguments({}, whole, batch.parameters), shared, batch.autocast
                )
            return _read_result(result, len(index))["loss"]

        count = min(TRIED_ROWS, chunk_size, len(first))
        values = try_function(self.name, self.function, values_of, count, shared, first.device, precision)
        if (comm := batch.cross_rank) is None:
            return
        require_same(comm, ADDING_UP)
        by_rank = comm.all_gather(values)
        others = zip(comm.ranks, by_rank, strict=True)
        if odd := [rank for rank, other in others if differ_beyond_rounding(by_rank[0], other, precision)]:
            comm.failure = RankMismatchError(
                f"the function of RowLoss gives the same rows other values on {name_ranks(odd)} than on rank "
                f"{comm.ranks[0]}. What it reads from a closure or a config must be equal on all ranks."
            )
            raise comm.failure

    def _call(
        self,
        rows: dict[str, Tensor],
        index: Tensor,
        given: Arguments,
        shared: dict[str, Any],
        half: torch.dtype | None,
    ) -> object:
        device = index.device
        shared = {key: given.parameters.get(key, value) for key, value in shared.items()}
        weights = {key: value for key, value in given.parameters.items() if key not in shared}
        autocast = torch.autocast(device.type, half, cache_enabled=False) if half else nullcontext()
        with override_attributes(weights), autocast:
            return self.function(rows, dict(given.gathered), index, **shared)


def _default_chunk_size(others: Sequence[object], like: Tensor) -> int:
    """The rows may be compared with any tensor among `others`, such as a queue, and often with several."""
    longest = max(len(each) for each in others if isinstance(each, Tensor) and each.ndim)
    return max(MIN_CHUNK_ROWS, chunk_budget(like) // 4 // max(1, longest))


def _constant(value: Any, device: torch.device) -> Any:
    return move_to(value, device, widen_dtype(value.dtype)) if isinstance(value, Tensor) else value


def _by_name(rows: Mapping[str, Tensor], batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    named = {f"rows[{name!r}]": tensor for name, tensor in rows.items()}
    return named | {f"batch[{name!r}]": tensor for name, tensor in batch.items()}


def _read_result(result: object, rows: int) -> dict[str, Tensor]:
    values: dict[Any, Any] = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in values or not all(isinstance(key, str) for key in values):
        raise InputError(f'the function must return string keys with "loss" among them, not {list(values)}')
    for key, value in values.items():
        if not isinstance(value, Tensor):
            raise InputTypeError(f"the function's {key} must be a tensor, not {type(value).__name__}")
        if value.shape != (rows,):
            raise InputError(
                f"the function's {key} must have one value for each row, shape ({rows},), but has shape "
                f'{tuple(value.shape)}. With torch\'s losses, pass reduction="none".'
            )
    return values


def _sum_result(result: object, rows: int, dtype: torch.dtype) -> PartialLoss:
    values = _read_result(result, rows)
    loss = values.pop("loss").to(dtype).sum()
    stats: dict[str, Number] = {key: values[key].detach().sum(dtype=dtype) for key in sorted(values)}
    return PartialLoss({"loss": loss}, stats=stats)
