"""Checks a user's loss, miner or whole model on several CPU ranks against one process, in float64."""

from .losses import assert_matches_single_process
from .models import assert_trains_as_single_process

__all__ = ["assert_matches_single_process", "assert_trains_as_single_process"]
