"""Exact search: the queries travel, and the references stay on their rank and device."""
