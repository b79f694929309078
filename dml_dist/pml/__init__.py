"""Everything that knows pytorch-metric-learning (pml): the wrappers, and how each pml loss is evaluated."""
