"""Losses as reductions over the tiles of a score matrix that is never held whole. No collectives."""
