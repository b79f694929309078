"""Hugging Face's Trainer."""

from .trainer import prepare

__all__ = ["prepare"]
