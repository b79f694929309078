"""One objective for each way to evaluate a pml loss: fused, on listed tuples, by rows, or whole."""
