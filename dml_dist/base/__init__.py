"""What every layer may use: argument checks, autograd helpers and random state."""
