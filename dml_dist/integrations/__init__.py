"""One module for each trainer. None imports another framework before it is used."""

from . import open_clip, pml, sentence_transformers, transformers

__all__ = ["open_clip", "pml", "sentence_transformers", "transformers"]
