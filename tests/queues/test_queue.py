"""The public Queue, against a list of the global batches."""

import copy
import io
import pickle
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.utils.checkpoint import checkpoint

import dml_dist
from dml_dist import Queue, errors
from dml_dist.comm.communicator import Communicator
from tests.helpers.oracle import assert_close, everyones, layouts, randint, randn, shard
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, starts_ranks

COLUMNS = {
    "image": torch.empty(2, 3, dtype=torch.float64),
    "id": torch.tensor(0),
    "flag": torch.tensor(False),
}


def batch(rows=7, seed=0):
    ids = randint(9, rows, seed) + 2**60  # which no float holds
    return {"image": randn(rows, 2, 3, seed=seed), "id": ids, "flag": ids % 2 == 0}


def local(case, rows, counts=None):
    return {name: shard(case, values, counts) for name, values in rows.items()}


def filled(case, steps=2):
    queue = Queue(10, COLUMNS).to(DEVICE)
    for seed in range(steps):
        queue.enqueue(local(case, batch(seed=seed)))
    return queue


def assert_holds(queue, steps):
    for name in COLUMNS:
        written = torch.cat([batch(0)[name], *(batch(seed=seed)[name] for seed in range(steps))])[-10:]
        assert_close(queue[name], written, name, tolerance=0)
        assert len(queue) == len(written)


class TestContents(RankTestCase):
    @on_ranks(1, 3)
    def test_the_last_global_rows_oldest_first(self):
        for counts in layouts(7, self.size):
            queue = Queue(10, dict(reversed(COLUMNS.items())) if self.rank else COLUMNS).to(DEVICE)
            for step in range(11):  # the write position passes every slot
                assert_holds(queue, step)
                queue.enqueue(local(self, batch(seed=step), counts))
            queue.reset_queue()
            assert_holds(queue, 0)

    @on_ranks(2)
    def test_arrays_lists_and_other_dtypes(self):
        queue, counts = Queue(10, COLUMNS).to(DEVICE), [7] + [0] * (self.size - 1)
        rows = local(self, batch(), counts)
        queue.enqueue({name: values.tolist() for name, values in rows.items()})
        rows = local(self, batch(seed=1))
        queue.enqueue(rows | {"image": rows["image"].cpu().numpy(), "flag": rows["flag"].float()})
        assert_holds(queue, 2)
        self.assertEqual([queue.half()[name].dtype for name in COLUMNS], [torch.half, torch.long, torch.bool])

    @on_ranks(2)
    def test_backward_may_follow_a_write(self):
        queue, weight = filled(self), randn(3).requires_grad_()
        read = queue["image"]
        loss, before = (read @ weight).square().sum(), read.clone()
        rows = local(self, batch(seed=2))
        queue.enqueue(rows | {"image": rows["image"].clone().requires_grad_()})
        assert_close(
            *(torch.autograd.grad(each, weight) for each in (loss, (before @ weight).square().sum()))
        )
        self.assertFalse(queue["image"].requires_grad)

    @on_ranks(2)
    def test_eval_mode_and_non_finite_rows_write_nothing(self):
        queue = filled(self, 1)
        with torch.inference_mode():
            queue.eval().enqueue(local(self, batch(30)))
        rows = local(self, batch())
        rows["image"][-1, 0, 0] = torch.inf if self.rank == self.size - 1 else 0
        with self.assertWarnsRegex(UserWarning, f"wrote nothing: a row on rank {self.size - 1} "):
            queue.train().enqueue(rows)
        with self.assertWarnsRegex(UserWarning, "wrote nothing"):  # as it would be stored
            copy.deepcopy(queue).half().enqueue(rows | {"image": torch.full_like(rows["image"], 1e6)})
        with torch.inference_mode():
            queue.enqueue(local(self, batch(seed=1)))
        assert_holds(queue, 2)

    @on_ranks(2)
    def test_its_rows_reach_a_row_loss_without_being_sent(self):
        self.require_peers()
        sizes = []

        def function(rows, batch, index, queued):
            sizes.append(len(index))
            return (rows["z"] @ queued.T).logsumexp(1)

        queue, loss = Queue(4096, {"z": randn(8)}), dml_dist.RowLoss(function)
        queue.enqueue({"z": shard(self, randn(4096, 8))})
        rows, received, run = randn(600, 8, seed=1), [], Communicator._run
        with mock.patch.object(Communicator, "_run", lambda *a: received.append(run(*a)) or received[-1]):
            value = loss({"z": shard(self, rows)}, queued=queue["z"])
        assert_close(value, (rows @ randn(4096, 8).T).logsumexp(1).mean())
        self.assertLess(sum(each.nbytes for each in received), queue["z"].nbytes / 2)
        if DEVICE.type == "cpu":
            self.assertLessEqual(max(sizes), 128)  # the chunks allow for the queue's length


class TestRefusals(RankTestCase):
    @on_ranks(2)
    def test_bad_rows_on_one_rank_are_refused_on_all(self):
        queue, good = filled(self, 1), local(self, batch(seed=1))
        for message, bad in {
            "has the keys .'image', 'id'.": {name: good[name] for name in ("image", "id")},
            "has the keys .*'text'": good | {"text": good["id"]},
            "must be a dict": good["image"],
            r"image has rows of shape \(3, 2\)": good | {"image": good["image"].mT},
            "equally many rows": good | {"id": good["id"][1:]},
            "id must have one entry for each row": good | {"id": 3},
            "id has 0.5": good | {"id": good["id"] * 0 + 0.5},
            "flag has 2": good | {"flag": good["id"] * 0 + 2},
            "id must be a tensor, an array or a list": good | {"id": ["a"] * len(good["id"])},
        }.items():
            where = "failed on rank 0, .*" if self.size > 1 else ""
            with self.assertRaisesRegex(errors.InputError, where + message):
                queue.enqueue(bad if self.rank == 0 else good)
        with self.assertRaisesRegex(errors.InputError, "11 rows to enqueue in all, but memory_size is 10"):
            queue.enqueue(local(self, batch(11)))
        queue.enqueue(good)
        assert_holds(queue, 2)

    @on_ranks(2)
    def test_ranks_that_disagree(self):
        self.require_peers()
        other = filled(self, 1).state_dict() | {"queue.id._extra_state": torch.arange(10)}
        for message, change in {
            "mode: eval.. on rank 0": Queue.eval,
            "queue position": Queue.reset_queue,
            "queue columns": Queue.float,
            "queue contents": lambda queue: queue.load_state_dict(other),
        }.items():
            queue = filled(self, 1)
            if self.rank == 0:
                change(queue)
            with self.assertRaisesRegex(errors.RankMismatchError, message):
                queue.enqueue(local(self, batch()))

    def test_bad_construction_and_reads(self):
        row = torch.empty(2)
        for arguments in [
            (0, {"a": row}),
            (4, {}),
            (4, row),
            (4, {"a": 2}),
            *((4, {n: row}) for n in ("a.b", "to", "memory_size", 1)),
        ]:
            self.assertRaises(errors.InputError, Queue, *arguments)
        with self.assertRaisesRegex(KeyError, "no column 'b', only ..a.."):
            Queue(4, {"a": row})["b"]

    def test_an_activation_checkpoint_cannot_enqueue_twice(self):
        queue = Queue(8, {"z": randn(2)})
        loss = checkpoint(
            lambda z: queue.enqueue({"z": z}) or z.exp().sum(),
            randn(3, 2).requires_grad_(),
            use_reentrant=False,
        )
        self.assertRaisesRegex(errors.UnsupportedError, "enqueue twice", loss.backward)
        self.assertEqual(len(queue), 3)


class TestState(RankTestCase):
    @on_ranks(2)
    def test_state_dicts_and_pickles_resume(self):
        queue, file = filled(self), io.BytesIO()
        torch.save(queue.state_dict(), file)
        loaded = Queue(10, COLUMNS).to(DEVICE)
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for resumed in (loaded, pickle.loads(pickle.dumps(queue))):
            resumed.enqueue(local(self, batch(seed=2)))
            assert_holds(resumed, 3)
        for other in (Queue(9, COLUMNS), Queue(10, COLUMNS | {"text": torch.empty(2)})):
            self.assertRaises(errors.CheckpointError, other.load_state_dict, queue.state_dict())
            self.assertEqual(len(other), 0)

    @on_ranks(2)
    def test_a_distributed_checkpoint_loads_in_one_process(self):
        with tempfile.TemporaryDirectory() as folder:
            folder = everyones(folder)[0]
            dcp.save(get_model_state_dict(nn.ModuleDict({"queue": filled(self)})), checkpoint_id=folder)
            model = nn.ModuleDict({"queue": Queue(10, COLUMNS).to(DEVICE)})
            state = get_model_state_dict(model)
            dcp.load(state, checkpoint_id=folder, no_dist=True)
            set_model_state_dict(model, state)
            assert_holds(model["queue"], 2)
            dist.barrier()

    @starts_ranks  # under torchrun, a Trainer would join the launcher's ranks
    def test_it_follows_the_mode_of_a_prepared_trainer(self):
        from transformers import Trainer, TrainingArguments

        queue, model = Queue(10, COLUMNS), nn.Linear(2, 2)
        with tempfile.TemporaryDirectory() as folder:
            dml_dist.integrations.transformers.prepare(
                Trainer(model, TrainingArguments(folder, use_cpu=True)), queue
            )
        for training in (False, True):
            model.train(training)
            queue.enqueue(batch())
        assert_holds(queue, 1)

    @on_ranks(2)
    def test_ddp_does_not_broadcast_it(self):
        model = nn.Linear(2, 2).to(DEVICE)
        model.queue = filled(self, self.size if self.size > 1 else 1)
        self.assertEqual(nn.parallel.DistributedDataParallel(model).modules_buffers, [])

    @on_ranks(2)
    def test_ranks_that_write_to_different_queues_are_refused(self):
        self.require_peers()
        queues = filled(self), filled(self)
        with self.assertRaisesRegex(errors.RankMismatchError, "different modules"):
            queues[self.rank == 1].enqueue(local(self, batch(seed=2)))
        for queue in queues:
            assert_holds(queue, 2)

    @on_ranks(1, 2)
    def test_modules_that_are_built_on_the_meta_device(self):
        def build():
            return nn.ModuleList(
                [
                    *(dml_dist.MoCoLoss(3, 20, sharded=sharded) for sharded in (False, True)),
                    dml_dist.InfoNCELoss(embedding_size=3, memory_size=20),
                    Queue(10, {"id": torch.tensor(0), "flag": torch.tensor(False)}),
                ]
            )

        with torch.device("meta"):
            lazy = build()
        lazy.to_empty(device=DEVICE)
        plain = build().to(DEVICE)
        for seed in range(2):
            rows = shard(self, randn(7, 3, seed=seed)).float()
            assert_close(*([loss(rows, rows + 1) for loss in losses[:3]] for losses in (lazy, plain)))
        assert_close(*(everyones(dml_dist.gather_state(each.state_dict()))[0] for each in (lazy, plain)))
