"""Retrieval metrics, on top of the search."""
