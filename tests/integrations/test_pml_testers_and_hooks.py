"""pml's testers and preset hooks after `prepare`, against one process."""

import csv
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses, miners, reducers, testers
from pytorch_metric_learning.utils import logging_presets
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from torch import nn

from dml_dist import errors
from dml_dist.integrations.pml import prepare
from tests.helpers.oracle import WIDTH, assert_close, everyones
from tests.helpers.pml_projects import (
    CPU,
    HIERARCHY,
    LABELS,
    Rows,
    make_trainer,
    quietly_in_float64,
    state_of,
)
from tests.helpers.ranks import RankTestCase, on_ranks, slow


class WithOwnMetric(AccuracyCalculator):
    def calculate_order(self, query_labels, **_):
        return (query_labels * torch.arange(len(query_labels))).sum().item()

    def requires_knn(self):
        return [*super().requires_knn(), "order"]


def make_tester(kind=testers.GlobalEmbeddingSpaceTester, calculator=None, **options):
    calculator = calculator or AccuracyCalculator(("mean_average_precision_at_r",), device=CPU)
    return kind(
        batch_size=7, dataloader_num_workers=0, data_device=CPU, accuracy_calculator=calculator, **options
    )


def project(folder, loss, patience=None):
    """A trainer, its tester and their hooks, with a plateau scheduler that acts after every epoch."""
    Path(folder, "models").mkdir(parents=True, exist_ok=True)
    keeper, _, _ = logging_presets.get_record_keeper(f"{folder}/logs")
    hooks = logging_presets.get_hook_container(keeper, log_freq=1)
    tester = make_tester(end_of_testing_hook=hooks.end_of_testing_hook)
    splits = {"train": Rows(), "val": Rows(LABELS[:31], seed=1)}
    trainer = make_trainer(
        loss_funcs={"metric_loss": loss},
        mining_funcs={}
        if hasattr(loss, "queue_idx")
        else {"tuple_miner": miners.MultiSimilarityMiner(collect_stats=True)},
        end_of_iteration_hook=hooks.end_of_iteration_hook,
        end_of_epoch_hook=hooks.end_of_epoch_hook(tester, splits, f"{folder}/models", patience=patience),
    )
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        trainer.optimizers["trunk_optimizer"], patience=0, threshold=0.9
    )
    trainer.lr_schedulers["trunk_scheduler_by_plateau"] = plateau
    return trainer, tester, hooks


def contents(folder):
    files = {}
    for file in Path(folder).rglob("*.*"):
        if file.suffix == ".csv":
            header, *rows = csv.reader(file.read_text().splitlines())
            files[file.name] = dict(
                zip(header, torch.tensor([list(map(float, row)) for row in rows]).T, strict=True)
            )
        elif file.suffix == ".pth":
            state = torch.load(file)
            files[file.name] = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        else:
            files[file.name] = {}
    return files


@slow
class TestTesters(RankTestCase):
    @on_ranks(2, 3)
    def test_each_tester(self):
        splits = {"a": Rows(HIERARCHY), "b": Rows(HIERARCHY[:31], seed=1)}
        for kind, options, datasets, evaluated in (
            (
                testers.GlobalEmbeddingSpaceTester,
                {"calculator": WithOwnMetric(device=CPU)},
                splits,
                [("b", ["a", "b"])],
            ),
            (testers.GlobalEmbeddingSpaceTester, {"label_hierarchy_level": "all"}, splits, None),
            (testers.GlobalEmbeddingSpaceTester, {}, {"tiny": Rows(0 * LABELS[:2])}, None),
            (testers.WithSameParentLabelTester, {}, splits, None),
            (testers.GlobalTwoStreamEmbeddingSpaceTester, {}, {"a": Rows(streams=2)}, None),
        ):
            with quietly_in_float64(0):
                wanted = make_tester(kind, **options).test(datasets, 1, nn.Linear(WIDTH, 4), None, evaluated)
            first = next(iter(datasets.values()))
            first.loaded = 0
            with quietly_in_float64(self.rank):
                prepare(tester := make_tester(kind, **options))
                assert_close(tester.test(datasets, 1, nn.Linear(WIDTH, 4), None, evaluated), wanted)
            self.assertLessEqual(first.loaded, len(first) // self.size + 1)

    @on_ranks(2)
    def test_a_trunk_with_batch_norm_under_ddp(self):
        with quietly_in_float64(0):
            trunk, splits = nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4)), {"a": Rows(LABELS[:29])}
            wanted = make_tester().test(splits, 1, trunk)
            prepare(tester := make_tester())
            assert_close(tester.test(splits, 1, nn.parallel.DistributedDataParallel(trunk)), wanted)


@slow
class TestPresets(RankTestCase):
    @on_ranks(2, 3)
    def test_files_records_schedulers_and_early_stopping(self):
        def run(folder, is_prepared):
            loss = losses.ContrastiveLoss(
                reducer=reducers.AvgNonZeroReducer(collect_stats=True), collect_stats=True
            )
            trainer, *others = project(folder, loss, patience=0)
            if is_prepared:
                prepare(trainer, *others)
            trainer.train(num_epochs=12)
            rate = trainer.optimizers["trunk_optimizer"].param_groups[0]["lr"]
            return [state_of(trainer), trainer.epoch, rate, others[1].get_accuracy_history(others[0], "val")]

        with tempfile.TemporaryDirectory() as own:
            shared = everyones(own)[0]
            with quietly_in_float64(0):
                wanted = run(f"{own}/alone", False)
            with quietly_in_float64(self.rank):
                assert_close(run(f"{shared}/together", True), wanted)
            self.assertTrue(1 < wanted[1] < 12 and wanted[2] < 0.05, wanted[1:])
            with quietly_in_float64(0):
                files = contents(f"{shared}/together")
                assert_close(files, contents(f"{own}/alone"))
            self.assertGreater(files["tuple_miner_MultiSimilarityMiner.csv"]["num_pos_pairs"].min(), 0)
            dist.barrier()

    @on_ranks(2)
    def test_either_resumes_the_other_and_a_queue_keeps_its_position(self):
        def run(folder, is_prepared, epochs):
            with quietly_in_float64(self.rank * is_prepared):
                parts = project(folder, losses.CrossBatchMemory(losses.SupConLoss(), WIDTH, 45))
                if is_prepared:
                    prepare(*parts)
                start = parts[2].load_latest_saved_models(parts[0], f"{folder}/models", CPU)
                loaded = parts[0].loss_funcs["metric_loss"].queue_idx
                parts[0].train(start, epochs)
            return start, loaded, state_of(parts[0])

        with tempfile.TemporaryDirectory() as own:
            shared = everyones(own)[0]
            run(f"{own}/alone", False, 2)
            wanted = run(f"{own}/alone", False, 3)
            self.assertEqual(wanted[:2], (3, 0))
            if self.rank == 0:
                run(f"{shared}/begun alone", False, 2)
            dist.barrier()
            assert_close(run(f"{shared}/begun alone", True, 3), wanted)

            run(f"{shared}/together", True, 2)
            self.assertEqual(run(f"{shared}/together", True, 2)[:2], (3, 2 * 4 * 14 % 45))
            dist.barrier()
            if self.rank == 0:
                assert_close(run(f"{shared}/together", False, 3), wanted)
            dist.barrier()

    @on_ranks(2)
    def test_a_container_that_was_not_passed_and_a_folder_that_one_rank_lacks(self):
        self.require_peers()
        with tempfile.TemporaryDirectory() as own, quietly_in_float64(0):
            trainer, tester, hooks = project(own, losses.SupConLoss())
            trainer.end_of_iteration_hook = lambda _: None
            for part in (trainer, tester):
                self.assertRaisesRegex(
                    errors.UnsupportedError, "HookContainer that was not passed", prepare, part
                )
            prepare(trainer, tester, hooks)
            trainer.train()
            self.assertEqual(any(Path(own).rglob("*.csv")) or any(Path(own).rglob("*.pth")), self.rank == 0)
            with self.assertRaisesRegex(errors.RankMismatchError, "see the model folder.*2 on rank 0"):
                hooks.load_latest_saved_models(trainer, f"{own}/models", CPU)
