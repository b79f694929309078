"""A user's own loss, as a plain function."""

from collections.abc import Callable

from torch import Tensor, nn

from .pml.anchor_function import AnchorFunction


class AnchorLoss(AnchorFunction):
    """The mean over all anchors of `function(scores, positive, negative)`, for use like any pml loss.

    Args:
        function: (anchors, references) three times -> (anchors,). The masks are boolean, and an anchor's own
            copy is in neither; with a miner or an `indices_tuple` they hold the chosen pairs. It sees any
            subset of the anchors, with all the references. To learn anything, it must be a module.
        distance: the pml distance that gives the scores. None is cosine similarity.

    Collectives: none of its own.
    """

    def __init__(
        self, function: Callable[[Tensor, Tensor, Tensor], Tensor], distance: nn.Module | None = None
    ) -> None:
        super().__init__(function, distance)
