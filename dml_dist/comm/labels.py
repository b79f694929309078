"""Reconciles label dtypes that differ between ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..base.checks import LABEL_TYPES, NO_LABELS
from ..errors import RankMismatchError
from .absence import name_ranks
from .communicator import Communicator
from .handshake import ranks_by_value


def unify_label_dtype(comm: Communicator, name: str, labels: Tensor, types: Sequence[int]) -> Tensor:
    """`labels` in a dtype that holds those of all ranks.

    Empty labels are ignored, since `[]` has no dtype.
    """
    if labels.dtype == torch.bool:
        return labels
    codes = zip(comm.ranks, types, strict=True)
    ranks_of = ranks_by_value({rank: LABEL_TYPES[code] for rank, code in codes if code != NO_LABELS})
    if len(ranks_of) <= 1:
        return labels.to(next(iter(ranks_of), torch.int64))
    if torch.int64 not in ranks_of:
        return labels.to(torch.float64 if torch.float64 in ranks_of else torch.float32)
    sides = ", but ".join(f"{dtype} on {name_ranks(ranks)}" for dtype, ranks in ranks_of.items())
    raise RankMismatchError(f"{comm.call}: the ranks disagree. {name} dtype: {sides}.")
