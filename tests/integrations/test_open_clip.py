"""open_clip's own training step with our losses on two ranks, against the same step with its own on one."""

import contextlib
import importlib.util
import itertools
import sys
import types
import unittest
from unittest import mock

import torch
import torch.distributed as dist

from dml_dist import errors
from dml_dist.integrations import open_clip as ours
from tests.helpers.formulas import clip_loss, number, plain_siglip
from tests.helpers.launching import launch
from tests.helpers.oracle import WIDTH, assert_close, randn, shard
from tests.helpers.ranks import RankTestCase, on_ranks, slow, starts_ranks


def tiny_clip(has_bias):
    import open_clip

    torch.manual_seed(0)
    vision = {"layers": 1, "width": 8, "head_width": 8, "patch_size": 2, "image_size": 4}
    text = {"layers": 1, "width": 8, "heads": 1, "context_length": 3, "vocab_size": 9}
    return open_clip.CLIP(
        WIDTH, vision, text, init_logit_bias=-3.0 if has_bias else None, output_dict=True
    ).double()


def training_steps():
    if importlib.util.find_spec("torchvision") is None:  # it serves only image transforms and ResNets
        for name in ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional"):
            sys.modules[f"torchvision{name}"] = mock.MagicMock(__spec__=mock.Mock())
    from open_clip import loss as theirs
    from open_clip.task import CLIPTask
    from open_clip_train.train import _train_step_eager

    def trained(task, batches):
        optimizer, gathered = torch.optim.SGD(task.train().parameters(), 0.1), ([], {})
        args = types.SimpleNamespace(accum_freq=len(batches), grad_clip_norm=None)
        for _ in range(2):
            for batch in batches:
                result = _train_step_eager(
                    task, batch, gathered, optimizer, None, contextlib.nullcontext, args
                )
            gathered = result[-1]
        return [result[0]["loss"], *task.parameters()]

    dist.init_process_group("gloo")
    rank, kept = dist.get_rank(), []
    torch.manual_seed(0)
    whole = {"image": randn(14, 3, 4, 4), "text": torch.randint(9, (14, 3))}
    for (name, has_bias), parts in itertools.product(
        (("ClipLoss", 0), ("ClipLoss", 1), ("SigLipLoss", 1)), (1, 2)
    ):
        batches = [{key: rows.chunk(parts)[part] for key, rows in whole.items()} for part in range(parts)]
        own = [{key: rows.tensor_split([3])[rank] for key, rows in batch.items()} for batch in batches]
        kept.append(CLIPTask(tiny_clip(has_bias), loss=getattr(ours, name)(rank=rank, world_size=2)))
        expected = trained(CLIPTask(tiny_clip(has_bias), loss=getattr(theirs, name)()), batches)
        # open_clip rounds its logits to float32.
        assert_close(trained(kept[-1].prepare_distributed(), own), expected, name, 1e-5)
    print("matches one process")


class TestOpenClip(RankTestCase):
    @starts_ranks
    @unittest.skipUnless(importlib.util.find_spec("open_clip"), "needs open_clip")
    def test_in_its_own_training_step(self):
        self.assertEqual(launch(training_steps).count("matches one process"), 2)

    @slow
    @on_ranks(2)
    def test_against_the_formulas(self):
        a, b, scale, bias = (
            randn(9, WIDTH).requires_grad_(),
            randn(9, WIDTH, seed=1),
            number(4.0),
            number(-2.0),
        )
        for loss, expected in (
            (ours.ClipLoss(True, True, True), clip_loss(a, b, 1 / scale) + 0 * bias),
            (ours.SigLipLoss(dist_impl="bidir"), plain_siglip(a, b, None, scale, bias)),
        ):
            own = [torch.nn.functional.normalize(shard(self, rows)) for rows in (a, b)]
            (value,) = loss(*own, scale, bias, output_dict=True).values()
            mine, theirs = (torch.autograd.grad(each, (a, scale, bias)) for each in (value, expected))
            assert_close([value, loss(*own, scale, bias), mine[1:]], [expected, expected, theirs[1:]])
            assert_close(shard(self, mine[0]), self.size * shard(self, theirs[0]))
        self.assertRaisesRegex(errors.InputError, "world_size is 9", ours.ClipLoss(world_size=9), a, b, scale)
        self.assertRaises(errors.UnsupportedError, ours.ClipLoss, use_horovod=True)
