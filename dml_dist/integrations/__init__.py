"""One module for each trainer. None imports its framework before it is used."""

from . import open_clip, sentence_transformers, transformers

__all__ = ["open_clip", "sentence_transformers", "transformers"]
