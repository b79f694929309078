"""Exact search, retrieval metrics and a class-balanced sampler. Queries travel, and references stay."""
