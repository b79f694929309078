"""Helpers for every layer: argument checks, autograd, chunked evaluation, random state and migration."""
