"""Exact nearest neighbours among every rank's references."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.checks import describe_presence, require_positive_int
from ..base.ids import read_ids
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..errors import InputError
from .arguments import Rows, read_rows, require_same_width, same_id_rule, stacked_rules
from .corpus import Corpus, QueryBlock
from .exact_scores import read_metric
from .nearest import Neighbours
from .rounds import plan_rounds, progress_bar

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
    metric: str = "dot",
    progress: bool = False,
    group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The k nearest of every rank's references, for each of this rank's queries. References are not sent.

    (queries, width), (references, width) -> scores and indices, each (queries, k), best first, on the
    queries' device. An index counts through the ranks' references in rank order. Equal scores go to the lower
    index, and empty entries hold -inf and -1. Scores are float32, or float64 if the rows are.

    Args:
        ids, ref_ids: an integer or a string for each row. A reference with the query's id is left out.
        normalize: scale each row to unit length first.
        metric: "dot" for dot products, which are cosines with `normalize`; or "euclidean" for minus the
            distance.
        progress: show a bar on the first rank.

    Collectives: one handshake; then for each round of up to 4,096 queries, a gather, a handshake
    and two all-to-alls.
    """
    with Communicator("search", group, timeout, references) as comm:
        comm.wait_for_device()
        with handshake(comm) as header:
            require_positive_int("k", k)
            header.must_match |= {"k": int(k), "ids": describe_presence(ids)}
            header.must_match |= {"normalize": bool(normalize), "metric": metric}
            local = read_rows("queries", queries, header.must_match)
            held = read_rows("references", references, header.must_match)
            require_same_width(("queries", "references"), local, held)
            keys, ref_keys = _keys(ids, ref_ids, local, held)
            device = queries.device if isinstance(queries, Tensor) else local.device
            scoring = read_metric(metric, normalize, local, held)
            result = Neighbours.none(len(local), int(k), scoring.dtype, device)
            header.per_rank = {"queries": len(local), "references": len(held)}
        counts, sizes = header.gathered()["queries"], header.gathered()["references"]
        corpus = Corpus(held, ref_keys, sum(sizes[: comm.rank]), scoring)
        depth = min(int(k), sum(sizes))
        with progress_bar(comm, sum(counts), progress) as bar:
            for each in plan_rounds(comm, counts, depth):
                found = each.nearest(each.gather(QueryBlock(local, keys).part(each.local), corpus), corpus)
                result.scores[each.local, :depth] = found.scores.to(device)
                result.indices[each.local, :depth] = found.indices.to(device)
                bar.update(sum(each.counts))
    return result.scores, result.indices


def _keys(ids: Ids | None, ref_ids: Ids | None, queries: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
    if (ids is None) != (ref_ids is None):
        raise InputError(
            f"ids is {describe_presence(ids)}, but ref_ids is {describe_presence(ref_ids)}: pass both or "
            "neither"
        )
    device, rules = references.device, []
    if ids is not None:
        read = read_ids("ids", ids, (len(queries),), device)
        rules.append(same_id_rule(read, read_ids("ref_ids", ref_ids, (len(references),), device)))
    return stacked_rules(rules, len(queries), len(references), device)
