"""ColBERT's late interaction (Khattab and Zaharia, 2020)."""

import torch
from torch import Tensor

from .base.autograd import without_autocast
from .base.checks import read_embeddings, require_tensor
from .errors import InputError
from .fused.maxsim import grouped_maxsim


@torch.compiler.disable
def maxsim(
    queries: Tensor, documents: Tensor, query_mask: Tensor | None = None, document_mask: Tensor | None = None
) -> Tensor:
    """For each query token the largest dot product with a token of the document, summed over the query.

    (n, s, width), (m, t, width) -> (n, m). Documents of (n, m, t, width) are each query's own m candidates.
    A mask has its tensor's shape without the width, and is true or 1 for real tokens. A masked token never
    counts, and a document without tokens scores 0. Half precision is computed and returned in float32.

    Neither pass holds all the token scores. Collectives: none.
    """
    read_embeddings("queries", queries)
    read_embeddings("documents", documents)
    has_own = documents.ndim == 4 and len(documents) == len(queries)
    if queries.ndim != 3 or not (documents.ndim == 3 or has_own) or queries.shape[-1] != documents.shape[-1]:
        raise InputError(
            "queries must be (n, s, width), and documents (m, t, width) or (n, m, t, width), but they are "
            f"{tuple(queries.shape)} and {tuple(documents.shape)}"
        )
    if query_mask is not None:
        queries = queries.where(_read_mask("query_mask", query_mask, queries)[..., None], 0)
    mask = None if document_mask is None else _read_mask("document_mask", document_mask, documents)
    with without_autocast(queries.device):
        if has_own:
            return grouped_maxsim(queries[:, None], documents, mask)[:, 0]
        return grouped_maxsim(queries[None], documents[None], None if mask is None else mask[None])[0]


def _read_mask(name: str, mask: Tensor, tokens: Tensor) -> Tensor:
    require_tensor(name, mask)
    if mask.shape != tokens.shape[:-1]:
        raise InputError(
            f"{name} has shape {tuple(mask.shape)}, but its tokens are {tuple(tokens.shape[:-1])}"
        )
    return mask.to(tokens.device, torch.bool)
