"""Exact distributed losses, miners and queues for pytorch-metric-learning."""

import sys

from . import errors, integrations
from .anchor_loss import AnchorLoss
from .clipping import clip_grad_norm_
from .gather import all_gather, global_arange
from .grad_cache import cached_backward, cached_loss
from .infonce import InfoNCELoss
from .late_interaction import maxsim
from .memory import CrossBatchMemory
from .miner import DistributedMinerWrapper
from .moco import MoCoLoss
from .neighbours import search
from .pipeline import has_queue as _has_queue
from .queues import ring as _ring
from .retrieval import evaluate_retrieval
from .row_loss import RowLoss
from .sampler import DistributedMPerClassSampler
from .sharding import gather_state
from .shuffle import shuffle_batch
from .siglip import SigLIPLoss
from .two_tower import TwoTowerLoss
from .wrapper import DistributedLossWrapper

# The names under which pickles of format version 1 look for these modules.
sys.modules.update({"dml_dist.has_queue": _has_queue, "dml_dist.ring": _ring})

__all__ = [
    "AnchorLoss",
    "CrossBatchMemory",
    "DistributedLossWrapper",
    "DistributedMPerClassSampler",
    "DistributedMinerWrapper",
    "InfoNCELoss",
    "MoCoLoss",
    "RowLoss",
    "SigLIPLoss",
    "TwoTowerLoss",
    "all_gather",
    "cached_backward",
    "cached_loss",
    "clip_grad_norm_",
    "errors",
    "evaluate_retrieval",
    "gather_state",
    "global_arange",
    "integrations",
    "maxsim",
    "search",
    "shuffle_batch",
]
