"""One module for each trainer. None imports its framework before it is used."""

from . import sentence_transformers, transformers

__all__ = ["sentence_transformers", "transformers"]
