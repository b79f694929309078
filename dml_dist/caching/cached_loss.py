"""Gradient accumulation that keeps every negative (Gao et al., 2021).

The encoders' outputs are one autograd function of their weights. Its backward replays the chunks, and
accumulates gradients into detached copies of the weights. Each real weight then gets a single gradient, as in
a plain step, which is all that DDP, a framework or a hook ever sees.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from ..base.autograd import Context, refuse_double_backward
from ..base.modules import override_attributes
from ..comm.communicator import Communicator
from ..comm.ddp import is_inside_a_ddp, running_ddp, shares_weights
from ..comm.groups import rank_and_size
from ..comm.handshake import require_same
from ..errors import RankFailedError, UnsupportedError
from ..pipeline.trainer import running_trainer
from .chunks import Split
from .parallel import (
    SHARDING,
    as_output_of,
    expect_every_weight,
    groups_called_in_forward,
    without_collectives,
)
from .towers import Tower, keep_own_gradient, read_towers

Encoder = Callable[..., Any]
Input = Tensor | Mapping[str, Any]
CHUNKS = "chunks of an input (FSDP and SyncBatchNorm need equally many: give the ranks equal rows)"


@torch.compiler.disable
def cached_loss(
    loss_fn: Callable[..., Tensor],
    encoders: Encoder | Sequence[Encoder],
    inputs: Input | Sequence[Input],
    *,
    chunk_size: int,
    split: Split | None = None,
) -> Tensor:
    """The loss of one large batch, whose backward holds the activations of one chunk at a time.

    Each input is embedded in chunks without a graph, and `loss_fn(*outputs)` is called once. In backward,
    each chunk is run again, with the same random state, and given its rows of the outputs' gradient.

    Args:
        loss_fn: takes one output for each input, and returns a scalar.
        encoders: one encoder for all the inputs, or one for each. Pass DDP modules themselves. An encoder
            returns a tensor (rows, ...), or a tuple or dict of them.
        inputs: a tensor (rows, ...), called as `encoder(chunk)`; a mapping whose tensors share their rows,
            called as `encoder(**chunk)`; or a sequence of these. Rows may differ between ranks. In a
            mapping, a list with one entry for each row is split too.
        chunk_size: the most rows that an encoder sees at once.
        split: for inputs whose first axis is not the rows. `split(input, chunk_size)` returns the chunks.

    Collectives: those of `loss_fn` once, and one gradient reduction for each DDP encoder. An encoder with
    FSDP or SyncBatchNorm takes one handshake, and its own collectives for each chunk.
    """
    towers = read_towers(encoders, inputs, chunk_size, split)
    return loss_fn(*Encoders(towers).outputs("cached_loss", runs_backward=False))


@torch.compiler.disable
def cached_backward(
    loss_fn: Callable[..., Tensor],
    encoders: Encoder | Sequence[Encoder],
    inputs: Input | Sequence[Input],
    *,
    chunk_size: int,
    split: Split | None = None,
    scaler: GradScaler | None = None,
) -> Tensor:
    """`cached_loss` and its backward, scaled by `scaler`. Returns the loss, detached and unscaled."""
    trainer = running_trainer() if torch.is_grad_enabled() else None
    if trainer is not None and trainer.args.gradient_accumulation_steps > 1:
        raise UnsupportedError(
            "the Trainer scales the loss for accumulation: return cached_loss(...) to it instead"
        )
    towers = read_towers(encoders, inputs, chunk_size, split)
    loss = loss_fn(*Encoders(towers).outputs("cached_backward", runs_backward=True))
    if torch.is_grad_enabled():
        with torch.autocast(loss.device.type, enabled=False):
            torch.autograd.backward(loss if scaler is None else scaler.scale(loss))
    return loss.detach()


class Encoders:
    """The encoders of one `cached_loss` call, with the modules that they are or that they call."""

    def __init__(self, towers: Sequence[Tower]) -> None:
        self.towers = towers
        self.roots: list[nn.Module] = []
        self.modules: dict[nn.Module, None] = {}
        self.ddps: list[DistributedDataParallel] = []
        self.reducing: list[DistributedDataParallel] = []  # those that were not under no_sync

    def outputs(self, call: str, runs_backward: bool) -> list[Any]:
        """Each encoder's output for all its rows."""
        with ExitStack() as stack:
            result = []
            for tower in self.towers:
                with self._record_modules(tower, call, stack):
                    result.append(tower.embed())
        tensors = [tensor for output in result for tensor in output]
        self.counts = [len(output) for output in result]
        if torch.is_grad_enabled():
            torch.clear_autocast_cache()  # it now holds casts of the weights that have no graph
            self._refuse_unreduced(call, runs_backward)
            inputs = [tensor for tower in self.towers for tensor in tower.tensors]
            anything = torch.empty(0, device="cpu", requires_grad=True)  # a function may hide its weights
            tensors = _Replay.apply(self, tensors, anything, *inputs, *self._weights())
            for ddp in self.ddps:
                tensors = as_output_of(ddp, tensors)
            self.reducing = [ddp for ddp in self.ddps if ddp.require_backward_grad_sync]
        return [tower.rebuild_output(tower_items) for tower, tower_items in self.by_tower(tensors)]

    def by_tower(self, items: Sequence[Any]) -> list[tuple[Tower, list[Any]]]:
        """Groups `items`, which has one entry per output tensor, by tower."""
        rest = iter(items)
        return [(tower, list(islice(rest, n))) for tower, n in zip(self.towers, self.counts, strict=True)]

    def replay(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the inputs' tensors, then of the weights."""
        copies = {id(weight): keep_own_gradient(nn.Parameter(weight.detach())) for weight in self.weights}
        changes: dict[Any, Any] = {(ddp, "forward"): without_collectives(ddp) for ddp in self.ddps}
        for module in self.modules:
            named = module.named_parameters(recurse=False, remove_duplicate=False)
            changes |= {(module, name): copies[id(weight)] for name, weight in named if id(weight) in copies}
        result: list[Tensor | None] = []
        with override_attributes(changes):
            for tower, tower_items in self.by_tower(gradients):
                result += tower.replay(tower_items)
        torch.clear_autocast_cache()
        self._require_faithful_replay()
        for ddp in self.reducing:
            expect_every_weight(ddp)
        grads = [weight.grad for weight in copies.values()]
        for weight in copies.values():
            weight.grad = None  # so that autograd can keep them without a copy
        return [*result, *grads]

    @contextmanager
    def _record_modules(self, tower: Tower, call: str, bypasses: ExitStack) -> Iterator[None]:
        """Records the modules that the tower runs. DDP runs once, to sync buffers, and is then bypassed."""
        seen: set[nn.Module] = set()

        def bypass(ddp: Any, *_: object) -> None:  # a hook is too late for the call that runs it
            if ddp not in self.ddps:
                self.ddps.append(ddp)
                bypasses.enter_context(override_attributes({(ddp, "forward"): without_collectives(ddp)}))

        def add(root: nn.Module, *_: object) -> None:
            if root in seen:
                return
            parts = list(root.modules())
            seen.update(parts)
            self.roots.append(root)
            self.modules |= dict.fromkeys(parts)
            _refuse_zero3(call, root)
            tower.save_state(root)
            for ddp in (part for part in parts if isinstance(part, DistributedDataParallel)):
                hooks.enter_context(ddp.register_forward_pre_hook(bypass))
                if ddp is root and root is not tower.encoder:
                    bypass(ddp)
            for group in groups_called_in_forward(parts):
                with Communicator(call, group, None) as comm:
                    require_same(comm, "", {CHUNKS: len(tower.chunks)})

        with ExitStack() as hooks:
            if isinstance(tower.encoder, nn.Module):
                add(tower.encoder)
            else:
                if isinstance(owner := getattr(tower.encoder, "__self__", None), nn.Module):
                    add(owner)
                hooks.enter_context(register_module_forward_pre_hook(add))  # a function lists no modules
            yield

    def _weights(self) -> list[Tensor]:
        """The weights that need a gradient, except FSDP's, which it takes from each chunk's own backward."""
        sharded = {part for m in self.modules if isinstance(m, SHARDING) for part in m.modules()}
        weights = (weight for m in self.modules if m not in sharded for weight in m.parameters(recurse=False))
        self.weights = list({id(weight): weight for weight in weights if weight.requires_grad}.values())[::-1]
        return list(self.weights)

    def _require_faithful_replay(self) -> None:
        for number, tower in enumerate(self.towers):
            if not tower.replay_matched():
                raise RankFailedError(
                    f"cached_loss failed on rank {rank_and_size()[0]}: in backward, the encoder of input "
                    f"{number} did not repeat its output, so its gradient would be wrong. Between the passes "
                    "it may change only through its buffers and the global random generators. torch.compile "
                    "draws other dropout masks with and without a graph: compile without dropout, or set "
                    "torch._inductor.config.fallback_random = True."
                )

    def _refuse_unreduced(self, call: str, runs_backward: bool) -> None:
        running = running_ddp()
        for root in self.roots:
            if any(isinstance(part, DistributedDataParallel) for part in root.modules()):
                continue
            if running is not None and shares_weights([running], root):
                if runs_backward:
                    raise UnsupportedError(
                        "cached_backward was called inside the forward of a DDP module, such as Lightning's "
                        "training_step, where gradients are not yet reduced. Return cached_loss(...) instead."
                    )
            elif not shares_weights(self.ddps, root) and is_inside_a_ddp(root):
                raise UnsupportedError(
                    f"{call}: the encoder {type(root).__name__} is part of a DDP module that it does not "
                    "run, so its gradients would never be reduced. Pass the DDP module itself, with inputs "
                    "that choose the tower, or call cached_loss inside that module's forward."
                )


def _refuse_zero3(call: str, root: nn.Module) -> None:
    if torch.is_grad_enabled() and any(hasattr(weight, "ds_id") for weight in root.parameters()):
        raise UnsupportedError(
            f"{call} cannot replay an encoder whose weights DeepSpeed's ZeRO-3 has partitioned. Use ZeRO "
            "stage 1 or 2, or FSDP2."
        )


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, encoders: Encoders, outputs: list[Tensor], *inputs: Tensor) -> Any:
        ctx.encoders = encoders
        ctx.set_materialize_grads(False)
        # Saved only so that autograd detects in-place changes before the replay.
        ctx.save_for_backward(*inputs)
        frozen = [tensors for tower, tensors in encoders.by_tower(outputs) if tower.is_frozen]
        ctx.mark_non_differentiable(*chain(*frozen))
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, *gradients: Tensor | None) -> Any:
        refuse_double_backward()
        _ = ctx.saved_tensors  # raises if one has been changed
        return None, None, None, *ctx.encoders.replay(gradients)
