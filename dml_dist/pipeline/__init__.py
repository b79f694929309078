"""Runs one call of any loss or miner: handshake, gather, enqueue, compute, reduce. Start with step.py."""
