"""Losses as sums over tiles of an anchors x references matrix that is never held. No collectives, no pml."""
