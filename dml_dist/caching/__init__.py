"""Gradient caching: an encoder runs in chunks without a graph, and again in backward."""
