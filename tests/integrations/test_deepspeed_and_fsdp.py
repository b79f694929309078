"""Real DeepSpeed and FSDP2 on two CPU ranks, under the Hugging Face trainers and alone."""

import copy
import importlib.util
import sys
import unittest
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses

import dml_dist
from dml_dist import DistributedLossWrapper, errors, gather_state
from dml_dist.integrations.transformers import prepare
from tests.helpers.launching import launch_with_folder
from tests.helpers.models import Model, encoder
from tests.helpers.oracle import WIDTH, assert_close, everyones, labelled
from tests.helpers.ranks import RankTestCase, starts_ranks
from tests.helpers.trainers import plain_trainer, st_trainer, texts

check = unittest.TestCase()
FLOAT32 = 1e-4  # DeepSpeed has no float64
STEPS = {"max_steps": 3, "optim": "adamw_torch", "lr_scheduler_type": "linear", "learning_rate": 0.01}


def start_deepspeed():
    import deepspeed

    importlib.import_module("deepspeed.comm.torch")
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # or it would compile C++
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for CPU instructions
    dist.init_process_group("gloo")
    return deepspeed


def pose_as(kind):
    """Without a GPU, Accelerate would count one process for DeepSpeed, and turn FSDP off."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    start, start_accelerator = PartialState.__init__, AcceleratorState.__init__

    def start_with_ranks(self, *arguments, **options):
        start(self, *arguments, **options)
        rank = dist.get_rank()
        self._shared_state.update(num_processes=2, process_index=rank, local_process_index=rank)

    def start_with_kind(self, *arguments, **options):
        start_accelerator(self, *arguments, **options)
        if options.get(f"{kind}_plugin") is not None:
            self.distributed_type = DistributedType(kind.upper())
            if kind == "fsdp":
                self.fsdp_plugin = options["fsdp_plugin"]

    mock.patch.object(PartialState, "__init__", start_with_ranks).start()
    mock.patch.object(AcceleratorState, "__init__", start_with_kind).start()


def zero(stage, **more):
    sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 1000}
    return sizes | {"gradient_clipping": 0, "zero_optimization": {"stage": stage} | buckets} | more


def arcface(sharded=False):
    torch.manual_seed(0)
    return DistributedLossWrapper(losses.ArcFaceLoss(4, WIDTH, scale=4), sharded=sharded)


def class_weights(head):
    return everyones(gather_state(head.state_dict()))[0]["loss.W"]


def trained_in_one_process(kind=torch.optim.AdamW):
    model, head, batch = encoder().float(), arcface().loss, labelled(8)
    optimizer = kind([*model.parameters(), head.W], 0.01, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 3)
    for _ in range(3):
        optimizer.zero_grad()
        head(model(batch["embeddings"].float()), batch["labels"]).backward()
        optimizer.step(), schedule.step()
    return head.W.detach()


def float_trainer(folder, head, **options):
    trainer = plain_trainer(folder, head, **STEPS | options)
    trainer.model.float()
    trainer.train_dataset = [row | {"rows": row["rows"].float()} for row in trainer.train_dataset]
    prepare(trainer, head)
    return trainer


def assert_trains_and_resumes(folder, sharded=False, **options):
    saving = {"save_strategy": "steps", "save_steps": 2}
    for checkpoint in (None, f"{folder}/checkpoint-2"):
        head = arcface(sharded)
        if checkpoint:
            head.loss.W.data += 1
        float_trainer(folder, head, **saving | copy.deepcopy(options)).train(checkpoint)
        assert_close(class_weights(head), trained_in_one_process(), str(options), FLOAT32)
        dist.barrier()


def siglip_after_training(folder, **options):
    columns = {"query": texts(16, 0), "document": texts(16, 1)}
    accumulating = STEPS | {"optim": "sgd", "gradient_accumulation_steps": 2}
    trainer = st_trainer(folder, columns, dml_dist.SigLIPLoss, **accumulating | options)
    trainer.model.float()
    trainer.train()
    return torch.stack(list(trainer.loss.shared.values())).detach()


def under_the_trainers(kind, folder):
    if kind == "deepspeed":
        start_deepspeed()
    else:
        dist.init_process_group("gloo")
    with_ddp = siglip_after_training(folder)
    check.assertGreater((with_ddp.abs() - 10).abs().min(), 100 * FLOAT32)
    pose_as(kind)
    if kind == "fsdp":
        config = {"version": 2, "auto_wrap_policy": "NO_WRAP", "state_dict_type": "SHARDED_STATE_DICT"}
        engines = [{"fsdp": True, "fsdp_config": config}]
    else:
        engines = [{"deepspeed": zero(stage)} for stage in (1, 2, 3)]
    for number, options in enumerate(engines):
        assert_trains_and_resumes(f"{folder}/{number}", sharded=number == 1, **options)
        assert_close(siglip_after_training(folder, **options), with_ddp, str(options), FLOAT32 / 10)
    if kind == "deepspeed":
        head, scaling = arcface(), {"fp16": {"enabled": True, "loss_scale": 64}}
        trainer = float_trainer(folder, head, optim="sgd", fp16=True, deepspeed=zero(1, **scaling))
        trainer.train()
        start = arcface().loss.W.detach()
        assert_close(head.loss.W - start, trained_in_one_process(torch.optim.SGD) - start, "float16", FLOAT32)

        trainer = float_trainer(folder, arcface(), save_strategy="steps", deepspeed=zero(2))
        trainer.model.queue = dml_dist.MoCoLoss(WIDTH, 16, sharded=True)
        check.assertRaisesRegex(errors.UnsupportedError, "sharded queue.*outside the model", trainer.train)
    print("matches one process")


def inside_an_engine(folder):
    deepspeed = start_deepspeed()
    rows, labels = labelled(8).values()
    whole, own = (rows.float(), labels), [part.chunk(2)[dist.get_rank()] for part in (rows.float(), labels)]

    def engine_of(loss, stage):
        model = Model(loss).float()
        config = zero(stage, train_micro_batch_size_per_gpu=4, gradient_accumulation_steps=1)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(engine):
        engine.backward(value := engine(*own))
        engine.step()
        return value.detach()

    for stage in (1, 3):
        engine = engine_of(DistributedLossWrapper(losses.NTXentLoss(), True), stage)
        assert_close(step(engine), Model(losses.NTXentLoss()).float()(*whole), tolerance=FLOAT32)
        check.assertIn("blockwise", repr(engine.module.loss))
        with check.assertRaisesRegex(errors.UnsupportedError, "outside"):
            engine_of(arcface(sharded=True), stage)(*own)

        first, resumed = (
            engine_of(dml_dist.CrossBatchMemory(losses.SupConLoss(), WIDTH, 20, sharded=True), stage)
            for _ in range(2)
        )
        step(first)
        first.save_checkpoint(f"{folder}/{stage}")
        resumed.load_checkpoint(f"{folder}/{stage}")
        assert_close(step(resumed), step(first), tolerance=0)
    assert_close(step(engine_of(arcface(), 2)), Model(arcface().loss).float()(*whole), tolerance=FLOAT32)
    with check.assertRaisesRegex(errors.UnsupportedError, "ZeRO-3.*outside"):
        engine_of(arcface(), 3)(*own)
    print("matches one process")


needs_deepspeed = unittest.skipUnless(importlib.util.find_spec("deepspeed"), "needs DeepSpeed")


class TestEngines(RankTestCase):
    def assert_matches(self, *job):
        self.assertEqual(launch_with_folder(*job).count("matches one process"), 2)

    @starts_ranks
    @needs_deepspeed
    def test_the_trainers_under_deepspeed(self):
        self.assert_matches(under_the_trainers, "deepspeed")

    @starts_ranks
    def test_the_trainers_under_fsdp2(self):
        self.assert_matches(under_the_trainers, "fsdp")

    @starts_ranks
    @needs_deepspeed
    def test_losses_inside_an_engine(self):
        self.assert_matches(inside_an_engine)
