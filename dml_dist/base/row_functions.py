"""Checks that a user's loss function may run once for each chunk of rows on each rank.

That is exact only if a row's value depends neither on earlier calls nor on the other rows of its chunk. So
the function is tried on a few rows, in a module's first training call.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from .chunked import untracked_by_checkpoints
from .random_state import current_state, has_drawn_since, replay_rng, seed_rng
from .settings import fingerprint

TRIED_ROWS = 8
# How far rounding may move a value, relative to the largest. Another shape takes another matmul kernel.
BETWEEN_CALLS = {torch.float64: 1e-9, torch.float32: 1e-5}
BETWEEN_CHUNKINGS = {torch.float64: 1e-4, torch.float32: 1e-2}
IN_HALF_PRECISION = 0.05
BATCH_NORM = "Apply a BatchNorm before the loss, as a SyncBatchNorm."
UPDATE_AFTERWARDS = "Update state, such as a running mean, once after the loss, from the global batch."

_running_loss: ContextVar[str | None] = ContextVar("running_loss", default=None)


def refuse_inside_a_loss_function(call: str) -> None:
    if (name := _running_loss.get()) is not None:
        raise _refusal(name, f"calls {call}", "Call it before the loss, and pass the result in.")


@contextmanager
def running_function(name: str, inputs: Mapping[str, Tensor]) -> Iterator[None]:
    """Raises if the body issues one of our collectives, or changes one of `inputs`. `name` is the loss's."""
    versions = {key: tensor._version for key, tensor in inputs.items() if not tensor.is_inference()}
    token = _running_loss.set(name)
    try:
        yield
    finally:
        _running_loss.reset(token)
    for key, version in versions.items():
        if inputs[key]._version != version:
            raise _refusal(name, f"changes {key} in place", "Use an operation that returns a new tensor.")


def try_function(
    name: str,
    function: object,
    values_of: Callable[[slice], Tensor],
    rows: int,
    arguments: Mapping[str, object],
    device: torch.device,
    precision: torch.dtype,
) -> Tensor:
    """Raises unless `function` can be evaluated in chunks. Returns its values for the first `rows` rows.

    `values_of(span)` calls it on some of those rows. It may only read or clamp `arguments` and its buffers.
    """

    def run(*spans: slice) -> tuple[Tensor, bool]:
        with (
            replay_rng(current_state([device])),
            torch.compiler.set_stance("force_eager"),
            untracked_by_checkpoints(),
        ):
            seed_rng(0, device)
            seeded = current_state([device])
            values = torch.cat([values_of(span).detach().cpu().double() for span in spans])
            return values, has_drawn_since(seeded)

    first, draws = run(slice(0, rows))
    state = _fingerprints(function, arguments)
    second, _ = run(slice(0, rows))
    for key, value in _fingerprints(function, arguments).items():
        if value != state.get(key):
            raise _refusal(name, f"changes {key}", f"{UPDATE_AFTERWARDS} {BATCH_NORM}")
    if _differ(first, second, BETWEEN_CALLS.get(precision, 1e-3)).any():
        remedy = f"{UPDATE_AFTERWARDS} Draw random numbers from the global generators."
        raise _refusal(name, "gives other values when it is called again", remedy)
    if draws or rows < 2:
        return first

    edge = min(2, rows // 2)
    remedy = f"Take statistics from the whole batch, and a row's position from `index`. {BATCH_NORM}"
    try:
        in_parts, _ = run(slice(0, edge), slice(edge, rows))
    except ValueError as error:  # as a BatchNorm raises for one row
        raise _refusal(name, f"fails on a smaller chunk ({error})", remedy) from error
    if differ_beyond_rounding(first, in_parts, precision):
        raise _refusal(name, "gives a row a value that depends on the other rows of its chunk", remedy)
    return first


def differ_beyond_rounding(first: Tensor, second: Tensor, precision: torch.dtype) -> bool:
    """A few rows may differ, since rounding can flip a comparison, as with a margin."""
    differs = _differ(first, second, BETWEEN_CHUNKINGS.get(precision, IN_HALF_PRECISION))
    return int(differs.sum()) > len(first) // 4


def _differ(first: Tensor, second: Tensor, tolerance: float) -> Tensor:
    size = first.abs().nan_to_num(0, 0).max().item() + 0.01  # a value near 0 may be all rounding error
    return ~torch.isclose(first, second, rtol=0, atol=tolerance * size, equal_nan=True)


def _fingerprints(function: object, arguments: Mapping[str, object]) -> dict[str, int]:
    owner = getattr(function, "__self__", function)
    state = {f"its argument {key}": value for key, value in arguments.items()}
    if isinstance(owner, nn.Module):
        state |= {f"its buffer {key}": value for key, value in owner.named_buffers()}
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    return {
        key: fingerprint([each.detach()]) for key, each in tensors.items() if each.layout == torch.strided
    }


def _refusal(name: str, what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"the function of {name} {what}, but it runs once for each chunk of rows on each rank. {remedy}"
    )
