"""Deciding how a pml loss or miner is evaluated."""
