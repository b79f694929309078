"""`embed` against the encoder in eval mode on the whole dataset."""

import contextlib
import io

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import dml_dist
from dml_dist import all_gather, embed, errors
from tests.helpers.models import encoder
from tests.helpers.oracle import WIDTH, assert_close, everyones, labelled, randn
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks


class ByKeyword(nn.Linear):
    def forward(self, rows, mask):
        return super().forward(rows * mask)


class TestEmbed(RankTestCase):
    @on_ranks(1, 3)
    def test_the_shares_make_up_the_dataset(self):
        mesh = init_device_mesh(DEVICE.type, (self.size,))
        for wrap in (
            lambda model: model,
            DistributedDataParallel,
            lambda model: fully_shard(model, mesh=mesh),
        ):
            model, plain = (encoder(nn.Dropout(), nn.BatchNorm1d(10)) for _ in range(2))
            model[2].eval()
            wrapped = wrap(model)
            for rows in (2, 13):
                inputs, labels = labelled(rows).values()
                found = embed(wrapped, TensorDataset(inputs.cpu(), labels.cpu()), 2)
                assert_close([all_gather(each) for each in found], [plain.eval()(inputs), labels])
                self.assertFalse(found[0].requires_grad)
                self.assertEqual([part.training for part in model[1:3]], [True, False])

    @on_ranks(2)
    def test_under_ddp_all_ranks_use_the_same_running_statistics(self):
        model, (inputs, labels) = DistributedDataParallel(encoder(nn.BatchNorm1d(10))), labelled(9).values()
        model(randn(5, WIDTH, seed=self.rank)).sum().backward()
        rows, _ = embed(model, TensorDataset(inputs, labels))
        assert_close(all_gather(rows), everyones(model.module.eval()(inputs).detach().cpu())[0].to(DEVICE))

    @on_ranks(2)
    def test_dicts_strings_hierarchies_and_a_progress_bar(self):
        inputs, labels = labelled(12).values()
        model, names = ByKeyword(WIDTH, 3).to(inputs), [f"class {label}" for label in labels.tolist()]
        dataset = [({"rows": row, "mask": row > 0}, name) for row, name in zip(inputs, names, strict=True)]
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            rows, found = embed(model, dataset, 4, progress=True)
        self.assertEqual("100%" in shown.getvalue(), self.rank == 0)
        assert_close(all_gather(rows), model(inputs, inputs > 0))
        self.assertEqual([name for part in everyones(found) for name in part], names)
        self.assertEqual(dml_dist.evaluate_retrieval(rows, found)["recall_at_10"], 1)
        _, levels = embed(torch.tanh, [(row, (n, n // 2)) for n, row in enumerate(inputs)])
        self.assertEqual(all_gather(levels).tolist(), [[n, n // 2] for n in range(12)])

    @on_ranks(2)
    def test_bad_input_on_one_rank(self):
        self.require_peers()
        good = TensorDataset(*labelled(8).values())
        for words, bad in (
            ("dataset's length", TensorDataset(*labelled(7).values())),
            ("rank 1, a batch must", good.tensors[0]),
        ):
            self.assertRaisesRegex(
                errors.DmlDistError, words, embed, encoder(), bad if self.rank == 1 else good
            )
