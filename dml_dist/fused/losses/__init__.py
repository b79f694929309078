"""One function for each fused loss. Its arguments are named after the attributes of pml's class."""
