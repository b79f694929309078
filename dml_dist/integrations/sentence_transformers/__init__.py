"""sentence-transformers' trainers: dense, sparse and multi-vector."""

from .loss import Loss

__all__ = ["Loss"]
