"""What a loss computes, as the pipeline sees it, and the losses of our own. No pml, no collectives."""
