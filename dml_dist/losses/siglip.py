"""The sigmoid loss for image-text training (Zhai et al., 2023)."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.autograd import Number, as_scalar
from ..base.checks import LabelsLike, check_number
from ..base.partial_loss import Tally
from ..fused.backends import RowType
from ..fused.reductions import Softplus
from ..fused.relations import Partners, Relation, SameLabel, Side
from ..fused.score import COSINE, Score
from ..pipeline.batch import Batch
from ..pipeline.call import Call, Term, read_two_towers
from ..pipeline.module import DistributedModule
from ..pipeline.objective import Learned, Objective
from ..pipeline.routes import Route, own_route
from ..pipeline.row_numbers import refuse_row_numbers


class SigLIPLoss(DistributedModule):
    """The sum over all pairs of softplus(-z * (scale * cosine + bias)), over the global number of rows.

    z is 1 for a row's partner and for rows with its label, and -1 elsewhere.

    Args:
        backend: "auto", "blockwise" or "triton".
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    _score = COSINE

    def __init__(
        self, *, backend: str = "auto", group: ProcessGroup | None = None, timeout: float | None = None
    ) -> None:
        super().__init__(group, timeout)
        self.backend = backend
        self._terms()

    @torch.compiler.disable
    def forward(
        self,
        a: Tensor,
        b: Tensor,
        labels: LabelsLike | None = None,
        *,
        scale: float | Tensor,
        bias: float | Tensor,
    ) -> Tensor:
        """(rows, width) twice -> the global loss, a scalar. Rows may differ between ranks.

        `scale` and `bias` must be equal on all ranks, and a tensor gets the single-process gradient.

        Collectives: two headers and one gather of `b` forward; one header, one reduce-scatter, and one
        all-reduce if `scale` or `bias` is learned, backward.
        """
        with self._reading(a, labels) as channel:
            inputs = read_two_towers(a, b, labels)
            check_number("scale", scale)
            check_number("bias", bias)
            inputs.settings |= {"scale": scale, "bias": bias}
            call = Call(inputs, self._terms(inputs.type, as_scalar(scale), as_scalar(bias)))
        return self._run(channel, call)

    def _options(self) -> dict[str, object]:
        return {"backend": self.backend}

    def _terms(self, rows: RowType | None = None, scale: Number = 1.0, bias: Number = 0.0) -> list[Term]:
        return [Term(SigLIP(own_route("SigLIPLoss", self.backend, rows), self._score, scale, bias))]


class SigLIP(Objective):
    """Of "a" and "b", and "labels" if there are any."""

    name = "SigLIP"
    references = ("b", "labels")

    def __init__(self, route: Route, score: Score, scale: Number, bias: Number) -> None:
        self.route = route
        self.score = score
        self.learned = {"scale": scale, "bias": bias}

    def check_labels(self, batch: Batch) -> None:
        refuse_row_numbers(batch, fewest_views=1)

    def tally(self, batch: Batch, learned: Learned) -> Tally:
        scale, bias = learned["scale"], learned["bias"]
        relation: Relation = Partners(batch.starts["a"])
        if "labels" in batch.own:
            relation = SameLabel(batch.own["labels"], batch.all["labels"])
        pairs = batch.pairs(batch.own["a"], batch.all["b"], self.score, relation)
        positives, negatives = pairs.times(scale).reduce(
            Softplus(Side.POSITIVES, -1.0, -bias), Softplus(Side.NEGATIVES, 1.0, bias)
        )
        return pairs.mean(positives.value + negatives.value)
