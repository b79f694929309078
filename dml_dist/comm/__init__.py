"""Communication between ranks: the handshake, collectives with gradients, and timeouts.

No other folder calls a collective of torch.distributed directly.
"""
