"""Which references match a query, and how well: by labels, or by graded relevance."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..base.checks import to_common_dtype
from ..base.ids import id_number
from ..errors import InputTypeError
from .corpus import is_excluded

Grades = dict[int, dict[int, float]]
# The indices and grades of each query's matches, padded with grade 0. Index -1 is not among the references.
Relevant = tuple[Tensor, Tensor]


class LabelRelevance:
    """A reference matches if it has the query's label. Holds this rank's queries and all references."""

    def __init__(self, labels: Tensor, ref_labels: Tensor, keys: Tensor, ref_keys: Tensor) -> None:
        self.labels, self.ref_labels = to_common_dtype(labels, ref_labels)
        self.keys = keys
        self.ref_keys = ref_keys
        ordered, self.order = self.ref_labels.sort()
        self.starts = torch.searchsorted(ordered, self.labels)
        self.max_matches = torch.searchsorted(ordered, self.labels, right=True) - self.starts

    def gains(self, queries: Tensor, neighbours: Tensor) -> Tensor:
        return (self.ref_labels[neighbours] == self.labels[queries, None]).double()

    def relevant(self, queries: Tensor) -> Relevant:
        """An excluded reference is not a match."""
        columns = torch.arange(int(self.max_matches[queries].max()))
        indices = self.order[(self.starts[queries, None] + columns).clamp(max=len(self.order) - 1)]
        is_match = columns < self.max_matches[queries, None]
        is_match &= ~is_excluded(self.keys[queries], self.ref_keys[indices])
        return indices.where(is_match, -1), is_match.double()


class GradedRelevance:
    """As in trec_eval, a relevant reference counts even if it is absent from the corpus or excluded."""

    def __init__(self, grades: Grades, ids: Tensor, ref_ids: Tensor, in_references: bool) -> None:
        self.ref_ids = ref_ids
        self.ordered, self.order = ref_ids.sort()
        self.grades = [dict(grades.get(query_id, {})) for query_id in ids.tolist()]
        if in_references:
            for query_id, of_query in zip(ids.tolist(), self.grades, strict=True):
                of_query.pop(query_id, None)
        self.max_matches = ids.new_tensor([len(each) for each in self.grades])

    def gains(self, queries: Tensor, neighbours: Tensor) -> Tensor:
        result = zip(queries.tolist(), self.ref_ids[neighbours].tolist(), strict=True)
        gains = [[self.grades[query].get(each, 0) for each in ids] for query, ids in result]
        return torch.from_numpy(np.array(gains, np.float64))

    def relevant(self, queries: Tensor) -> Relevant:
        judged = [self.grades[query] for query in queries.tolist()]
        ids = pad_sequence([queries.new_tensor(list(each)) for each in judged], batch_first=True)
        grades = [queries.new_tensor(list(each.values()), dtype=torch.float64) for each in judged]
        padded = pad_sequence(grades, batch_first=True)
        indices = torch.searchsorted(self.ordered, ids).clamp(max=len(self.ordered) - 1)
        is_searched = (self.ordered[indices] == ids) & (padded > 0)
        return self.order[indices].where(is_searched, -1), padded


def read_grades(relevance: Any) -> Grades:
    """Validates `relevance`, and keeps the grades above 0."""
    form = "relevance must be a mapping {query id: {reference id: grade}} or {query id: set of reference ids}"
    if not isinstance(relevance, Mapping):
        raise InputTypeError(form)
    grades = {}
    for query, judged in relevance.items():
        if isinstance(judged, Tensor | np.ndarray):
            judged = judged.tolist()
        if isinstance(judged, Set | list | tuple):
            judged = dict.fromkeys(judged, 1)
        if not isinstance(judged, Mapping):
            raise InputTypeError(f"{form}, but has a {type(judged).__name__} for {query!r}")
        try:
            relevant = {reference: float(grade) for reference, grade in judged.items() if grade > 0}
        except TypeError as error:
            raise InputTypeError(f"the grades in relevance must be numbers: {error}") from error
        by_number = {id_number("relevance", reference): grade for reference, grade in relevant.items()}
        grades[id_number("relevance", query)] = by_number
    return grades
