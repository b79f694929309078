"""One instance of each of pml's exported losses and miners, with a batch that suits it."""

import inspect

import torch
from pytorch_metric_learning import losses, miners

from .oracle import WIDTH, labelled, randn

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
