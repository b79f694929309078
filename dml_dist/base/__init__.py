"""What every layer may use: argument checks, autograd helpers, the by-rows engine and random state."""
