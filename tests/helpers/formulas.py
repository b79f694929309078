"""Our own losses in a few lines of PyTorch, for one process."""

import torch
from torch.nn.functional import cross_entropy, normalize, softplus

from tests.helpers.oracle import WIDTH
from tests.helpers.ranks import DEVICE


def clip_loss(a, b, temperature):
    logits, partners = normalize(a) @ normalize(b).T / temperature, torch.arange(len(a), device=a.device)
    return (cross_entropy(logits, partners) + cross_entropy(logits.T, partners)) / 2


def plain_infonce(queries, documents, others, ids, other_ids, temperature, **options):
    def one_way(anchors, candidates, candidate_ids):
        scores, rows = anchors @ candidates.T, torch.arange(len(anchors), device=DEVICE)
        left_out = torch.tensor(
            [[a is not None and a == b for b in candidate_ids] for a in ids], device=DEVICE
        )
        if options.get("false_negative_margin") is not None:
            left_out |= scores > scores.diagonal()[:, None] + options["false_negative_margin"]
        left_out[rows, rows] = False
        return cross_entropy((scores / temperature).masked_fill(left_out, -torch.inf), rows)

    total = 0
    for width in options.get("dims") or [WIDTH]:
        prepare = normalize if options.get("normalize", True) else lambda rows: rows
        q, d, rest = (prepare(rows[:, :width]) for rows in (queries, documents, others))
        value = one_way(q, torch.cat([d, rest]), ids + other_ids)
        total = total + ((value + one_way(d, q, ids)) / 2 if options.get("symmetric") else value)
    return total


def plain_siglip(a, b, labels, scale, bias):
    labels = torch.arange(len(a), device=a.device) if labels is None else labels
    signs = 2 * (labels[:, None] == labels).to(a.dtype) - 1
    return softplus(-signs * (scale * normalize(a) @ normalize(b).T + bias), threshold=40).sum() / len(a)


def number(value):
    return torch.tensor(value, dtype=torch.float64, device=DEVICE, requires_grad=True)


def by_hand(function, anchors, labels, refs, ref_labels, own=None):
    same = labels[:, None] == ref_labels
    positive = same if own is None else same.scatter(1, own[:, None], False)
    return function(normalize(anchors) @ normalize(refs).T, positive, ~same).mean()


def plain_maxsim(queries, documents, query_mask=None, document_mask=None):
    scores = torch.einsum("nsw,nmtw->nmst", queries, documents.expand(len(queries), *documents.shape[-3:]))
    if document_mask is None:
        return scores.amax(3).sum(2)
    best = scores.masked_fill(~document_mask[..., None, :], -torch.inf).amax(3)
    return best.where(query_mask[:, None] & document_mask.any(-1)[..., None], 0).sum(2)


def plain_ranking(queries, references, left_out=None, cosine=True, metric="dot"):
    """Every reference for each query, best first. Rounding lets equal scores tie, and the lower index win."""
    queries, references = (
        normalize(rows.double()) if cosine else rows.double() for rows in (queries, references)
    )
    scores = (queries[:, None] * references).sum(2)
    if metric == "euclidean":
        scores = -(queries[:, None] - references).norm(dim=2)
    scores = scores if left_out is None else scores.masked_fill(left_out, -torch.inf)
    indices = scores.round(decimals=12).argsort(dim=1, descending=True, stable=True)
    scores = scores.gather(1, indices)
    return scores, indices.masked_fill(scores == -torch.inf, -1)
