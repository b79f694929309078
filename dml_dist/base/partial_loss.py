"""A loss over some of the anchors, in a form that can be added up over chunks and over ranks."""

from dataclasses import dataclass, field

from .autograd import Number


@dataclass
class PartialLoss:
    """Named scalars. A mean is a sum and a count, which are divided once they are global."""

    sums: dict[str, Number] = field(default_factory=dict)
    counts: dict[str, Number] = field(default_factory=dict)  # these carry no gradient
    result: object = None  # what is final on this rank already, and is not added up
    stats: dict[str, Number] = field(default_factory=dict)  # sums over the anchors, without a gradient

    def add(self, other: "PartialLoss") -> None:
        for own, others in ((self.sums, other.sums), (self.counts, other.counts), (self.stats, other.stats)):
            for name, number in others.items():
                own[name] = own[name] + number if name in own else number
