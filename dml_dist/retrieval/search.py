"""Exact nearest neighbours among every rank's references."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from tqdm.auto import tqdm

from ..base.checks import presence, require_positive_int
from ..base.ids import read_ids
from ..comm.communicator import Channel
from ..comm.handshake import agreement
from ..errors import InputError
from .arguments import Rows, read_rows, require_same_width, same_id_rule, score_dtype, stacked_rules
from .corpus import Corpus, QueryBlock
from .nearest import Neighbours
from .rounds import rounds

Ids = Tensor | Sequence[Any]


@torch.compiler.disable
@torch.no_grad()
def search(
    queries: Rows,
    references: Rows,
    k: int,
    *,
    ids: Ids | None = None,
    ref_ids: Ids | None = None,
    normalize: bool = True,
    progress: bool = False,
    group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The k nearest of every rank's references, for each of this rank's queries. The references stay put.

    (queries, width), (references, width) -> scores and indices, each (queries, k), best first, on the
    queries' device. An index counts through the ranks' references in rank order. Equal scores go to the lower
    index, and places that remain empty hold -inf and -1. Scores are float32, or float64 if the rows are.

    Args:
        ids, ref_ids: an integer or a string for each row. A reference with the query's id is left out.
        normalize: scores are cosines, or else dot products.
        progress: show a bar on the first rank.

    Collectives: one header; then for each round of up to 4,096 queries, a gather, a header
    and two all-to-alls.
    """
    with Channel("search", group, timeout, references) as channel:
        channel.await_device()
        with agreement(channel) as header:
            require_positive_int("k", k)
            header.facts |= {"k": int(k), "normalize": bool(normalize), "ids": presence(ids)}
            own = read_rows("queries", queries, header.facts)
            held = read_rows("references", references, header.facts)
            require_same_width(("queries", "references"), own, held)
            keys, ref_keys = _keys(ids, ref_ids, own, held)
            device = queries.device if isinstance(queries, Tensor) else own.device
            result = Neighbours.none(len(own), int(k), score_dtype(own, held), device)
            header.numbers = len(own), len(held)
        counts, sizes = header.integer_columns()
        corpus = Corpus(held, ref_keys, sum(sizes[: channel.rank]), normalize, result.scores.dtype)
        depth = min(int(k), sum(sizes))
        with tqdm(
            desc="search", total=sum(counts), unit="query", disable=not progress or channel.rank > 0
        ) as bar:
            for each in rounds(channel, counts, depth):
                found = each.nearest(each.gather(QueryBlock(own, keys).part(each.own), corpus), corpus)
                result.scores[each.own, :depth] = found.scores.to(device)
                result.indices[each.own, :depth] = found.indices.to(device)
                bar.update(sum(each.counts))
    return result.scores, result.indices


def _keys(ids: Ids | None, ref_ids: Ids | None, queries: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
    if (ids is None) != (ref_ids is None):
        raise InputError(f"ids is {presence(ids)}, but ref_ids is {presence(ref_ids)}: pass both or neither")
    device, rules = references.device, []
    if ids is not None:
        read = read_ids("ids", ids, (len(queries),), device)
        rules.append(same_id_rule(read, read_ids("ref_ids", ref_ids, (len(references),), device)))
    return stacked_rules(rules, len(queries), len(references), device)
