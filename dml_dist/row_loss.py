"""Any loss that is a mean over rows, as a plain function."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .base.checks import require_axis_to_pad, require_positive_int, require_tensor
from .errors import InputError, InputTypeError
from .objectives.row_function import RowFunction
from .pipeline.call import AnyTensors, Call, Term
from .pipeline.module import DistributedModule


class RowLoss(DistributedModule):
    """The mean of `function(rows, batch, index, **shared)` over every rank's rows.

    The function gets dicts of tensors: `rows`, some consecutive rows of the global batch, and `batch`, all
    of them. `index` says where the former lie in the latter. It returns one value for each row, or a dict of
    such with the key "loss". The means of the other keys are left in `.stats`.

    Args:
        function: it runs once for each chunk of rows, so it must not change any tensor or call a collective.
            It is never called with no rows. It may be a module with parameters.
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

        Collectives: two headers and one gather forward, and two more of each if a rank has no rows. Backward:
        one header, one reduce-scatter for each tensor that needs a gradient, and one all-reduce for shared
        tensors and parameters.
        """
        given = list(rows.values()) if isinstance(rows, Mapping) else []
        with self._reading(next(iter(given), None)) as channel:
            references = {} if references is None else references
            inputs = self._read(rows, references)
            inputs.facts["keyword arguments"] = sorted(shared)
            inputs.settings = {"function": self.function} | {f"{key}=": shared[key] for key in sorted(shared)}
            objective = RowFunction(self.function, list(rows), list(references), shared, self.chunk_size)
        return self._run(channel, Call(inputs, [Term(objective)]))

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
        facts: dict[str, object] = {"keys of rows": sorted(rows), "keys of references": sorted(references)}
        return AnyTensors(tensors, facts=facts, padded=sorted(set(self.pad)))

    def _options(self) -> dict[str, object]:
        return {"pad": tuple(sorted(self.pad))}

    def _terms(self) -> list[Term]:
        return [Term(RowFunction(self.function, (), (), {}, self.chunk_size))]


def _check_named(argument: str, tensors: object) -> None:
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise InputTypeError(
            f"{argument} must be a dict from names to tensors, not a {type(tensors).__name__}"
        )
    for name, tensor in tensors.items():
        require_tensor(f"{argument}[{name!r}]", tensor)
        if tensor.ndim == 0:
            raise InputError(f"{argument}[{name!r}] has no rows: pass a scalar as a keyword argument")
