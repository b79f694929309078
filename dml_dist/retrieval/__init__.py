"""Exact search, and retrieval and verification metrics. References never leave their rank."""
