"""A queue's storage and saved state. No collectives."""
