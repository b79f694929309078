"""Checks whether the queries are among the references, where each would find itself."""

import warnings

import torch
from torch import Tensor

from ..base.checks import to_common_dtype
from ..base.tensors import widen_dtype
from ..comm.communicator import Communicator
from ..comm.handshake import handshake
from ..comm.payload import LocalRows, gather_rows
from ..errors import InputError
from .projections import FLOAT32_TOLERANCE, HALF_PRECISION_TOLERANCE, project, spread_of
from .sets import GlobalSet

SAMPLE_SIZE = 256


def check_overlap(comm: Communicator, queries: GlobalSet, references: GlobalSet, remedy: str) -> None:
    """Without ids, raises if most queries are also references. With ids, warns if any is, under its own id.

    `remedy` says how to leave those references out. Collectives: one gather and one handshake.
    """
    if queries is references:
        return
    has_ids = "ids" in queries.metadata and "ids" in references.metadata
    role = "ids" if has_ids else "labels"
    keys, ref_keys = to_common_dtype(queries.metadata[role], references.metadata[role])
    (candidates,) = torch.where(torch.isin(keys, ref_keys))
    if len(candidates) == 0:
        return
    count = min(len(candidates), SAMPLE_SIZE)
    sample = candidates[torch.arange(count) * len(candidates) // count]
    is_half = any(widen_dtype(each.rows.dtype) != each.rows.dtype for each in (queries, references))
    tolerance = HALF_PRECISION_TOLERANCE if has_ids or is_half else FLOAT32_TOLERANCE
    share = _are_references(comm, queries, references, sample, (keys, ref_keys), tolerance).double().mean()
    if has_ids and share > 0:
        message = f"Some queries are also in ref_emb, under the same ids, and match themselves. {remedy}"
        warnings.warn(message, stacklevel=5)  # past the two decorators
    elif not has_ids and share * len(candidates) > queries.size / 2:
        raise InputError(
            f"Most queries are also in ref_emb, and would match themselves. {remedy} If the rows are only "
            "equal in value, and should match, pass ids and ref_ids that differ."
        )


def _are_references(
    comm: Communicator,
    queries: GlobalSet,
    references: GlobalSet,
    sample: Tensor,
    keys: tuple[Tensor, Tensor],
    tolerance: float,
) -> Tensor:
    """For each query of `sample`, whether some rank has an equal reference with the same key."""
    is_sampled = torch.zeros(queries.size, dtype=torch.bool).index_fill_(0, sample, True)
    counts = [int(part.sum()) for part in is_sampled.split(queries.counts)]
    local = project([queries.rows], queries.kept[is_sampled[queries.local]])
    (projections,) = gather_rows(comm, [LocalRows(local, counts)])
    limit, is_found = tolerance * spread_of(projections), torch.zeros(len(sample), dtype=torch.bool)
    sample_keys, local_keys = keys[0][sample], keys[1][references.local]
    with handshake(comm, "(looking for the queries among the references)") as header:
        for block in torch.where(torch.isin(local_keys, sample_keys))[0].split(1024):
            rows, columns = torch.where(sample_keys[:, None] == local_keys[block])
            differences = projections[rows] - project([references.rows], references.kept[block])[columns]
            is_found[rows[differences.norm(dim=1) <= limit]] = True
        header.vector = is_found.tolist()
    return torch.tensor(header.gathered_vectors()).any(0)
