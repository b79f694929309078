"""sentence-transformers' trainers: dense, sparse and multi-vector."""

from .loss import Loss

__all__ = ["Loss"]

Loss.__module__ = __name__  # for pickles
