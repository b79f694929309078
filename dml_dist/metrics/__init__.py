"""Retrieval metrics on given rows. No collectives."""
