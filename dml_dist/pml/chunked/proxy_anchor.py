"""The Proxy-Anchor loss. Its anchors are the proxies, so the ranks split the classes."""

import torch
from torch import Tensor

from ...base.chunked import PartialLoss, chunk_budget
from ...base.modules import Attributes, override_attributes
from ...base.recomputed import Piece, add_recomputed
from ...base.tensors import even_share, split_range
from ..evaluate.objective import require_class_indices
from ..evaluate.partial_sums import reduce_terms
from .chunks import Chunks, settings_now
from .objective import ChunkedLoss


class ProxyAnchor(ChunkedLoss):
    """For each proxy: log(1 + sum of exp(alpha * violation)), over its positives and over its negatives."""

    needs_all_tuples = True
    merges_across_ranks = True

    def compute(self, chunks: Chunks) -> PartialLoss:
        loss, batch = self.loss, chunks.batch
        rows, labels = batch.gathered["embeddings"], batch.gathered["labels"]
        require_class_indices(labels, loss.num_classes)
        offsets = chunks.weights(chunks.whole.positions) - 1
        settings = settings_now(loss, batch)
        proxies = settings[loss, "proxies"]
        own = slice(0, len(proxies))
        if batch.cross_rank is not None:
            own = even_share(len(proxies), batch.rank, batch.cross_rank.size)

        spans = split_range(own.stop - own.start, max(1, chunk_budget(rows) // len(rows)))
        pieces = [Piece(number, span, span) for number, span in enumerate(spans)]
        zeros = rows.new_zeros(own.stop - own.start, 2)
        others = {key: value for key, value in settings.items() if value is not proxies}
        shared = rows, labels - own.start, offsets, others
        pull, push = add_recomputed(zeros, self._terms, pieces, proxies[own], *shared).unbind(1)

        present = labels[(labels >= own.start) & (labels < own.stop)].unique()
        per_proxy = {"indices": torch.arange(len(pull), device=pull.device), "reduction_type": "element"}
        result = {
            "pos_loss": per_proxy | {"losses": pull, "divisor": len(present)},
            "neg_loss": per_proxy | {"losses": push, "divisor": len(push)},
        }
        with override_attributes(settings):
            loss.add_weight_regularization_to_loss_dict(result, proxies)
        return reduce_terms(loss, self.description, result, proxies[own], None)

    def _terms(
        self,
        piece: Piece,
        proxies: Tensor,
        rows: Tensor,
        labels: Tensor,
        offsets: Tensor,
        settings: Attributes,
    ) -> Tensor:
        """(proxies, 2). `labels` count from this rank's first proxy, and a row's logits gain its offset."""
        loss, labels = self.loss, labels - piece.rows.start
        (members,) = torch.where((labels >= 0) & (labels < len(proxies)))
        classes = labels[members]
        with override_attributes(settings):
            scores = loss.distance(rows, proxies)
            pull = loss.alpha * loss.distance.margin(scores[members, classes], loss.margin) + offsets[members]
            push = loss.alpha * loss.distance.margin(-loss.margin, scores) + offsets[:, None]
        push[members, classes] = torch.finfo(push.dtype).min

        largest_pull = pull.new_zeros(len(proxies)).scatter_reduce(0, classes, pull.detach(), "amax")
        pulls = (-largest_pull).exp().index_add(0, classes, (pull - largest_pull[classes]).exp())
        largest_push = push.detach().amax(0).clamp(min=0)
        pushes = (-largest_push).exp() + (push - largest_push).exp().sum(0)
        return torch.stack([pulls.log() + largest_pull, pushes.log() + largest_push], 1)
