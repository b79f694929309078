"""The fused backend for large problems, which computes the score matrix one tile at a time."""
