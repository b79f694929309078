"""pml's trainers after `prepare`, against the unmodified trainer in one process."""

import inspect
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses, miners, samplers, trainers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

import dml_dist
from dml_dist import errors
from dml_dist.comm import batch_norm
from dml_dist.integrations.pml import prepare
from tests.helpers.launching import launch
from tests.helpers.oracle import WIDTH, assert_close, everyones
from tests.helpers.pml_projects import (
    CLASSES,
    CPU,
    HIERARCHY,
    LABELS,
    ROWS,
    Rows,
    assert_trains_as_one_process,
    make_trainer,
    quietly_in_float64,
    state_of,
)
from tests.helpers.ranks import RankTestCase, on_ranks, slow, starts_ranks


class TwoViewsWithMixup(trainers.MetricLossOnly):
    """It reads the data itself, draws at random, and calls the models directly."""

    def calculate_loss(self, batch):
        data, labels = batch
        views = torch.cat([data, 0.9 * data + 0.1 * data[torch.randperm(len(data))]])
        embeddings = self.models["embedder"](self.models["trunk"](views))
        reconstruction = (self.compute_embeddings(data) - data).square().mean()
        self.losses["metric_loss"] = (
            self.loss_funcs["metric_loss"](embeddings, labels.repeat(2)) + reconstruction
        )


class OwnBackward(trainers.MetricLossOnly):
    def forward_and_backward(self):
        self.zero_grad()
        for _ in range(2):
            self.calculate_loss(self.get_batch())
            self.losses["metric_loss"].backward()
        nn.utils.clip_grad_norm_(self.models["trunk"].parameters(), 0.1)
        self.step_optimizers()


class LargestNorms(nn.Module):
    def forward(self, embeddings, labels):
        return embeddings.norm(dim=1).topk(9).indices


class Checkpointed(nn.Sequential):
    def forward(self, rows):
        return checkpoint(super().forward, rows, use_reentrant=False)


class Hierarchical(samplers.HierarchicalSampler, BatchSampler):
    pass


class ByTuples(samplers.TuplesToWeightsSampler):
    def __iter__(self):
        with mock.patch("torch.zeros", partial(torch.zeros, dtype=torch.float32)):  # pml assumes that default
            return super().__iter__()


def with_metric_loss(loss, miner=None, **options):
    return make_trainer(
        loss_funcs={"metric_loss": loss}, mining_funcs={"tuple_miner": miner} if miner else {}, **options
    )


def with_classifier(kind=trainers.TrainWithClassifier, models=(), loss_funcs=(), **options):
    weighted = nn.CrossEntropyLoss(torch.arange(1.0, CLASSES + 1))
    loss_funcs = {"metric_loss": losses.TripletMarginLoss(), "classifier_loss": weighted} | dict(loss_funcs)
    models = {"classifier": nn.Linear(WIDTH, CLASSES)} | dict(models)
    return make_trainer(kind, models, loss_funcs, **options)


def weighted_by_tuples():
    trainer = make_trainer()
    options = {"data_device": CPU, "dataloader_num_workers": 0}
    miner = miners.MultiSimilarityMiner()
    trainer.sampler = ByTuples(trainer.models["trunk"], miner, trainer.dataset, **options)
    return trainer


def with_a_spare_weight():
    trainer = make_trainer(models={"embedder": nn.Linear(8, WIDTH)})
    trainer.models["embedder"].spare = spare = nn.Parameter(torch.randn(3))
    trainer.optimizers["embedder_optimizer"].add_param_group({"params": [spare]})
    return trainer


def with_sparse_gradients():
    dataset = torch.utils.data.TensorDataset(torch.arange(2 * ROWS).view(ROWS, 2) % 17, LABELS)
    trainer = make_trainer(models={"trunk": nn.EmbeddingBag(17, 8, sparse=True)}, dataset=dataset)
    trainer.optimizers["trunk_optimizer"] = torch.optim.SGD(trainer.models["trunk"].parameters(), 0.5)
    return trainer


def centred(samples):
    data, labels = torch.utils.data.default_collate(samples)
    return data - data.mean(0), labels


def convolutional():
    layers = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4, momentum=None), nn.Flatten()
    return make_trainer(models={"trunk": nn.Sequential(*layers)})


TRAINERS = {
    "a fused miner": lambda: with_metric_loss(losses.MultiSimilarityLoss(), miners.MultiSimilarityMiner()),
    "a random miner": lambda: with_metric_loss(
        losses.MarginLoss(learn_beta=True), miners.DistanceWeightedMiner()
    ),
    "class weights": lambda: with_metric_loss(
        losses.ArcFaceLoss(CLASSES, WIDTH, scale=4), miners.BatchHardMiner()
    ),
    "a chunked loss": lambda: with_metric_loss(
        losses.ProxyAnchorLoss(CLASSES, WIDTH), miners.BatchHardMiner()
    ),
    "a queue": lambda: with_metric_loss(losses.CrossBatchMemory(losses.SupConLoss(), WIDTH, 40).float()),
    "a queue with a miner": lambda: with_metric_loss(
        losses.CrossBatchMemory(losses.ContrastiveLoss(), WIDTH, 40, miners.BatchEasyHardMiner())
    ),
    "a classifier with class weights": with_classifier,
    "two streams": lambda: make_trainer(trainers.TwoStreamMetricLoss, dataset=Rows(streams=2)),
    "two streams with a miner": lambda: make_trainer(
        trainers.TwoStreamMetricLoss,
        dataset=Rows(streams=2),
        mining_funcs={"tuple_miner": miners.BatchHardMiner()},
    ),
    "cascaded": lambda: make_trainer(
        trainers.CascadedEmbeddings,
        {"classifier_1": nn.Linear(3, CLASSES)},
        {f"metric_loss_{n}": losses.ContrastiveLoss() for n in range(2)}
        | {"classifier_loss_1": nn.CrossEntropyLoss()},
        mining_funcs={f"tuple_miner_{n}": miners.HDCMiner() for n in range(2)},
        embedding_sizes=[3, 3],
    ),
    "adversarial": lambda: with_classifier(
        trainers.DeepAdversarialMetricLearning,
        {"generator": nn.Linear(24, 8)},
        {"synth_loss": losses.TripletMarginLoss(), "g_adv_loss": losses.TripletMarginLoss()},
        loss_weights=dict.fromkeys(
            ("metric_loss", "classifier_loss", "synth_loss", "g_adv_loss", "g_hard_loss", "g_reg_loss"), 0.5
        ),
        metric_alone_epochs=1,
        g_alone_epochs=1,
        g_triplets_per_anchor=2,
    ),
}
OPTIONS = {
    "a frozen trunk": lambda: make_trainer(freeze_these=["trunk"]),
    "frozen BatchNorm": lambda: make_trainer(freeze_trunk_batchnorm=True),
    "a subset miner": lambda: make_trainer(mining_funcs={"subset_batch_miner": LargestNorms()}),
    "a label hierarchy": lambda: make_trainer(
        dataset=Rows(HIERARCHY + 5),
        label_hierarchy_level=1,
        set_min_label_to_zero=True,
        dataset_labels=HIERARCHY + 5,
    ),
    "its own calculate_loss": lambda: make_trainer(TwoViewsWithMixup),
    "its own calculate_loss and collate_fn": lambda: make_trainer(TwoViewsWithMixup, collate_fn=centred),
    "its own backward": lambda: make_trainer(OwnBackward),
    "a weight without a gradient": with_a_spare_weight,
    "sparse gradients": with_sparse_gradients,
    "convolutions": convolutional,
    "an activation checkpoint": lambda: make_trainer(
        models={"trunk": Checkpointed(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Tanh())}
    ),
}
SAMPLERS = {
    "MPerClass": lambda: make_trainer(
        sampler=samplers.MPerClassSampler(LABELS, 2, 10, 30), batch_size=10, iterations_per_epoch=4
    ),
    "FixedSetOfTriplets": lambda: with_metric_loss(
        losses.NTXentLoss(),
        miners.EmbeddingsAlreadyPackagedAsTriplets(),
        sampler=samplers.FixedSetOfTriplets(LABELS, 12),
        batch_size=9,
    ),
    "Hierarchical": lambda: make_trainer(sampler=Hierarchical(HIERARCHY, 8, 2)),
    "TuplesToWeights": weighted_by_tuples,
    "fewer rows than ranks": lambda: with_classifier(
        sampler=BatchSampler(RandomSampler(range(ROWS)), 29, False)
    ),
    "fewer rows than ranks, in a subclass": lambda: make_trainer(
        TwoViewsWithMixup, sampler=BatchSampler(RandomSampler(range(ROWS)), 29, False)
    ),
}


def with_workers():
    dist.init_process_group("gloo")
    case = RankTestCase()
    case.rank, case.size = dist.get_rank(), dist.get_world_size()
    sampler = BatchSampler(RandomSampler(range(ROWS)), 29, False)
    assert_trains_as_one_process(case, lambda: with_classifier(sampler=sampler, dataloader_num_workers=2))
    print("matches one process")


@slow
class TestTrainers(RankTestCase):
    def assert_all_match(self, builders):
        for _name, build in builders.items():
            assert_trains_as_one_process(self, build, epochs=3)

    @on_ranks(2, 3)
    def test_each_trainer(self):
        self.assert_all_match(TRAINERS)

    @on_ranks(2, 3)
    def test_options_and_subclasses(self):
        self.assert_all_match(OPTIONS)

    @on_ranks(2, 3)
    def test_each_sampler(self):
        self.assert_all_match(SAMPLERS)

    @starts_ranks
    def test_with_loader_workers(self):
        self.assertEqual(launch(with_workers, ranks=3).count("matches one process"), 3)

    @on_ranks(3)
    def test_a_rank_loads_and_embeds_only_its_share_and_the_loss_is_fused(self):
        self.require_peers()
        for kind in (trainers.MetricLossOnly, OwnBackward):
            seen = []
            with quietly_in_float64(0), mock.patch.object(losses.TripletMarginLoss, "compute_loss") as plain:
                trainer = make_trainer(kind, mining_funcs={"tuple_miner": miners.BatchHardMiner()})
                trainer.models["trunk"][0].register_forward_pre_hook(
                    lambda _, x, seen=seen: seen.append(len(x[0]))
                )
                prepare(trainer)
                trainer.train()
            self.assertEqual(set(seen), {len(torch.arange(14).tensor_split(self.size)[self.rank])})
            self.assertEqual((trainer.dataset.loaded, plain.call_count), (sum(seen), 0))

    @on_ranks(2)
    def test_ranks_with_one_seed_draw_their_own_dropout(self):
        self.require_peers()
        masks = []
        with quietly_in_float64(0):
            trunk = nn.Sequential(nn.Linear(WIDTH, 8), nn.Dropout())
            trunk[1].register_forward_hook(lambda *given: masks.append((given[2][:2] == 0).tolist()))
            prepare(
                trainer := with_metric_loss(
                    losses.MarginLoss(), miners.DistanceWeightedMiner(), models={"trunk": trunk}
                )
            )
            trainer.train()
        self.assertEqual(len({str(each) for each in everyones(masks)}), self.size)
        assert_close(everyones(state_of(trainer)), [state_of(trainer)] * self.size, tolerance=0)

    @on_ranks(2)
    def test_a_loss_and_a_miner_that_were_wrapped_already(self):
        def build(wrap_loss, wrap_miner):
            return with_metric_loss(wrap_loss(losses.ContrastiveLoss()), wrap_miner(miners.BatchHardMiner()))

        with quietly_in_float64(0):
            (theirs := build(lambda loss: loss, lambda miner: miner)).train()
        with quietly_in_float64(self.rank):
            prepare(ours := build(dml_dist.DistributedLossWrapper, dml_dist.DistributedMinerWrapper))
            ours.train()
        assert_close(state_of(ours), state_of(theirs))

    @on_ranks(2)
    def test_what_cannot_be_served_is_refused(self):
        self.require_peers()

        class OwnLoader(trainers.MetricLossOnly):
            def initialize_dataloader(self):
                pass

        head = dml_dist.DistributedLossWrapper(losses.ArcFaceLoss(CLASSES, WIDTH), sharded=True)
        for words, part in (
            (
                "plain model",
                make_trainer(models={"trunk": nn.parallel.DistributedDataParallel(nn.Linear(6, 8))}),
            ),
            ("one rank's share", make_trainer(sampler=DistributedSampler(LABELS))),
            ("initialize_dataloader", make_trainer(OwnLoader)),
            ("is sharded", with_metric_loss(head)),
            ("not a Linear", nn.Linear(2, 2)),
        ):
            self.assertRaisesRegex(errors.DmlDistError, words, prepare, part)
        with quietly_in_float64(0):
            layers = nn.Unflatten(1, (1, WIDTH)), nn.InstanceNorm1d(1, track_running_stats=True), nn.Flatten()
            prepare(trainer := make_trainer(models={"trunk": nn.Sequential(*layers, nn.Linear(WIDTH, 8))}))
            self.assertRaisesRegex(
                errors.RankMismatchError, "trunk.1.running_mean .only BatchNorm", trainer.train
            )

    def test_without_a_process_group_nothing_changes(self):
        trainer = make_trainer()
        before = dict(vars(trainer))
        prepare(trainer)
        self.assertEqual(vars(trainer), before)

    def test_the_arguments_of_torch_s_function_for_batch_norm_on_gpus(self):
        names = list(inspect.signature(batch_norm.SyncBatchNorm.forward).parameters)[1:]
        expected = "input weight bias running_mean running_var eps momentum process_group world_size"
        self.assertEqual(names, expected.split())
