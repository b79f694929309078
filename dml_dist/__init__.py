"""Exact distributed losses, miners and queues for pytorch-metric-learning."""

from . import errors, integrations
from .base import migration
from .caching.cached_loss import cached_backward, cached_loss
from .comm.collectives import all_gather, all_mean, all_sum, global_arange, shuffle_batch
from .data.embedding import embed
from .data.samplers import DistributedMPerClassSampler, DistributedSamplerWrapper
from .losses.infonce import InfoNCELoss
from .losses.maxsim import maxsim
from .losses.moco import MoCoLoss
from .losses.row_loss import RowLoss
from .losses.siglip import SigLIPLoss
from .pml.anchor_loss import AnchorLoss
from .pml.memory import CrossBatchMemory
from .pml.miner import DistributedMinerWrapper
from .pml.two_tower import TwoTowerLoss
from .pml.wrapper import DistributedLossWrapper
from .queues.queue import Queue
from .retrieval.evaluate import evaluate_retrieval
from .retrieval.search import search
from .retrieval.verification import evaluate_verification
from .sharding.clipping import clip_grad_norm_
from .sharding.gather import gather_state

__version__ = "0.5.0"

__all__ = [
    "AnchorLoss",
    "CrossBatchMemory",
    "DistributedLossWrapper",
    "DistributedMPerClassSampler",
    "DistributedMinerWrapper",
    "DistributedSamplerWrapper",
    "InfoNCELoss",
    "MoCoLoss",
    "Queue",
    "RowLoss",
    "SigLIPLoss",
    "TwoTowerLoss",
    "all_gather",
    "all_mean",
    "all_sum",
    "cached_backward",
    "cached_loss",
    "clip_grad_norm_",
    "embed",
    "errors",
    "evaluate_retrieval",
    "evaluate_verification",
    "gather_state",
    "global_arange",
    "integrations",
    "maxsim",
    "search",
    "shuffle_batch",
]

migration.register_old_names()
