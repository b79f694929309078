"""Runs sentence-transformers' own losses on every rank, with a model that returns the global batch."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

from torch import Tensor, nn

from ...base.migration import Migrating
from ...base.modules import override_attributes
from ...base.settings import Settings, constructor_arguments, flatten_settings, without_tensor_values
from ...comm.collectives import all_gather
from ...comm.communicator import Communicator
from ...comm.handshake import handshake
from ...comm.payload import shared_rng
from ...errors import InputError, UnsupportedError
from ...pipeline.state_sync import StateVersion, state_version, sync_state
from .columns import POOLED, TOKENS, Features, embed, is_multi_vector, unwrap_model

# These read nothing of a batch but the labels, and the embeddings that the model returns.
EXACT = frozenset(
    """
    AdaptiveLayerLoss AnglELoss BatchAllTripletLoss BatchHardSoftMarginTripletLoss BatchHardTripletLoss
    BatchSemiHardTripletLoss CoSENTLoss ContrastiveLoss CosineSimilarityLoss DistillKLDivLoss EmbedDistillLoss
    GISTEmbedLoss GlobalOrthogonalRegularizationLoss MSELoss MarginMSELoss Matryoshka2dLoss MatryoshkaLoss
    MegaBatchMarginLoss MultipleNegativesRankingLoss MultipleNegativesSymmetricRankingLoss
    OnlineContrastiveLoss SoftmaxLoss TripletLoss
    FlopsLoss SparseAnglELoss SparseCoSENTLoss SparseCosineSimilarityLoss SparseDistillKLDivLoss
    SparseMSELoss SparseMarginMSELoss SparseMultipleNegativesRankingLoss SparseTripletLoss SpladeLoss
    MultiVectorDistillKLDivLoss MultiVectorMarginMSELoss MultiVectorMatryoshkaLoss
    MultiVectorMultipleNegativesRankingLoss MultiVectorTokenPoolingLoss
    """.split()  # noqa: SIM905
)
SECOND_ENCODER = "it trains a second network, whose gradients DDP does not reduce"
REFUSED = {
    "ContrastiveTensionLoss": SECOND_ENCODER,
    "ContrastiveTensionLossInBatchNegatives": SECOND_ENCODER,
    "DenoisingAutoEncoderLoss": SECOND_ENCODER,
    "CSRLoss": "its autoencoder counts dead neurons on each rank's own rows",
    "CSRReconstructionLoss": "its autoencoder counts dead neurons on each rank's own rows",
}
ENCODERS = ("model", "sentence_embedder", "guide")  # the attributes under which they keep a model
# Their own gathering and mini-batching would treat the global rows as local ones.
TURNED_OFF = {"gather_across_devices": False, "mini_batch_size": None}


def is_theirs(loss: object) -> bool:
    return any(kind.__module__.startswith("sentence_transformers.") for kind in type(loss).__mro__)


class TheirLoss(Migrating):
    """Calls `loss` on the global batch. `state` holds its own weights, which start equal on all ranks."""

    def __init__(self, loss: nn.Module, model: nn.Module, chunk_size: int | None) -> None:
        self.loss = loss
        self.parts = list(_parts(loss))
        for part in self.parts:
            _check(part, model, chunk_size)
        self.state = nn.ModuleList(part for part in self.parts if [*part.parameters(recurse=False)])
        self.synced_version: StateVersion | None = None

    def __call__(
        self, model: nn.Module, columns: Sequence[Features], labels: Tensor | None, chunk_size: int | None
    ) -> Any:
        """`model` is the one to run, which may be in DDP by now.

        Collectives: one handshake, and those of `all_gather` for the labels and each encoder output.
        """
        from sentence_transformers.base.losses.merged_forward import column_merging_disabled

        with Communicator("Loss", None, None) as comm:
            with handshake(comm) as header:
                header.must_match |= {
                    "loss": type(self.loss).__name__,
                    "columns": len(columns),
                    "has labels": labels is not None,
                }
                for number, part in enumerate(self.parts):
                    settings = _settings(f"{type(part).__name__} {number}", part)
                    header.must_match |= without_tensor_values(settings)
                header.per_rank = {"changed": self.synced_version != state_version(self.state)}
            if comm.size > 1 and any(header.gathered()["changed"]):
                self.synced_version = sync_state(comm, self.state, {})
            choices = _first_ranks_choices(comm) if self._chooses else nullcontext()
            with choices:
                comm.finish()
                labels = None if labels is None else all_gather(labels)
                # Merged columns would come back rank by rank, and not column by column.
                with override_attributes(self._overrides(model, chunk_size)), column_merging_disabled():
                    return self.loss(list(columns), labels)

    @property
    def _chooses(self) -> bool:
        """Whether it samples widths, layers or poolings in each step."""
        return any(
            name.endswith("_per_step") and value > 0
            for part in self.parts
            for name, value in vars(part).items()
        )

    def _overrides(self, model: nn.Module, chunk_size: int | None) -> dict[tuple[nn.Module, str], Any]:
        encoders = {unwrap_model(model): GlobalEncoder(model, chunk_size)}
        overrides: dict[tuple[nn.Module, str], Any] = {}
        for part in self.parts:
            for name, child in _encoders_of(part):
                proxy = encoders.setdefault(unwrap_model(child), GlobalEncoder(child, chunk_size))
                overrides[part, name] = proxy
            overrides |= {(part, name): off for name, off in TURNED_OFF.items() if getattr(part, name, None)}
        return overrides


class GlobalEncoder:
    """A proxy for a model that returns only the gathered embeddings of all ranks.

    It reports the model's class, so that loss modifiers wrap its `forward` and see global rows.
    """

    def __init__(self, model: nn.Module, chunk_size: int | None) -> None:
        self._wrapped = model
        self._model: Any = unwrap_model(model)
        self._chunk_size = chunk_size

    def forward(self, features: Features, **options: Any) -> dict[str, Tensor]:
        keys = TOKENS if is_multi_vector(self._model) else POOLED
        local = embed(self._wrapped, features, keys, self._chunk_size, **options)
        return {key: all_gather(local[key], pad=key in TOKENS) for key in keys}

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __getitem__(self, index: int) -> nn.Module:
        return self._model[index]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)


def _settings(name: str, part: nn.Module) -> Settings:
    """The constructor arguments of one of their losses, apart from the modules among them."""
    settings: Settings = {}
    for argument in constructor_arguments(cast(type, type(part)), ("sentence_transformers.",)):
        settings |= flatten_settings(f"{name}.{argument}", vars(part).get(argument))
    return settings


def _encoders_of(part: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name in ENCODERS if isinstance(child := getattr(part, name, None), nn.Module)]


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """A loss and its submodules, except for its encoders."""
    yield module
    for name, child in module.named_children():
        if name not in ENCODERS:
            yield from _parts(child)


def _check(part: nn.Module, model: nn.Module, chunk_size: int | None) -> None:
    name, encoders = type(part).__name__, dict(_encoders_of(part))
    is_known = name in EXACT and type(part).__module__.startswith("sentence_transformers.")
    reason = REFUSED.get(name)
    if getattr(part, "uses_gradient_cache", False):
        reason = "it runs backward itself. Give Loss its plain form, with chunk_size= for mini_batch_size"
    elif reason is None and encoders and not is_known:
        reason = "it is not known to read only the model's embeddings. Write it as a RowLoss"
    elif chunk_size is not None and hasattr(part, "n_layers_per_step"):
        reason = "it keeps every layer's output for all the rows, and so takes no chunk_size"
    if reason is not None:
        raise UnsupportedError(f"Loss cannot serve {name}: {reason}.")
    trained = [unwrap_model(each) for role, each in encoders.items() if role != "guide"]
    if any(each is not unwrap_model(model) for each in trained):
        raise InputError(f"{name} holds another model than the one that Loss was given")


@contextmanager
def _first_ranks_choices(comm: Communicator) -> Iterator[None]:
    """Shares rank 0's Python generator, but not torch's, so dropout differs. Collectives: one broadcast."""
    local = random.getstate()
    with shared_rng(comm):
        shared = random.getstate()
    random.setstate(shared)
    try:
        yield
    finally:
        if comm.rank > 0:
            random.setstate(local)
