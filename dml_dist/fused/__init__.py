"""Fused losses: reductions over an anchors x references score matrix that is never materialised whole.

pairs.py is the interface that the formulas in losses/ use. dense.py is the plain PyTorch reference
implementation. tiled/ and triton/ compute the same results in less memory. Only cross_rank.py issues
collectives.
"""
