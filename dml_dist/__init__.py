"""Exact distributed losses, miners and queues for pytorch-metric-learning."""

from . import errors
from .gather import all_gather
from .grad_cache import cached_backward
from .memory import CrossBatchMemory
from .miner import DistributedMinerWrapper
from .moco import MoCoLoss
from .retrieval import evaluate_retrieval
from .sampler import DistributedMPerClassSampler
from .shuffle import shuffle_batch
from .two_tower import TwoTowerLoss
from .wrapper import DistributedLossWrapper

__all__ = [
    "CrossBatchMemory",
    "DistributedLossWrapper",
    "DistributedMPerClassSampler",
    "DistributedMinerWrapper",
    "MoCoLoss",
    "TwoTowerLoss",
    "all_gather",
    "cached_backward",
    "errors",
    "evaluate_retrieval",
    "shuffle_batch",
]
