"""Formulas over chunks of anchors, for the losses whose `compute_loss` in pml needs the whole batch."""

from pytorch_metric_learning import losses

from ..evaluate.objective import SplitLoss
from .histograms import FastAP, Histogram
from .margins import IntraPairVariance, LiftedStructure, ThresholdConsistentMargin
from .proxy_anchor import ProxyAnchor
from .rankings import NCA, PNP, RankedList

CHUNKED_OBJECTIVES: dict[type, type[SplitLoss]] = {
    losses.FastAPLoss: FastAP,
    losses.HistogramLoss: Histogram,
    losses.IntraPairVarianceLoss: IntraPairVariance,
    losses.LiftedStructureLoss: LiftedStructure,
    losses.NCALoss: NCA,
    losses.PNPLoss: PNP,
    losses.ProxyAnchorLoss: ProxyAnchor,
    losses.RankedListLoss: RankedList,
    losses.ThresholdConsistentMarginLoss: ThresholdConsistentMargin,
}
