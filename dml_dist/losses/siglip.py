"""The sigmoid loss for image-text training (Zhai et al., 2023)."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.autograd import Number, as_scalar
from ..base.checks import LabelsLike, check_number
from ..base.chunked import PartialLoss
from ..fused.backends import RowType
from ..fused.masks import PairType, Partners, Relation, SameLabel
from ..fused.reductions import Softplus
from ..fused.score import COSINE, Score
from ..pipeline.call import Call, Term, read_two_towers
from ..pipeline.likely_mistakes import refuse_row_numbers
from ..pipeline.module import DistributedModule
from ..pipeline.objective import Batch, Objective, Route, fused_route


class SigLIPLoss(DistributedModule):
    """The sum over all pairs of softplus(-z * (scale * cosine + bias)), over the global number of rows.

    z is 1 for a row's partner and for rows with its label, and -1 elsewhere.

    Args:
        check_labels: refuse labels that number each rank's own rows, as `arange(n)` does, in the first step.
        backend: "auto", "blockwise" or "triton".
        group: the ranks that make up the batch. None is all of them, on a side group.
        timeout: how many seconds to wait for the other ranks. None is 540.
    """

    _score = COSINE

    def __init__(
        self,
        *,
        check_labels: bool = True,
        backend: str = "auto",
        group: ProcessGroup | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(group, timeout)
        self.check_labels = check_labels
        self.backend = backend
        self._check_options()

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

        Collectives: two handshakes and one gather of `b` forward; one handshake, one reduce-scatter, and one
        all-reduce if `scale` or `bias` is learned, backward.
        """
        with self._checking_arguments(a, labels) as comm:
            inputs = read_two_towers(a, b, labels)
            check_number("scale", scale)
            check_number("bias", bias)
            inputs.settings |= {"scale": scale, "bias": bias}
            call = Call(inputs, self._terms(inputs.type, as_scalar(scale), as_scalar(bias)))
        return self._run(comm, call)

    def _options(self) -> dict[str, object]:
        return {"backend": self.backend}

    def _routes(self) -> list[tuple[str, Route]]:
        return [(SigLIP.name, fused_route("SigLIPLoss", self.backend))]

    def _terms(self, rows: RowType, scale: Number, bias: Number) -> list[Term]:
        return [Term(SigLIP(fused_route("SigLIPLoss", self.backend, rows), self._score, scale, bias))]


class SigLIP(Objective):
    """Reads the inputs "a" and "b", and "labels" if there are any."""

    name = "SigLIP"
    references = ("b", "labels")

    def __init__(self, route: Route, score: Score, scale: Number, bias: Number) -> None:
        self.route = route
        self.score = score
        self.parameters = {"scale": scale, "bias": bias}

    def check_labels(self, batch: Batch) -> None:
        refuse_row_numbers(batch, min_views=1)

    def compute_partial(self, batch: Batch) -> PartialLoss:
        scale, bias = batch.parameters["scale"], batch.parameters["bias"]
        relation: Relation = Partners(batch.starts["a"])
        if "labels" in batch.local:
            relation = SameLabel(batch.local["labels"], batch.gathered["labels"])
        pairs = batch.pairs(batch.local["a"], batch.gathered["b"], self.score, relation)
        positives, negatives = pairs.times(scale).reduce(
            Softplus(PairType.POSITIVES, -1.0, -bias), Softplus(PairType.NEGATIVES, 1.0, bias)
        )
        return pairs.mean(positives.value + negatives.value)
