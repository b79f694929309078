"""FIFO queues that hold the same rows on every rank: their storage, their writes and their checkpoints."""
