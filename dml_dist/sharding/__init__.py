"""Class weights of which each rank keeps a slice, with their checkpoints, optimizer state and clipping."""
