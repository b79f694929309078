"""Calls that pml's users make, which must give pml's single-process result."""

import copy
import itertools
import warnings

import torch
from pytorch_metric_learning import losses, reducers
from torch import nn

from dml_dist import CrossBatchMemory, DistributedLossWrapper, DistributedMinerWrapper, errors
from tests.helpers.oracle import WIDTH, assert_same_step, assert_wraps, everyones, labelled, layouts, sharded
from tests.helpers.queues import queues
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow
from tests.helpers.shards import assert_same_head_step
from tests.helpers.zoo import OwnStep, batch_for, exported, heads, make_loss, make_miner


def with_miner(loss, miner):
    return lambda **batch: loss(**batch, indices_tuple=miner(**batch))


class TestUsualCalls(RankTestCase):
    @slow
    @on_ranks(2, 3)
    def test_a_queue_that_is_given_a_wrapped_miner_s_tuples(self):
        cases = (losses.ContrastiveLoss(), "PairMarginMiner"), (losses.TripletMarginLoss(), "BatchHardMiner")
        for (loss, name), efficient, kind in itertools.product(
            cases, (False, True), (CrossBatchMemory, losses.CrossBatchMemory, OwnStep)
        ):
            theirs, miner = queues(loss, 40)[1], make_miner(name)
            ours = DistributedLossWrapper(kind(loss, WIDTH, 40), efficient).to(DEVICE, torch.float64)
            calls = {
                "call_ours": with_miner(ours, DistributedMinerWrapper(miner, efficient)),
                "call_theirs": with_miner(theirs, miner),
            }
            for step, counts in enumerate(layouts(18, self.size)):
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "A queue was given")
                    assert_same_step(self, ours, theirs, labelled(seed=step), counts, **calls)

    @on_ranks(2)
    def test_slots_that_are_given_to_a_queue_with_its_own_step(self):
        theirs = queues(losses.TripletMarginLoss(), 40)[1]
        ours = DistributedLossWrapper(OwnStep(theirs.loss, WIDTH, 40)).to(DEVICE, torch.float64)
        anchors = torch.tensor([18 - len(sharded(self, labelled())["labels"])], device=DEVICE)
        mine = [[0], [1], [2]] if self.rank == self.size - 1 else [[], [], []]
        whole = (torch.tensor(everyones(anchors.item())[-1:]).to(DEVICE), anchors * 0 + 1, anchors * 0 + 2)
        assert_same_step(
            self,
            ours,
            theirs,
            labelled(),
            call_ours=lambda **batch: ours(**batch, indices_tuple=mine),
            call_theirs=lambda **batch: theirs(**batch, indices_tuple=whole),
        )

    @on_ranks(2)
    def test_a_wrapped_miner_wherever_a_miner_goes(self):
        loss, miner = losses.ContrastiveLoss(), make_miner("PairMarginMiner")
        for efficient in (False, True):
            wrapped = DistributedMinerWrapper(miner, efficient)
            queue, several = (
                losses.CrossBatchMemory(loss, WIDTH, 30, miner),
                losses.MultipleLosses([loss], [miner]),
            )
            for ours, theirs in (
                (DistributedLossWrapper(losses.CrossBatchMemory(loss, WIDTH, 30, wrapped), efficient), queue),
                (CrossBatchMemory(loss, WIDTH, 30, wrapped, efficient=efficient), queue),
                (DistributedLossWrapper(loss, efficient, miner=wrapped), several),
                (DistributedLossWrapper(losses.MultipleLosses([loss], [wrapped]), efficient), several),
            ):
                ours, theirs = (copy.deepcopy(each).to(DEVICE, torch.float64) for each in (ours, theirs))
                for step in range(2):
                    assert_same_step(self, ours, theirs, labelled(seed=step))

    @on_ranks(2)
    def test_vicreg_takes_its_second_view_second(self):
        ours = DistributedLossWrapper(losses.VICRegLoss())
        assert_same_step(
            self, ours, ours.loss, batch_for("VICRegLoss"), call_ours=lambda **batch: ours(*batch.values())
        )

    @slow
    @on_ranks(2)
    def test_whole_numbers_as_float_labels(self):
        def with_floats(loss):
            return lambda embeddings, labels: loss(embeddings, labels.float())

        by_class = [
            losses.MarginLoss(num_classes=3, learn_beta=True),
            losses.SupConLoss(reducer=reducers.ClassWeightedReducer(torch.tensor([1.0, 2, 3]))),
        ]
        labelled_losses = [make_loss(name) for name in exported(losses) if "labels" in batch_for(name)]
        for theirs, efficient in itertools.product((*by_class, *labelled_losses), (False, True)):
            theirs = copy.deepcopy(theirs).to(DEVICE, torch.float64)
            ours = DistributedLossWrapper(copy.deepcopy(theirs), efficient)
            assert_same_step(self, ours, theirs, labelled(), call_ours=with_floats(ours))
        head, whole = heads()
        batch = labelled()
        floats = batch | {"labels": batch["labels"].double()}
        assert_same_head_step(
            self, head, whole, floats, call_theirs=lambda embeddings, labels: whole(embeddings, labels.long())
        )
        rows, labels = sharded(self, batch).values()
        self.assertRaisesRegex(errors.InputError, "ArcFaceLoss takes whole labels", head, rows, labels + 0.5)

    @on_ranks(2)
    def test_a_weight_init_func_is_no_replaced_method(self):
        ours, theirs = heads(weight_init_func=nn.init.xavier_normal_)
        assert_same_head_step(self, ours, theirs, labelled())
        assert_wraps(self, theirs, labelled(), modes=[True], backend="pml")
        self.assertIn("blockwise", repr(DistributedLossWrapper(theirs, True)))
