"""Each public loss, beside the same loss in one process: unmodified pml, or plain PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pytorch_metric_learning import losses, miners
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, softplus

from ..comm.collectives import all_gather, all_mean
from ..losses.infonce import InfoNCELoss
from ..losses.moco import MoCoLoss
from ..losses.row_loss import RowLoss
from ..losses.siglip import SigLIPLoss
from ..pml.anchor_loss import AnchorLoss
from ..pml.memory import CrossBatchMemory
from ..pml.two_tower import TwoTowerLoss
from ..pml.wrapper import DistributedLossWrapper

ROWS = 1100  # in the global batch: enough for a GPU to work in tiles
WIDTH, CLASSES, QUEUE_ROWS, TEMPERATURE = 32, 100, 1500, 0.2
Call = Callable[[Any, Tensor, Tensor, Tensor], Tensor]  # (module, first tower, second tower, labels) -> loss


def _on_labels(loss: Any, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
    return loss(a, labels)


def _on_towers(loss: Any, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
    return loss(a, b)


class Case(NamedTuple):
    ours: Callable[[], nn.Module]
    theirs: Callable[[], nn.Module] = nn.Module
    call_ours: Call = _on_labels
    call_theirs: Call = _on_labels


def _cosines(a: Tensor, b: Tensor) -> Tensor:
    return normalize(a) @ normalize(b).T


def _infonce(_: object, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(_cosines(a, b) / TEMPERATURE, torch.arange(len(a)))


def _clip(_: object, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
    return (_infonce(_, a, b, labels) + _infonce(_, b, a, labels)) / 2


def _siglip(_: object, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
    signs = 2 * torch.eye(len(a)) - 1
    return softplus(-signs * (5 * _cosines(a, b) - 5)).sum() / len(a)


class PlainMoCo(nn.Module):
    keys = torch.empty(0, WIDTH, dtype=torch.float64, device="cpu")

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        queries, keys = normalize(queries), normalize(keys.detach())
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.keys.T], 1)
        self.keys = torch.cat([self.keys, keys])[-QUEUE_ROWS:]
        return cross_entropy(logits / TEMPERATURE, torch.zeros(len(queries), dtype=torch.int64))


def _infonce_of_rows(rows: dict[str, Tensor], batch: dict[str, Tensor], index: Tensor) -> Tensor:
    return cross_entropy(_cosines(rows["a"], batch["b"]) / TEMPERATURE, index, reduction="none")


def _soft_nearest(scores: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    weights = (scores / TEMPERATURE).exp()
    return (weights * negative).sum(1).log1p() - (weights * positive).sum(1).log1p()


def _by_hand(_: object, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
    return all_mean((_cosines(a, all_gather(b)) / TEMPERATURE).logsumexp(1))


def _wrapped(loss: Callable[[], nn.Module], **options: Any) -> Case:
    return Case(lambda: DistributedLossWrapper(loss(), **options), loss)


def arcface() -> nn.Module:
    return losses.ArcFaceLoss(CLASSES, WIDTH, scale=8)


def supcon() -> nn.Module:
    return losses.SupConLoss(TEMPERATURE)


CASES = {
    "SupCon, efficient=False": _wrapped(supcon),
    "SupCon, efficient=True": _wrapped(supcon, efficient=True),
    "MultiSimilarity with its miner": Case(
        lambda: DistributedLossWrapper(
            losses.MultiSimilarityLoss(beta=10), True, miner=miners.MultiSimilarityMiner()
        ),
        lambda: losses.MultipleLosses([losses.MultiSimilarityLoss(beta=10)], [miners.MultiSimilarityMiner()]),
    ),
    "ArcFace": _wrapped(arcface, efficient=True),
    "ArcFace, sharded": _wrapped(arcface, sharded=True),
    "CrossBatchMemory": Case(
        lambda: CrossBatchMemory(supcon(), WIDTH, QUEUE_ROWS),
        lambda: losses.CrossBatchMemory(supcon(), WIDTH, QUEUE_ROWS),
    ),
    "MoCoLoss": Case(lambda: MoCoLoss(WIDTH, QUEUE_ROWS, TEMPERATURE), PlainMoCo, _on_towers, _on_towers),
    "MoCoLoss, sharded": Case(
        lambda: MoCoLoss(WIDTH, QUEUE_ROWS, TEMPERATURE, sharded=True), PlainMoCo, _on_towers, _on_towers
    ),
    "TwoTowerLoss": Case(lambda: TwoTowerLoss(losses.NTXentLoss(TEMPERATURE)), nn.Module, _on_towers, _clip),
    "InfoNCELoss": Case(lambda: InfoNCELoss(TEMPERATURE), nn.Module, _on_towers, _infonce),
    "SigLIPLoss": Case(SigLIPLoss, nn.Module, lambda loss, a, b, _: loss(a, b, scale=5, bias=-5), _siglip),
    "RowLoss": Case(
        lambda: RowLoss(_infonce_of_rows), nn.Module, lambda loss, a, b, _: loss({"a": a, "b": b}), _infonce
    ),
    "AnchorLoss": _wrapped(lambda: AnchorLoss(_soft_nearest), efficient=True),
    "all_gather and all_mean": Case(
        nn.Module, nn.Module, _by_hand, lambda _, a, b, __: (_cosines(a, b) / TEMPERATURE).logsumexp(1).mean()
    ),
}
