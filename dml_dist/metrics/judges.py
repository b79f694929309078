"""Which references match a query, and how well: by labels, or by graded relevance."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.checks import comparable
from ..base.ids import id_number
from ..errors import InputError, InputTypeError

Grades = dict[int, dict[int, float]]


class ByLabels:
    def __init__(self, labels: Tensor, ref_labels: Tensor, in_references: bool) -> None:
        self.labels, self.ref_labels = comparable(labels, ref_labels)
        ordered = self.ref_labels.sort().values
        ends, starts = (torch.searchsorted(ordered, self.labels, right=right) for right in (True, False))
        self.matches = ends - starts - int(in_references)

    def gains(self, queries: Tensor, neighbours: Tensor) -> Tensor:
        return (self.ref_labels[neighbours] == self.labels[queries, None]).double()

    def best_gains(self, queries: Tensor, depth: int) -> Tensor:
        return (torch.arange(depth) < self.matches[queries, None]).double()


class ByGrades:
    """As in trec_eval, a relevant reference counts even if it is not among those searched."""

    def __init__(self, grades: Grades, ids: Tensor, ref_ids: Tensor, in_references: bool) -> None:
        self.ref_ids = ref_ids
        self.grades = [
            {
                other: grade
                for other, grade in grades.get(own, {}).items()
                if other != own or not in_references
            }
            for own in ids.tolist()
        ]
        self.matches = torch.from_numpy(np.array([len(grades) for grades in self.grades], np.int64))

    def gains(self, queries: Tensor, neighbours: Tensor) -> Tensor:
        found = zip(queries.tolist(), self.ref_ids[neighbours].tolist(), strict=True)
        return torch.from_numpy(
            np.array([[self.grades[q].get(i, 0) for i in ids] for q, ids in found], np.float64)
        )

    def best_gains(self, queries: Tensor, depth: int) -> Tensor:
        best = (sorted(self.grades[query].values(), reverse=True) for query in queries.tolist())
        return torch.from_numpy(np.array([(grades + [0] * depth)[:depth] for grades in best], np.float64))


def read_grades(relevance: Any) -> Grades:
    """Only those above 0."""
    if not isinstance(relevance, Mapping) or not all(
        isinstance(each, Mapping) for each in relevance.values()
    ):
        raise InputTypeError("relevance must be a mapping {query id: {reference id: grade}}")
    try:
        grades = {
            id_number("relevance", query): {
                id_number("relevance", i): float(g) for i, g in each.items() if g > 0
            }
            for query, each in relevance.items()
        }
    except InputError:
        raise
    except TypeError as error:
        raise InputTypeError(f"the grades in relevance must be numbers: {error}") from error
    return grades
