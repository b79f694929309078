"""Exact distributed losses, miners and queues for pytorch-metric-learning."""

from . import errors, integrations
from .base import migration
from .clipping import clip_grad_norm_
from .gather import all_gather, global_arange
from .grad_cache import cached_backward, cached_loss
from .losses.infonce import InfoNCELoss
from .losses.maxsim import maxsim
from .losses.moco import MoCoLoss
from .losses.row_loss import RowLoss
from .losses.siglip import SigLIPLoss
from .memory import CrossBatchMemory
from .neighbours import search
from .pml.anchor_loss import AnchorLoss
from .pml.miner import DistributedMinerWrapper
from .retrieval import evaluate_retrieval
from .sampler import DistributedMPerClassSampler
from .sharding import gather_state
from .shuffle import shuffle_batch
from .two_tower import TwoTowerLoss
from .wrapper import DistributedLossWrapper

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

# A pickle then names these classes as `dml_dist.MoCoLoss`, wherever their files lie.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
migration.register_old_names()
