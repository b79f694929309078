"""open_clip's losses, with their constructor and call arguments. open_clip itself is not imported."""

from torch import Tensor, nn

from ..comm.groups import rank_and_size
from ..errors import InputError, UnsupportedError
from ..fused.score import DOT
from ..losses.siglip import SigLIPLoss
from ..pml.routing.catalog import dot_product_ntxent
from ..pml.two_tower import TwoTowerLoss

__all__ = ["ClipLoss", "SigLipLoss"]


class ClipLoss(nn.Module):
    """The value and gradients that open_clip's ClipLoss has in one process on the global batch.

    `local_loss`, `gather_with_grad`, `cache_labels` and `rank` change nothing. Collectives: TwoTowerLoss's.
    """

    def __init__(
        self,
        local_loss: bool = False,
        gather_with_grad: bool = False,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        use_horovod: bool = False,
    ) -> None:
        super().__init__()
        if use_horovod:
            raise UnsupportedError("use_horovod=True is not supported: start the job with torchrun")
        self.world_size = world_size
        self.loss_fn = TwoTowerLoss(dot_product_ntxent())

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float | None = None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        """(rows, width) twice, normalised by the model -> the global loss. Rows may differ between ranks."""
        _check_world_size(self.world_size)
        loss = self.loss_fn(image_features, text_features, temperature=1 / logit_scale)
        if isinstance(logit_bias, Tensor):  # it cancels out of a softmax, but DDP waits for its gradient
            loss = loss + 0 * logit_bias.sum()
        return {"contrastive_loss": loss} if output_dict else loss


class SigLipLoss(nn.Module):
    """The value and gradients that open_clip's SigLipLoss has in one process on the global batch.

    `cache_labels`, `rank`, `dist_impl` and `chunk_size` change nothing. Collectives: SigLIPLoss's.
    """

    def __init__(
        self,
        cache_labels: bool = False,
        rank: int = 0,
        world_size: int = 1,
        dist_impl: str | None = None,
        chunk_size: int = 0,
    ) -> None:
        super().__init__()
        self.world_size = world_size
        self.loss_fn = _OfDotProducts()

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float | None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        """(rows, width) twice, normalised by the model -> the global loss. Rows may differ between ranks."""
        _check_world_size(self.world_size)
        bias = 0.0 if logit_bias is None else logit_bias
        loss = self.loss_fn(image_features, text_features, scale=logit_scale, bias=bias)
        return {"contrastive_loss": loss} if output_dict else loss


class _OfDotProducts(SigLIPLoss):
    _score = DOT


def _check_world_size(given: int) -> None:
    """1 is the constructor's default, so it is not checked."""
    actual = rank_and_size()[1]
    if given not in (1, actual):
        raise InputError(f"world_size is {given}, but the process group has {actual} ranks")
