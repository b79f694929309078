"""A sentence-transformers column of features: embedding it, whole or in chunks, and hashing its rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...base.ids import id_number
from ...base.tensors import pad_to, split_range
from ...caching.cached_loss import cached_loss
from ...caching.chunks import split_by_rows

POOLED = ("sentence_embedding",)
TOKENS = ("token_embeddings", "attention_mask")
Features = dict[str, Any]
# These features describe how rows are padded or packed, not their content.
LAYOUT = (
    "attention_mask",
    "offsets",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "seq_idx",
    "position_ids",
    "prompt_length",
)
# Odd multipliers that spread a value and its position over 64 bits.
SCATTER = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F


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


def count_rows(features: Features) -> int:
    from sentence_transformers.base.losses.gradcache import _get_batch_size

    return len(features["offsets"]) if "offsets" in features else _get_batch_size(features)


def split_column(features: Features, chunk_size: int) -> list[Features]:
    """Splits as sentence-transformers' cached losses do, which also drops each chunk's trailing padding."""
    from sentence_transformers.base.losses.gradcache import _create_minibatch

    spans = split_range(count_rows(features), chunk_size)
    if not spans:
        return [features]
    lists = {name: value for name, value in features.items() if isinstance(value, list)}
    scalars = {name: each for name, each in features.items() if isinstance(each, Tensor) and not each.ndim}
    others = {name: value for name, value in features.items() if name not in lists and name not in scalars}
    if "offsets" in features:
        chunks = _split_bags(others, spans)
    else:
        chunks = [_create_minibatch(others, span.start, span.stop) for span in spans]
    return [chunk | scalars | local for chunk, local in zip(chunks, split_by_rows(lists, spans), strict=True)]


def row_ids(features: Features, rows: int) -> Tensor | None:
    """A hash of all of each row's features, however it is padded or packed. None if that cannot be told."""
    tokens = features.get("input_ids")
    ids = None
    others = []
    for name, value in features.items():
        is_list_of_rows = isinstance(value, list) and len(value) == rows
        is_per_row = is_list_of_rows or (isinstance(value, Tensor) and value.ndim)
        if name in LAYOUT or not is_per_row:
            continue
        if tokens is not None and isinstance(value, Tensor) and value.shape == tokens.shape:
            hashes = _hash_tokens(features, name, rows)
            ids = hashes if ids is None else ids + hashes
        else:
            others.append(name)
    if not others or rows == 0:
        return ids
    of_others = _hash_row_by_row(features, others)
    return of_others if of_others is None or ids is None else ids + of_others.to(ids.device)


def _split_bags(features: Features, spans: list[slice]) -> list[Features]:
    """StaticEmbedding's layout: all the tokens in one vector, and where each row starts."""
    tokens, offsets = features["input_ids"], features["offsets"]
    starts = [*offsets.tolist(), len(tokens)]
    chunks = []
    for span in spans:
        first, end = starts[span.start], starts[span.stop]
        chunks.append(features | {"input_ids": tokens[first:end], "offsets": offsets[span] - first})
    return chunks


def _hash_tokens(features: Features, name: str, rows: int) -> Tensor:
    """Hashes a feature with one entry per token. Zeros are ignored, except in the token ids."""
    values = features[name]
    starts = features.get("offsets", features.get("cu_seq_lens_q"))
    if starts is None:
        mask = features.get("attention_mask", torch.ones_like(values)).long()
        return (_mix_bits(name, values, mask.cumsum(1)) * mask).sum(1)
    indices = torch.arange(values.numel(), device=values.device)
    starts = starts[:rows].long()
    owners = torch.searchsorted(starts, indices, right=True) - 1
    hashes = _mix_bits(name, values.flatten(), indices - starts[owners] + 1)
    return indices.new_zeros(rows).index_add_(0, owners, hashes)


def _hash_row_by_row(features: Features, names: list[str]) -> Tensor | None:
    """Hashes features such as images, which may be packed. None if they cannot be split into rows."""
    rows = split_column(features, 1)
    total: Any = 0
    for name in names:
        parts = [row.get(name, features[name][:0]) for row in rows]
        if sum(map(len, parts)) != len(features[name]):
            return None
        if isinstance(features[name], Tensor):
            hashes = torch.stack([_hash_tensor(name, part) for part in parts]).cpu()
        elif all(isinstance(part[0], str | int) for part in parts):
            hashes = torch.tensor([id_number(name, f"{name} {part[0]}") for part in parts], device="cpu")
        else:
            return None
        total = total + hashes
    return total


def _hash_tensor(name: str, values: Tensor) -> Tensor:
    return _mix_bits(name, values.flatten(), torch.arange(values.numel(), device=values.device)).sum()


def _mix_bits(name: str, values: Tensor, indices: Tensor) -> Tensor:
    whole = values.detach().float().view(torch.int32).long() if values.is_floating_point() else values.long()
    bits = whole * SCATTER[0] + indices * SCATTER[1]
    if name != "input_ids":
        bits = (bits ^ id_number(name, name)) * (whole != 0)
    bits = (bits ^ (bits >> 31)) * SCATTER[2]
    return bits ^ (bits >> 29)
