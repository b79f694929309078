"""One instance of each of pml's exported losses and miners, with a batch that suits it."""

import copy
import inspect

import torch
from pytorch_metric_learning import losses, miners
from torch import nn

from dml_dist import DistributedLossWrapper
from tests.helpers.oracle import WIDTH, labelled, randint, randn
from tests.helpers.ranks import DEVICE

ABSTRACT = {
    "BaseLossWrapper",
    "BaseMetricLossFunction",
    "BaseMiner",
    "EmbeddingRegularizerMixin",
    "GenericPairLoss",
    "WeightRegularizerMixin",
}
FUSED = (
    "NTXentLoss",
    "SupConLoss",
    "ContrastiveLoss",
    "MultiSimilarityLoss",
    "CircleLoss",
    "TripletMarginLoss",
)
BY_ANCHOR = (
    *FUSED,
    "SignalToNoiseRatioContrastiveLoss",
    "GeneralizedLiftedStructureLoss",
    "TupletMarginLoss",
    "AngularLoss",
    "MarginLoss",
)
CHUNKED = (
    "FastAPLoss",
    "HistogramLoss",
    "IntraPairVarianceLoss",
    "LiftedStructureLoss",
    "NCALoss",
    "PNPLoss",
    "ProxyAnchorLoss",
    "RankedListLoss",
    "ThresholdConsistentMarginLoss",
)
FUSED_HEADS = ("ArcFaceLoss", "CosFaceLoss", "NormalizedSoftmaxLoss", "SubCenterArcFaceLoss")
BY_ROW = (
    "ArcFaceLoss",
    "CosFaceLoss",
    "LargeMarginSoftmaxLoss",
    "NormalizedSoftmaxLoss",
    "ProxyNCALoss",
    "SoftTripleLoss",
    "SphereFaceLoss",
    "SubCenterArcFaceLoss",
)


def exported(package):
    return sorted(
        name for name, kind in vars(package).items() if inspect.isclass(kind) and name not in ABSTRACT
    )


def make_loss(name, **options):
    if name in (*BY_ROW, "ProxyAnchorLoss"):
        options = {"num_classes": 4, "embedding_size": WIDTH} | options
    arguments = {
        "CrossBatchMemory": lambda: (losses.ContrastiveLoss(), WIDTH, 40),
        "ManifoldLoss": lambda: (WIDTH, 3),
        "MultipleLosses": lambda: ([losses.ContrastiveLoss(), make_loss("ArcFaceLoss")],),
        "P2SGradLoss": lambda: (WIDTH, 4),
        "RankedListLoss": lambda: (0.4, 1.0),
        "SelfSupervisedLoss": lambda: (losses.NTXentLoss(),),
    }.get(name, tuple)()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        return getattr(losses, name)(*arguments, **options)


def make_miner(name):
    options = {
        "PairMarginMiner": {"pos_margin": 1.0, "neg_margin": 1.4},
        "UniformHistogramMiner": {"num_bins": 4, "pos_per_bin": 3, "neg_per_bin": 3},
    }
    return getattr(miners, name)(**options.get(name, {}))


def batch_for(name):
    batch = labelled()
    if name in ("SelfSupervisedLoss", "VICRegLoss"):
        return {"embeddings": batch["embeddings"], "ref_emb": randn(18, WIDTH, seed=5)}
    if name == "ManifoldLoss":
        return {"embeddings": batch["embeddings"]}
    return batch


class Soft(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(3.0, dtype=torch.float64, device=DEVICE))

    def forward(self, scores, positive, negative):
        logits = self.scale * scores
        return (logits.exp() * negative).sum(1).log1p() - (logits * positive).sum(1) / (1 + positive.sum(1))


class ScaledSoftmax(nn.Module):
    """A row function with a parameter."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(3.0, dtype=torch.float64))

    def forward(self, rows, batch, index):
        logits = self.scale * rows["queries"] @ batch["documents"].T
        return nn.functional.cross_entropy(logits, index, reduction="none")


class Scattered(miners.BaseMiner):
    """Tuples out of order, with repeats, with rows as their own positives, and with anchors left out."""

    def __init__(self, positives, negatives=None):
        super().__init__()
        self.sizes = positives, negatives

    def mine(self, embeddings, labels, ref_emb, ref_labels):
        same = labels[:, None] == ref_labels
        if self.sizes[1] is None:
            groups = [torch.where(same[:, :, None] & ~same[:, None, :])]
        else:
            groups = [torch.where(same), torch.where(~same)]
        drawn = zip(groups, self.sizes, strict=False)
        return tuple(part[randint(len(part), size)] for group, size in drawn for part in group)


class OwnStep(losses.CrossBatchMemory):
    def add_to_memory(self, *arguments):
        super().add_to_memory(*arguments)


class CentredContrastive(losses.ContrastiveLoss):
    """Couples the rows, which its parent does not."""

    def compute_loss(self, embeddings, labels, indices_tuple, ref_emb, ref_labels):
        centre = embeddings.mean(0)
        return super().compute_loss(embeddings - centre, labels, indices_tuple, ref_emb - centre, ref_labels)


class ScaledPairs(losses.GenericPairLoss):
    splits_by_anchor = True

    def __init__(self):
        super().__init__(mat_based_loss=True)
        self.scale = torch.nn.Parameter(torch.tensor(1.5))

    def _compute_loss(self, mat, pos_mask, neg_mask):
        terms = (self.scale * mat * pos_mask).sum(1) + (neg_mask * (-mat).exp()).sum(1)
        rows = torch.arange(len(mat), device=mat.device)
        return {"loss": {"losses": terms, "indices": rows, "reduction_type": "element"}}


def heads(name="ArcFaceLoss", classes=7, miner=None, **options):
    theirs = make_loss(name, num_classes=classes, **options).to(DEVICE, torch.float64)
    return DistributedLossWrapper(copy.deepcopy(theirs), miner=miner, sharded=True), theirs
