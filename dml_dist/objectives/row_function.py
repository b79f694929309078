"""A user's function of some rows and the whole batch."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..base.autograd import needs_grad, widened
from ..base.by_rows import cell_budget, tally_by_rows
from ..base.cuts import spans
from ..base.devices import moved
from ..base.overrides import overriding
from ..base.random_state import own_draws
from ..base.stateless import require_stateless
from ..base.tally import Tally
from ..errors import InputError, InputTypeError
from ..fused.merging import Peers
from .batch import FIRST_TRAINING_CALL, Batch
from .objective import Learned, Objective
from .routes import Method, Placement, Route

FEWEST_ROWS = 128  # of a chunk, below which a matrix product waits for memory


class Arguments(NamedTuple):
    """All that may need a gradient."""

    # In chunks, since a slice's gradient would be as large as all the rows.
    own: dict[str, tuple[Tensor, ...]]
    all: dict[str, Tensor]
    learned: dict[Any, Any]


@dataclass
class RowFunction(Objective):
    function: Callable[..., Any]
    rows: Sequence[str]  # the names of the tensors that have one row for each term
    others: Sequence[str]  # the names of those that appear in the batch alone
    shared: Mapping[str, Any]
    chunk_size: int | None
    name = "RowLoss"
    route = Route(Method.BY_ROWS, Placement.OWN_ANCHORS, reads_device=True)

    def __post_init__(self) -> None:
        self.references = [*self.rows, *self.others]
        # A shared tensor is known by its keyword, and a parameter by its module and name.
        learned: dict[Any, Tensor] = {
            key: value for key, value in sorted(self.shared.items()) if needs_grad(value)
        }
        for module in self.function.modules() if isinstance(self.function, nn.Module) else ():
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                learned[module, name] = weight
        self.learned = learned

    def tally(self, batch: Batch, learned: Learned) -> Tally:
        first = batch.own[self.rows[0]]
        whole = {name: batch.all[name] for name in self.references}
        size = self.chunk_size or _rows_of_a_chunk(whole, first)
        arguments = Arguments({name: batch.own[name].split(size) for name in self.rows}, whole, dict(learned))
        chunks = spans(len(first), size)
        shared = {
            key: _constant(value, first.device) for key, value in self.shared.items() if key not in learned
        }
        shared |= {key: learned[key] for key in self.shared if key in learned}
        keys: list[list[str]] = []

        def of_chunk(span: slice, given: Arguments) -> Tally:
            rows = {name: parts[span.start // size] for name, parts in given.own.items()}
            index = torch.arange(span.start, span.stop, device=first.device) + batch.starts[self.rows[0]]
            tally = _tally_of(self._call(rows, index, given, shared, batch.autocast), len(index), batch.dtype)
            keys.append(list(tally.stats))
            if keys[-1] != keys[0]:
                raise InputError(
                    f"the function returned the keys {keys[0]} for some rows, and {keys[-1]} for others"
                )
            return tally

        inputs: dict[str, object] = {f"rows[{name!r}]": batch.own[name] for name in self.rows}
        inputs |= {f"batch[{name!r}]": tensor for name, tensor in whole.items()}
        inputs |= {f"its argument {key}": value for key, value in shared.items()}
        inputs |= {f"its parameter {key[1]}": value for key, value in learned.items() if key not in shared}
        with (
            require_stateless(self.name, self.function, inputs, batch.flags[FIRST_TRAINING_CALL]),
            own_draws(batch.rank, first.device) if batch.is_shared else nullcontext(),
        ):
            found = tally_by_rows(
                of_chunk,
                chunks,
                arguments,
                name=self.name,
                other_ranks_add=batch.is_shared,
                may_keep_graph=False,
            )
        stats = found.stats
        if batch.peers is not None and 0 in batch.counts[self.rows[0]]:
            of_others = _longest_list(batch.peers, list(stats))
            stats = stats if chunks else dict.fromkeys(of_others, 0)
        return Tally({"loss": found.sums.get("loss", 0)}, {"loss": len(first)}, stats=stats)

    def _call(
        self,
        rows: dict[str, Tensor],
        index: Tensor,
        given: Arguments,
        shared: dict[str, Any],
        half: torch.dtype | None,
    ) -> object:
        device = index.device
        shared = {key: given.learned.get(key, value) for key, value in shared.items()}
        weights = {key: value for key, value in given.learned.items() if key not in shared}
        autocast = torch.autocast(device.type, half, cache_enabled=False) if half else nullcontext()
        with overriding(weights), autocast:
            return self.function(rows, dict(given.all), index, **shared)


def _rows_of_a_chunk(batch: Mapping[str, Tensor], like: Tensor) -> int:
    """A quarter of the usual budget, since a function often compares its rows with several tensors."""
    return max(FEWEST_ROWS, cell_budget(like) // 4 // max(1, *map(len, batch.values())))


def _constant(value: Any, device: torch.device) -> Any:
    return moved(value, device, widened(value.dtype)) if isinstance(value, Tensor) else value


def _tally_of(result: object, rows: int, dtype: torch.dtype) -> Tally:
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
    loss = values.pop("loss").to(dtype).sum()
    return Tally({"loss": loss}, stats={key: values[key].detach().sum(dtype=dtype) for key in sorted(values)})


def _longest_list(peers: Peers, words: list[str]) -> list[str]:
    """Of the ranks' `words`. A rank without rows never calls the function, and learns its keys this way."""
    text = torch.tensor(list(json.dumps(words).encode()), dtype=torch.uint8, device="cpu")
    lengths = peers.gather(torch.tensor(len(text), device="cpu"))
    texts = peers.gather(pad(text, (0, int(lengths.max()) - len(text))))
    return json.loads(bytes(texts[lengths.argmax()].tolist()))
