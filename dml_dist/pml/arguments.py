"""Describes a pml-style call: its validated arguments, and how a loss is to pair them."""

from enum import Enum, auto
from typing import Any, NamedTuple

from pytorch_metric_learning import losses
from torch import Tensor

from ..base.autograd import Number
from ..base.checks import describe_presence, read_embeddings, read_indices, read_labels, read_mask
from ..errors import InputError
from ..pipeline.call import Inputs
from ..queues.storage import QueueStorage

# The attribute that marks a wrapped miner's index tensors. It holds the range of this rank's references.
MINED = "_dml_dist_mined"


class PairingMode(Enum):
    """Which inputs of a call are a loss's anchors, and which are its references."""

    GIVEN = auto()  # embeddings against ref_emb, or against themselves
    QUEUE = auto()  # embeddings against a queue
    FORWARD = auto()  # the first input against the second, which is aligned with it
    BACKWARD = auto()  # the second input against the first
    BOTH = auto()  # the mean of FORWARD and BACKWARD
    STACKED = auto()  # both inputs, concatenated, against themselves


class LossPart(NamedTuple):
    """A plain loss, and how it is called."""

    loss: Any
    mode: PairingMode = PairingMode.GIVEN
    miner: Any = None
    weight: Number = 1
    queue: QueueStorage | None = None
    is_sharded: bool = False  # its queue, or else its class weights
    sample_rate: float = 1.0  # the fraction of a sharded head's classes to use

    @property
    def is_queue(self) -> bool:
        return self.queue is not None or isinstance(self.loss, losses.CrossBatchMemory)


class CallSignature(NamedTuple):
    """Which arguments a call has.

    pml leaves out the diagonal if `ref_labels is labels`, and some of its code also tests `ref_emb is
    embeddings`. Those identities are read once, into `same_labels` and `same_rows`.
    """

    labels: bool = True
    indices: int = 0  # the length of the indices_tuple, if there is one
    ref_given: bool = False
    references_lack_labels: bool = False  # the call has labels and ref_emb, but no ref_labels
    same_rows: bool = True
    same_labels: bool = True
    mask: bool = False


PLAIN_CALL = CallSignature()


def read_arguments(
    embeddings: Tensor,
    labels: object = None,
    indices_tuple: Any = None,
    ref_emb: Tensor | None = None,
    ref_labels: object = None,
    enqueue_mask: object = None,
    *,
    indices_per_row: bool = False,
) -> tuple[Inputs, CallSignature]:
    """With `indices_per_row`, `indices_tuple` holds one class per row, as for ManifoldLoss."""
    rows = {"embeddings": read_embeddings("embeddings", embeddings)}
    label_tensors = {"labels": read_labels("labels", labels, "embeddings", embeddings)}
    indices = None
    if indices_per_row:
        label_tensors["indices_tuple"] = read_labels("indices_tuple", indices_tuple, "embeddings", embeddings)
    elif indices_tuple is not None:
        indices = read_indices(indices_tuple, embeddings.device)
    same_labels = ref_emb is None or ref_labels is labels
    if ref_emb is not None:
        read_embeddings("ref_emb", ref_emb)
        if ref_emb.device != embeddings.device:
            raise InputError(f"ref_emb is on {ref_emb.device}, but embeddings is on {embeddings.device}")
        checked = read_labels("ref_labels", ref_labels, "ref_emb", ref_emb)
        if ref_emb is not embeddings:
            rows["ref_emb"] = ref_emb
        if not same_labels:
            label_tensors["ref_labels"] = checked
    if enqueue_mask is not None:
        label_tensors["enqueue_mask"] = read_mask("enqueue_mask", enqueue_mask, embeddings)

    given = {name: labels for name, labels in label_tensors.items() if labels is not None}
    itself = ref_emb is not None and same_labels and labels is not None
    must_match: dict[str, object] = {
        "labels": describe_presence(labels),
        "indices_tuple": f"a tuple of {len(indices)}" if indices else describe_presence(indices_tuple),
        "ref_emb": "embeddings itself" if ref_emb is embeddings else describe_presence(ref_emb),
        "ref_labels": "labels itself" if itself else describe_presence(given.get("ref_labels")),
        "enqueue_mask": describe_presence(enqueue_mask),
    }
    parts = () if indices is None else indices_tuple
    mined = next((slice(*getattr(part, MINED)) for part in parts if hasattr(part, MINED)), None)
    signature = CallSignature(
        labels=labels is not None,
        indices=0 if indices is None else len(indices),
        ref_given=ref_emb is not None,
        references_lack_labels=labels is not None and not same_labels and ref_labels is None,
        same_rows="ref_emb" not in rows,
        same_labels=same_labels,
        mask=enqueue_mask is not None,
    )
    return Inputs(rows, given, indices, must_match, {MINED: bool(mined)}, mined_references=mined), signature
