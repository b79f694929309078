"""A trainer with a loss for each dataset, whose ranks may draw from different ones in the same step."""

from collections.abc import Mapping, Sequence

from torch import nn

from ..comm.absence import name_ranks
from ..comm.agreement import agreement, ranks_by_value
from ..comm.channel import Channel
from ..comm.groups import Group
from ..errors import RankMismatchError
from ..queues.ring import Ring
from .embedding import unwrapped


class DatasetLosses:
    """Make it before any of the losses is called, since a call leaves statistics in a loss."""

    def __init__(self, by_dataset: Mapping[str, Sequence[nn.Module]], model: nn.Module) -> None:
        self.by_dataset = by_dataset
        self.identities = [[_identity(loss, model) for loss in losses] for losses in by_dataset.values()]

    def require_one(self, called: nn.Module, group: Group, timeout: float | None) -> None:
        """Raise on every rank unless all are about to call `called`, or modules that cannot differ from it.

        Collectives: one header, unless the datasets' losses are all alike.
        """
        if all(each == self.identities[0] for each in self.identities):
            return
        names = list(self.by_dataset)
        with Channel("Loss", group, timeout) as channel, agreement(channel) as header:
            header.numbers = [number for number, name in enumerate(names) if called in self.by_dataset[name]]
        drawn = [[int(number) for number in numbers] for numbers in header.by_rank]
        if any(
            all(identity in (self.identities[n] for n in each) for each in drawn)
            for identity in self.identities
        ):
            return
        datasets = [" or ".join(repr(names[number]) for number in numbers) for numbers in drawn]
        ranks_of = ranks_by_value(dict(zip(channel.ranks, datasets, strict=True)))
        where = ", but ".join(f"{name} on {name_ranks(ranks)}" for name, ranks in ranks_of.items())
        raise RankMismatchError(
            f"In this step the ranks have batches of datasets with different losses: {where}. Give those "
            'datasets one loss object, or set accelerator_config={"split_batches": True}, so that the ranks '
            "share each batch."
        )


def _identity(loss: nn.Module, model: nn.Module) -> list[object]:
    """Equal for two losses only if they have the same settings, and no state but what they share."""
    identity: list[object] = []
    of_model = set(model.modules())
    for part in loss.modules():
        if part in of_model or unwrapped(part) is model:
            continue
        if isinstance(part, Ring) or [*part.parameters(recurse=False), *part.buffers(recurse=False)]:
            identity.append(id(part))
        else:
            names = (name for name in vars(part) if not name.startswith("_") and name != "training")
            identity.append((type(part), {name: repr(vars(part)[name]) for name in names}))
    return identity
