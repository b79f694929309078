"""Running a sentence-transformers model on a column: whole, or in chunks that are replayed in backward."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ...base.tensors import pad_to
from ...caching.cached_loss import cached_loss
from .columns import Features, split_column

POOLED = ("sentence_embedding",)
TOKENS = ("token_embeddings", "attention_mask")


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside DDP, FSDP and torch.compile."""
    children = dict(model.named_children())
    inner = [children[name] for name in ("module", "_fsdp_wrapped_module", "_orig_mod") if name in children]
    return unwrap_model(inner[0]) if inner else model


def is_multi_vector(model: nn.Module) -> bool:
    return any(kind.__name__ == "MultiVectorEncoder" for kind in type(unwrap_model(model)).__mro__)


def embed(
    model: nn.Module, features: Features, keys: Sequence[str], chunk_size: int | None, **options: Any
) -> dict[str, Tensor]:
    """The model's outputs under `keys`, for this rank's rows. `options` go to its forward."""
    if chunk_size is None:
        outputs = model(features, **options)
        return {key: outputs[key] for key in keys}
    encoder = _ChunkEncoder(model, keys, _longest(features), options)
    return cached_loss(lambda outputs: outputs, encoder, features, chunk_size=chunk_size, split=split_column)


def _longest(features: Features) -> int:
    mask = features.get("attention_mask")
    return int(features.get("max_length_q", 0)) if mask is None else mask.shape[-1]


class _ChunkEncoder(nn.Module):
    """Chunks lose their trailing padding, so their tokens are padded again to the column's length."""

    def __init__(self, model: nn.Module, keys: Sequence[str], tokens: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.keys = keys
        self.tokens = tokens
        self.options = options

    def forward(self, **features: Any) -> dict[str, Tensor]:
        outputs = self.model(features, **self.options)
        return {
            key: pad_to(outputs[key], self.tokens) if key in TOKENS else outputs[key] for key in self.keys
        }
