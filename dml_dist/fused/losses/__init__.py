"""One function for each fused loss. They give pml's float64 results, quirks included, in any dtype."""
