"""Exact search, retrieval metrics and a class-balanced sampler. References never leave their rank."""
