"""pml's trainers, testers and preset hooks on several ranks.

Each rank loads and embeds its share of a batch. From the gathered embeddings on, every rank runs pml's own
code on the global batch, as one process would. The objects keep their classes, models, losses and miners.
"""

from .preparing import prepare

__all__ = ["prepare"]
