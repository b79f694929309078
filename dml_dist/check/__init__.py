"""Checks this library on the user's own devices and backend: `torchrun ... -m dml_dist.check`."""
