"""Losses as reductions over a score matrix that need not be held whole. No collectives.

Read pairs.py for what a loss is written in, and dense.py for what that means.
"""
