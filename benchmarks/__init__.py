"""Speed and memory, as ratios to peers in the same run. Run from the checkout: `python -m benchmarks`."""
