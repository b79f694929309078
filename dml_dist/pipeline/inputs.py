"""One rank's checked arguments, and what the other ranks must hear of them."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.autograd import Number, needs_grad
from ..base.checks import (
    Indices,
    label_type,
    presence,
    read_labels,
    read_matrix,
    require_aligned,
    tensor_facts,
)
from ..fused.backends import RowType
from ..objectives.objective import Objective
from ..queues.ring import Ring


class Term(NamedTuple):
    """A module's value is the weighted sum of its terms."""

    objective: Objective
    weight: Number = 1
    queue: Ring | None = None


@dataclass
class Inputs:
    """Each tensor has rows, which may differ in number between the ranks. The first of `rows` are anchors."""

    rows: dict[str, Tensor]  # embeddings, which may need a gradient
    tags: dict[str, Tensor] = field(default_factory=dict)  # labels and masks
    indices: Indices | None = None  # in pml's numbering; they refer to the first and the last of `rows`
    facts: dict[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        anchors = next(iter(self.rows.values()))
        dtype = reduce(torch.promote_types, {rows.dtype for rows in self.rows.values()})
        self.type = RowType(dtype, anchors.device, anchors.shape[-1])
        self.compute_dtype = torch.float64 if dtype == torch.float64 else torch.float32

    def all_facts(self) -> dict[str, object]:
        facts = {
            key: value for name, rows in self.rows.items() for key, value in tensor_facts(name, rows).items()
        }
        return facts | self.facts | {"grad mode": torch.is_grad_enabled()}

    def numbers(self) -> list[int]:
        """Two for each tensor: its rows; and whether it needs a gradient, or the type of its labels."""
        pairs = [(rows.shape[0], int(needs_grad(rows))) for rows in self.rows.values()]
        pairs += [
            (tag.shape[0], 0 if tag.dtype == torch.bool else label_type(tag)) for tag in self.tags.values()
        ]
        return [number for pair in pairs for number in pair]


def read_two_towers(a: Any, b: Any, labels: Any) -> Inputs:
    require_aligned("a and b", read_matrix("a", a), read_matrix("b", b))
    tags = {} if (checked := read_labels("labels", labels, "a", a)) is None else {"labels": checked}
    return Inputs({"a": a, "b": b.to(a.device)}, tags, facts={"labels": presence(labels)})
