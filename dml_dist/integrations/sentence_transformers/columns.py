"""A sentence-transformers column of features: its chunks, and an id for each of its rows."""

from typing import Any

import torch
from torch import Tensor

from ...base.ids import id_number
from ...base.slices import split_range
from ...caching.chunks import cut_by_rows

Features = dict[str, Any]
# These say how rows are padded or packed, and nothing of what they are.
LAYOUT = (
    "attention_mask",
    "offsets",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "seq_idx",
    "position_ids",
    "prompt_length",
)
# Odd multipliers that scatter a value and its place over 64 bits.
SCATTER = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F


def count_rows(features: Features) -> int:
    from sentence_transformers.base.losses.gradcache import _get_batch_size

    return len(features["offsets"]) if "offsets" in features else _get_batch_size(features)


def split_column(features: Features, chunk_size: int) -> list[Features]:
    """As their cached losses cut it: packed tokens and image patches too, and without trailing padding."""
    from sentence_transformers.base.losses.gradcache import _create_minibatch

    runs = split_range(count_rows(features), chunk_size)
    if not runs:
        return [features]
    lists = {name: value for name, value in features.items() if isinstance(value, list)}
    scalars = {
        name: value for name, value in features.items() if isinstance(value, Tensor) and not value.ndim
    }
    others = {name: value for name, value in features.items() if name not in lists and name not in scalars}
    if "offsets" in features:
        chunks = _split_bags(others, runs)
    else:
        chunks = [_create_minibatch(others, run.start, run.stop) for run in runs]
    return [chunk | scalars | local for chunk, local in zip(chunks, cut_by_rows(lists, runs), strict=True)]


def row_ids(features: Features, rows: int) -> Tensor | None:
    """A hash of all of each row's features, however it is padded or packed. None if that cannot be told."""
    tokens = features.get("input_ids")
    ids = None
    others = []
    for name, value in features.items():
        is_per_row = (isinstance(value, Tensor) and value.ndim) or (
            isinstance(value, list) and len(value) == rows
        )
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


def _split_bags(features: Features, runs: list[slice]) -> list[Features]:
    """StaticEmbedding's layout: all the tokens in one vector, and where each row starts."""
    tokens, offsets = features["input_ids"], features["offsets"]
    starts = [*offsets.tolist(), len(tokens)]
    return [
        features
        | {
            "input_ids": tokens[starts[run.start] : starts[run.stop]],
            "offsets": offsets[run] - starts[run.start],
        }
        for run in runs
    ]


def _hash_tokens(features: Features, name: str, rows: int) -> Tensor:
    """Of a feature with one entry for each token. Beside the tokens themselves, zeros add nothing."""
    values = features[name]
    starts = features.get("offsets", features.get("cu_seq_lens_q"))
    if starts is None:
        mask = features.get("attention_mask", torch.ones_like(values)).long()
        return (_scattered(name, values, mask.cumsum(1)) * mask).sum(1)
    indices = torch.arange(values.numel(), device=values.device)
    starts = starts[:rows].long()
    owners = torch.searchsorted(starts, indices, right=True) - 1
    hashes = _scattered(name, values.flatten(), indices - starts[owners] + 1)
    return indices.new_zeros(rows).index_add_(0, owners, hashes)


def _hash_row_by_row(features: Features, names: list[str]) -> Tensor | None:
    """Of images and the like, which may be packed. None unless the rows' parts make up each feature."""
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
    return _scattered(name, values.flatten(), torch.arange(values.numel(), device=values.device)).sum()


def _scattered(name: str, values: Tensor, indices: Tensor) -> Tensor:
    whole = values.detach().float().view(torch.int32).long() if values.is_floating_point() else values.long()
    bits = whole * SCATTER[0] + indices * SCATTER[1]
    if name != "input_ids":
        bits = (bits ^ id_number(name, name)) * (whole != 0)
    bits = (bits ^ (bits >> 31)) * SCATTER[2]
    return bits ^ (bits >> 29)
