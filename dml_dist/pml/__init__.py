"""The only door to pytorch-metric-learning: its losses and miners as objectives. No collectives."""
