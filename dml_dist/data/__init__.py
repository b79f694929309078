"""Dealing a dataset out to the ranks: samplers for training, and `embed` for evaluation."""
