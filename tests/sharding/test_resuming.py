"""Jobs with a sharded head that resume in new processes, to the weights of an unbroken run."""

import copy
import functools
import tempfile
import types
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pytorch_metric_learning import losses
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from dml_dist import DistributedLossWrapper, gather_state
from dml_dist.integrations.transformers.trainer import prepare
from tests.helpers.files import through_a_file
from tests.helpers.launching import launch
from tests.helpers.models import encoder
from tests.helpers.oracle import WIDTH, assert_close, everyones, labelled
from tests.helpers.ranks import RankTestCase, starts_ranks
from tests.helpers.recipes import run
from tests.helpers.shards import Both
from tests.helpers.trainers import plain_trainer, st_trainer, texts
from tests.helpers.zoo import heads

WAYS = (
    "async",
    "process",
    "adagrad",
    "copied",
    "copied with its model",
    "reloaded",
    "full",
    "full on rank 0",
)


def save(way, job, path):
    if way in ("async", "process"):
        kind = dcp.state_dict_saver.AsyncCheckpointerType("thread" if way == "async" else way)
        saving = dcp.async_save(job.saved(), checkpoint_id=path, async_checkpointer_type=kind)
        return saving.result()
    if way == "adagrad":
        return dcp.save(job.saved(), checkpoint_id=path)
    if way == "copied with its model":
        return dcp.save(copy.deepcopy(job).saved(), checkpoint_id=path)
    if way.startswith("full"):
        options = StateDictOptions(full_state_dict=True, cpu_offload=way != "full")
        state = get_state_dict(job, job.optimizer, options=options)
        assert {type(value) for value in state[0].values()} <= {torch.Tensor}
    else:
        optimizer = copy.deepcopy(job.optimizer)
        if way == "reloaded":
            optimizer.load_state_dict(through_a_file(job.optimizer.state_dict()))
        state = gather_state([job.state_dict(), optimizer.state_dict()])
    if dist.get_rank() == (dist.get_world_size() - 1 if way == "full" else 0):
        torch.save(state, path)


def load(way, job, path):
    if way in ("copied", "reloaded"):
        job.load_state_dict(torch.load(path)[0]), job.optimizer.load_state_dict(torch.load(path)[1])
        return
    if way.startswith("full"):
        model, optimizer = torch.load(path)
    else:
        dcp.load(state := job.saved(), checkpoint_id=path)
        model, optimizer = state.values()
    options = StateDictOptions(full_state_dict=way.startswith("full"))
    set_state_dict(job, job.optimizer, model_state_dict=model, optim_state_dict=optimizer, options=options)


def by_hand(folder, resumes):
    dist.init_process_group("gloo")
    place = types.SimpleNamespace(rank=dist.get_rank(), size=dist.get_world_size())
    for way in WAYS:
        torch.manual_seed(resumes)
        job, path = (
            Both(True, optimizer=torch.optim.Adagrad if way == "adagrad" else torch.optim.Adam),
            Path(folder, way),
        )
        if resumes:
            load(way, job, path)
        else:
            job.steps(place, range(2))
            save(way, job, path)
        job.steps(place, range(2, 4))
        keep_or_compare(gather_state(job.state_dict()), Path(folder, f"{way}.end"), resumes)


def keep_or_compare(state, path, compares):
    if dist.get_rank() == 0 and compares:
        assert_close(state, torch.load(path), path.name)
        print("resumed")
    elif dist.get_rank() == 0:
        torch.save(state, path)


def under_lightning(folder, epochs):
    import lightning

    torch.set_default_dtype(torch.float64)
    model = run("sharding", "class Faces", lightning=lightning).Faces(encoder(seed=epochs), 10, WIDTH)
    reference, head = copy.deepcopy(model.encoder), copy.deepcopy(model.heads[0].loss)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "use_distributed_sampler": False,
    }
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=epochs, gradient_clip_val=0.5, **quiet
    )
    batches = [tuple(labelled(seed=seed).values()) for seed in range(2)]
    own = [[part.tensor_split(2)[trainer.global_rank] for part in batch] for batch in batches]
    trainer.fit(
        model, torch.utils.data.DataLoader(own, None), ckpt_path=f"{folder}/saved" if epochs > 1 else None
    )
    trainer.save_checkpoint(f"{folder}/saved")
    weights = [*model.parameters(), gather_state(model.heads[0].state_dict())["loss.W"]]
    if epochs == 1:
        weights = [*reference.parameters(), head.W]
        optimizer = torch.optim.Adam(weights)
        for rows, labels in batches * 2:
            optimizer.zero_grad()
            head(reference(rows), labels).backward()
            torch.nn.utils.clip_grad_norm_(weights, 0.5)
            optimizer.step()
    keep_or_compare(weights, Path(folder, "end"), epochs > 1)


def under_the_trainers(folder, resumes):
    def arcface(sharded):
        torch.manual_seed(0)
        return DistributedLossWrapper(losses.ArcFaceLoss(5, WIDTH).double(), sharded=sharded)

    saving = {
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
        "optim": "adamw_torch",
        "max_grad_norm": 0.5,
    }
    data = {"text": texts(16, 0), "label": [0, 1, 2, 4] * 4}
    trainer = st_trainer(folder, data, functools.partial(arcface, True), **saving)
    trainer.train(f"{folder}/checkpoint-2" if resumes else None)
    if not resumes:  # the unbroken run is an unsharded one, which the Trainer clips alike
        trainer = st_trainer(
            folder, data, functools.partial(arcface, False), **saving | {"save_strategy": "no"}
        )
        trainer.train()
    weights = [*trainer.model.parameters(), gather_state(trainer.loss.loss_fn.state_dict())["loss.W"]]
    keep_or_compare(weights, Path(folder, "end"), resumes)
    if resumes:
        with_the_plain_trainer(folder)


def with_the_plain_trainer(folder):
    """With the head beside the model; and inside it, where DDP is told to skip it."""
    for is_inside in (False, True):
        (head, whole), reference, batch = heads(), encoder(), labelled(8)
        trainer = plain_trainer(folder, head, max_steps=2, max_grad_norm=0.5)
        trainer.optimizer = torch.optim.SGD([*trainer.model.parameters(), head.loss.W], 0.1)
        if is_inside:
            trainer.model.head, trainer.model._ddp_params_and_buffers_to_ignore = head, ["head.loss.W"]
        prepare(trainer, head)
        trainer.train()
        optimizer = torch.optim.SGD([*reference.parameters(), whole.W], 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            whole(reference(batch["embeddings"]), batch["labels"]).backward()
            torch.nn.utils.clip_grad_norm_([*reference.parameters(), *[whole.W] * is_inside], 0.5)
            optimizer.step()
        found = [*trainer.model.encoder.parameters(), torch.cat(everyones(head.loss.W), 1)]
        assert_close(found, [*reference.parameters(), whole.W])


class TestResuming(RankTestCase):
    @starts_ranks
    def test_each_way_to_save_and_at_another_number_of_ranks(self):
        with tempfile.TemporaryDirectory() as folder:
            launch(by_hand, folder, False)
            self.assertEqual(launch(by_hand, folder, True, ranks=3).count("resumed"), len(WAYS))

    @starts_ranks
    def test_the_lightning_recipe_with_clipping(self):
        with tempfile.TemporaryDirectory() as folder:
            launch(under_lightning, folder, 1)
            self.assertIn("resumed", launch(under_lightning, folder, 2))

    @starts_ranks
    def test_the_hugging_face_trainers_with_clipping(self):
        with tempfile.TemporaryDirectory() as folder:
            launch(under_the_trainers, folder, False)
            self.assertIn("resumed", launch(under_the_trainers, folder, True))
