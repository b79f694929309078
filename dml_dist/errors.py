"""The errors and warnings that dml_dist raises."""

import torch


class DmlDistError(RuntimeError):
    """Base of every error here. It is a RuntimeError, as torch.distributed's errors are."""


class InputError(DmlDistError, ValueError):
    """An argument has a bad value or shape on some rank."""


class InputTypeError(InputError, TypeError):
    """An argument has a bad type or dtype on some rank."""


class UnsupportedError(DmlDistError, ValueError):
    """The loss, backend and options cannot be combined."""


class CheckpointError(DmlDistError, ValueError):
    """Saved state does not fit this module. Nothing was loaded."""


class RankMismatchError(DmlDistError, ValueError):
    """The ranks made different calls, or passed arguments that must match and do not."""


class RankFailedError(DmlDistError):
    """The wrapped loss or miner raised on some of the ranks."""


class RankOutOfMemoryError(RankFailedError, torch.OutOfMemoryError):
    """Some of the ranks ran out of memory in the loss or miner."""


class RankTimeoutError(DmlDistError, TimeoutError):
    """Some ranks did not make the call within `timeout`."""


class RankLostError(DmlDistError, ConnectionError):
    """The connection to a rank broke, usually because its process ended."""


class SlowRankWarning(UserWarning):
    """This rank has waited a long time for others, and keeps waiting."""


class WholeBatchWarning(UserWarning):
    """`efficient=True` was asked for, but every rank has to evaluate the whole batch."""
