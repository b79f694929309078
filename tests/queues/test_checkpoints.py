"""Saving and restoring the queue."""

import copy
import os
import signal
import tempfile
import types
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pytorch_metric_learning import losses
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.parallel import DistributedDataParallel

from dml_dist import CrossBatchMemory, DistributedLossWrapper, MoCoLoss, errors
from dml_dist.comm.cpu_groups import local_group
from tests.helpers.files import FIXTURES, through_a_file
from tests.helpers.models import Model
from tests.helpers.oracle import WIDTH, assert_close, assert_same_step, everyones, labelled, sharded
from tests.helpers.queues import queues, state
from tests.helpers.ranks import RankTestCase, on_ranks, processes, slow, starts_ranks

FIXTURE = FIXTURES / "queues_v1.pt"


def both_kinds(size=23):
    ours, theirs = queues(losses.MarginLoss(learn_beta=True), size)
    return ours, DistributedLossWrapper(theirs, True)


def queue_of(module):
    return module.loss if isinstance(module, DistributedLossWrapper) else module


class TestStateDict(RankTestCase):
    @slow
    @on_ranks(1, 2)
    def test_a_restored_queue_carries_on(self):
        for steps in (0, 1, 3):
            for saved, restored in zip(both_kinds(), both_kinds(), strict=True):
                _, theirs = queues(losses.MarginLoss(learn_beta=True))
                for step in range(steps):
                    assert_same_step(self, saved, theirs, labelled(10, seed=step))
                restored(**sharded(self, labelled(20, seed=50)))
                restored.load_state_dict(through_a_file(saved.state_dict()))
                assert_same_step(self, restored, theirs, labelled(10, seed=9))
                self.assertEqual(state(queue_of(restored)), state(theirs))

    def test_format_version_1(self):
        saved = torch.load(FIXTURE, weights_only=True)
        rows = [[9.0, 10.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]]
        ours = CrossBatchMemory(losses.ContrastiveLoss(), 2, 4)
        wrapped = DistributedLossWrapper(losses.CrossBatchMemory(losses.ContrastiveLoss(), 2, 4))
        moco = MoCoLoss(2, 4)
        for name, module in (
            ("CrossBatchMemory", ours),
            ("DistributedLossWrapper", wrapped),
            ("MoCoLoss", moco),
        ):
            module.load_state_dict(saved[name])
        self.assertEqual(state(ours), (rows, [14, 11, 12, 13], 1, True))
        self.assertEqual(state(wrapped.loss), state(ours))
        self.assertEqual(state(moco), ([[1, 0], [0, -1], [0, 0], [0, 0]], [0] * 4, 2, False))

    def test_pml_checkpoints(self):
        for rows, full in ((10, False), (30, True)):
            _, theirs = queues(losses.MarginLoss(learn_beta=True))
            for step in range(rows // 10):
                batch = labelled(10, seed=step)
                theirs(batch["embeddings"], batch["labels"].float())
            for ours, prefix in zip(both_kinds(), ("", "loss."), strict=True):
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    ours.load_state_dict(theirs.state_dict(prefix=prefix))
                self.assertEqual(["position" in str(w.message) for w in caught], [True] * full)
                self.assertEqual(state(queue_of(ours)), (*state(theirs)[:2], 0 if full else 10, full))

    def test_a_refused_state_changes_nothing(self):
        for ours, other, larger in zip(both_kinds(), both_kinds(), both_kinds(24), strict=True):
            ours(**labelled(10)), other(**labelled(12, seed=1))
            next(other.parameters()).data += 1
            before, good = copy.deepcopy(ours.state_dict()), other.state_dict()
            (position,) = (key for key, value in good.items() if value.shape == (3,))
            (labels,) = (key for key, value in good.items() if value.shape == (23,))
            for bad, words in (
                (larger.state_dict(), "24.*memory_size=23"),
                (good | {position: torch.tensor([2, 0, 0, 0])}, "version 2.*version 1"),
                (good | {position: torch.tensor([1, 23, 23])}, "slot 23"),
                ({key: value for key, value in good.items() if key != labels}, "incomplete"),
            ):
                with self.assertRaisesRegex(errors.CheckpointError, words):
                    ours.load_state_dict(bad)
                assert_close(ours.state_dict(), before, tolerance=0)

    def test_a_state_without_a_queue_loads_loosely(self):
        ours, _ = both_kinds()
        self.assertEqual(
            len(ours.load_state_dict({"loss.beta": torch.ones(1)}, strict=False).missing_keys), 3
        )

    @on_ranks(2)
    def test_distributed_checkpoint_of_a_ddp_model(self):
        with tempfile.TemporaryDirectory() as own_folder:
            folder = everyones(own_folder)[0]
            for number, pair in enumerate(zip(both_kinds(), both_kinds(), strict=True)):
                saved, restored = (DistributedDataParallel(Model(queue)) for queue in pair)
                saved(**sharded(self, labelled(10))).backward()
                dcp.save(get_model_state_dict(saved), checkpoint_id=f"{folder}/{number}")
                loaded = get_model_state_dict(restored)
                dcp.load(loaded, checkpoint_id=f"{folder}/{number}")
                set_model_state_dict(restored, loaded)
                self.assertEqual(state(queue_of(pair[1])), state(queue_of(pair[0])))
                self.assertEqual(queue_of(pair[1]).queue_idx, 10)
            dist.barrier()


def train(rank, size, folder, run, distributed_checkpoint, killed_at):
    torch.set_num_threads(1)
    place, checkpoint = types.SimpleNamespace(rank=rank, size=size), Path(folder, "checkpoint")
    model = Model(CrossBatchMemory(losses.SupConLoss(), WIDTH, 25))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with local_group(Path(folder, f"{run} store"), rank, size):
        parallel, saved = (
            DistributedDataParallel(model),
            {"model": model.state_dict(), "losses": torch.zeros(10).double()},
        )
        if checkpoint.exists() and distributed_checkpoint:
            dcp.load(saved, checkpoint_id=checkpoint)
        elif checkpoint.exists():
            saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        history = saved["losses"]
        for step in range(int(history.count_nonzero()), 10):
            optimizer.zero_grad()
            value = parallel(**sharded(place, labelled(11, seed=step)))
            value.backward()
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            history[step] = value.detach()
            saved = {"model": model.state_dict(), "losses": history}
            if step == 3 and killed_at and distributed_checkpoint:
                dcp.save(saved, checkpoint_id=checkpoint)
            elif step == 3 and killed_at and rank == 0:
                torch.save(saved, checkpoint)
        if rank == 0:
            torch.save(saved, Path(folder, run))
        del parallel  # torch can deadlock if DDP is left with the last reference to a group


class TestResume(RankTestCase):
    def launch(self, size, folder, run, distributed_checkpoint=False, killed_at=None):
        ranks = [
            processes.Process(target=train, args=(rank, size, folder, run, distributed_checkpoint, killed_at))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        return [process.exitcode for process in ranks]

    @starts_ranks
    def test_a_killed_run_resumes_at_any_world_size(self):
        for distributed_checkpoint in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                self.assertEqual(self.launch(2, folder, "whole"), [0, 0])
                self.assertIn(
                    -signal.SIGKILL, self.launch(2, folder, "killed", distributed_checkpoint, killed_at=6)
                )
                self.assertTrue(Path(folder, "checkpoint").exists())
                for size in (2, 3):
                    self.assertEqual(
                        self.launch(size, folder, f"on {size}", distributed_checkpoint), [0] * size
                    )
                    resumed, whole = (torch.load(Path(folder, run)) for run in (f"on {size}", "whole"))
                    assert_close(resumed, whole, tolerance=0 if size == 2 else 1e-9)
