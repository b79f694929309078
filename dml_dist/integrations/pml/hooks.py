"""Adapts pml's preset hooks: they run on every rank, and only rank 0 writes to the project's folders."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ...comm.communicator import Communicator
from ...comm.handshake import require_same
from ...comm.payload import object_from_first_rank


def adapt_hooks(hooks: Any) -> None:
    keeper = hooks.record_keeper
    with Communicator("HookContainer", None, None) as comm:
        records = object_from_first_rank(
            comm, "(copying the records)", partial(_read_records, keeper, comm.rank)
        )
    if comm.rank > 0:
        _keep_records_privately(keeper, records)
        hooks.save_models = lambda *_, **__: None
    hooks.save_models_and_eval = partial(_together, hooks.save_models_and_eval, "best epoch")
    found = "epoch to resume from (do all ranks see the model folder?)"
    hooks.load_latest_saved_models = partial(_together, hooks.load_latest_saved_models, found)


def _together(method: Callable[..., Any], result_name: str, *args: Any, **kwargs: Any) -> Any:
    """No rank starts before rank 0's earlier files are written, or goes on with a result of its own."""
    with Communicator(method.__name__, None, None) as comm:
        require_same(comm, "")
    result = method(*args, **kwargs)
    with comm:
        require_same(comm, "(done)", {result_name: result})
    return result


def _read_records(keeper: Any, rank: int) -> bytes:
    file = Path(keeper.record_writer.local_db.db_path)
    return file.read_bytes() if rank == 0 and file.exists() else b""


def _keep_records_privately(keeper: Any, records: bytes) -> None:
    """The presets read the best epoch back from the records, so this rank goes on with a temporary copy."""
    writer = keeper.record_writer
    writer.temporary_folder = tempfile.TemporaryDirectory()
    writer.folder = writer.temporary_folder.name
    file = Path(writer.folder, "logs.db")
    file.write_bytes(records)
    writer.local_db.db_path, writer.global_db = str(file), None
    keeper.tensorboard_writer = None
