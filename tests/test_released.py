"""What a release promised: its signatures, and that its pickles and state dicts load."""

import inspect
import pickle
import pickletools

import torch

import dml_dist
from dml_dist import testing
from tests.helpers import released
from tests.helpers.files import FIXTURES
from tests.helpers.oracle import assert_close, everyones, uneven
from tests.helpers.ranks import RankTestCase, on_ranks, slow

RANKS = "group=None, timeout=None"
OPTIONS = f"backend='auto', {RANKS}"
LABELS = "check_labels=True"
SIGNATURES = {
    "all_gather": f"tensor, *, pad=False, {RANKS}",
    "global_arange": f"count, *, device=None, {RANKS}",
    "all_sum": f"tensor, *, {RANKS}",
    "all_mean": f"rows, *, {RANKS}",
    "Queue": f"memory_size, columns, *, {RANKS}",
    "Queue.enqueue": "self, rows",
    "Queue.reset_queue": "self",
    "testing.assert_trains_as_single_process": (
        "model, batches, *, after_step=None, world_size=2, tolerance=1e-9"
    ),
    "embed": f"encoder, dataset, batch_size=256, *, collate_fn=None, num_workers=0, progress=False, {RANKS}",
    "integrations.pml.prepare": "*parts",
    "DistributedSamplerWrapper": "sampler, batch_size=None, *, seed=0, num_replicas=None, rank=None",
    "DistributedSamplerWrapper.load_state_dict": "self, state",
    "DistributedMPerClassSampler.load_state_dict": "self, state",
    "shuffle_batch": f"tensor, *, {RANKS}",
    "cached_backward": "loss_fn, encoders, inputs, *, chunk_size, split=None, scaler=None",
    "evaluate_retrieval": (
        f"embeddings, labels=None, ref_emb=None, ref_labels=None, *, ids=None, ref_ids=None, "
        "relevance=None, k=(1, 5, 10), normalize=True, metric='dot', skip_own_id=False, cameras=None, "
        f"ref_cameras=None, full_ranking=False, progress=False, {RANKS}"
    ),
    "evaluate_verification": (
        "embeddings, labels, ref_emb=None, ref_labels=None, *, ids=None, ref_ids=None, "
        f"far=(1e-3, 1e-4, 1e-5), normalize=True, progress=False, {RANKS}"
    ),
    "DistributedMPerClassSampler": "labels, m, batch_size, *, seed=0, num_replicas=None, rank=None",
    "DistributedLossWrapper": (
        f"loss, efficient=False, *, miner=None, sharded=False, sample_rate=1.0, num_classes=None, "
        f"{LABELS}, {OPTIONS}"
    ),
    "DistributedLossWrapper.forward": (
        "self, embeddings, labels=None, indices_tuple=None, ref_emb=None, ref_labels=None, enqueue_mask=None"
    ),
    "DistributedMinerWrapper": f"miner, efficient=False, *, {LABELS}, {RANKS}",
    "DistributedMinerWrapper.forward": (
        "self, embeddings=None, labels=None, ref_emb=None, ref_labels=None, *, emb=None"
    ),
    "CrossBatchMemory": (
        f"loss, embedding_size, memory_size=1024, miner=None, *, efficient=True, sharded=False, "
        f"{LABELS}, {OPTIONS}"
    ),
    "CrossBatchMemory.forward": "self, embeddings, labels, indices_tuple=None, enqueue_mask=None",
    "CrossBatchMemory.enqueue": "self, embeddings, labels",
    "CrossBatchMemory.reset_queue": "self",
    "MoCoLoss": (
        "embedding_size, memory_size=65536, temperature=0.07, *, sharded=False, collect_stats=False, "
        f"{OPTIONS}"
    ),
    "MoCoLoss.forward": "self, queries, keys",
    "MoCoLoss.enqueue": "self, keys",
    "TwoTowerLoss": f"loss, efficient=True, *, {LABELS}, {OPTIONS}",
    "TwoTowerLoss.forward": "self, a, b, labels=None, *, temperature=None",
    "cached_loss": "loss_fn, encoders, inputs, *, chunk_size, split=None",
    "gather_state": f"state, *, {RANKS}",
    "AnchorLoss": "function, distance=None",
    "InfoNCELoss": (
        "temperature=0.05, *, symmetric=False, normalize=True, false_negative_margin=None, dims=None, "
        f"embedding_size=None, memory_size=0, collect_stats=False, {LABELS}, {OPTIONS}"
    ),
    "InfoNCELoss.forward": (
        "self, queries, documents, negatives=None, *, ids=None, negative_ids=None, temperature=None"
    ),
    "InfoNCELoss.enqueue": "self, documents, ids=None",
    "InfoNCELoss.reset_queue": "self",
    "MoCoLoss.reset_queue": "self",
    "DistributedMPerClassSampler.set_epoch": "self, epoch",
    "integrations.sentence_transformers.Loss.forward": "self, sentence_features, labels=None",
    "SigLIPLoss": f"*, {LABELS}, {OPTIONS}",
    "SigLIPLoss.forward": "self, a, b, labels=None, *, scale, bias",
    "integrations.sentence_transformers.Loss": (
        "model, loss_fn, *, chunk_size=None, tokens=False, shared=None"
    ),
    "integrations.transformers.prepare": "trainer, *losses",
    "RowLoss": f"function, *, chunk_size=None, pad=(), {RANKS}",
    "RowLoss.forward": "self, rows, references=None, **shared",
    "maxsim": "queries, documents, query_mask=None, document_mask=None",
    "search": (
        "queries, references, k, *, ids=None, ref_ids=None, normalize=True, metric='dot', progress=False, "
        f"{RANKS}"
    ),
    "clip_grad_norm_": f"parameters, max_norm, *, {RANKS}",
    "integrations.open_clip.ClipLoss": (
        "local_loss=False, gather_with_grad=False, cache_labels=False, rank=0, world_size=1, "
        "use_horovod=False"
    ),
    "integrations.open_clip.ClipLoss.forward": (
        "self, image_features, text_features, logit_scale, logit_bias=None, output_dict=False"
    ),
    "integrations.open_clip.SigLipLoss": (
        "cache_labels=False, rank=0, world_size=1, dist_impl=None, chunk_size=0"
    ),
    "integrations.open_clip.SigLipLoss.forward": (
        "self, image_features, text_features, logit_scale, logit_bias, output_dict=False"
    ),
    "testing.assert_matches_single_process": (
        "loss, *, miner=None, world_size=2, efficient=None, embedding_size=None, num_classes=3, batch=None, "
        "tolerance=1e-9"
    ),
}

# Each of these needs an entry in base/migration.py if it is ever moved or renamed.
NAMED_IN_PICKLES = {
    "integrations.open_clip": "ClipLoss SigLipLoss _OfDotProducts",
    "integrations.sentence_transformers.loss": "Loss",
    "integrations.sentence_transformers.their_losses": "TheirLoss",
    "losses.infonce": "InfoNCELoss",
    "losses.moco": "MoCoLoss",
    "losses.row_loss": "RowLoss",
    "losses.siglip": "SigLIPLoss",
    "pml.anchor_loss": "AnchorLoss",
    "pml.memory": "CrossBatchMemory",
    "pml.miner": "DistributedMinerWrapper",
    "pml.two_tower": "TwoTowerLoss",
    "pml.wrapper": "DistributedLossWrapper",
    "queues.pml_names": "PmlStorage",
    "queues.queue": "Queue",
    "queues.sharded_storage": "ShardedStorage",
    "queues.storage": "QueueStorage _Column",
    "sharding.class_weights": "refuse_partial_result",
    "sharding.spec": "ShardSpec",
}


class TestSignatures(RankTestCase):
    def test_every_released_call_still_binds_alike(self):
        for name, text in SIGNATURES.items():
            then = inspect.signature(eval(f"lambda {text}: None")).parameters
            now = inspect.signature(eval(name, vars(dml_dist) | {"testing": testing})).parameters
            positional = [key for key, old in then.items() if old.kind is old.POSITIONAL_OR_KEYWORD]
            self.assertEqual(list(now)[: len(positional)], positional, name)
            for key, old in then.items():
                self.assertEqual(now[key].kind, old.kind, (name, key))
                if old.default is not old.empty:
                    self.assertEqual(now[key].default, old.default, (name, key))
            for key in now.keys() - then.keys():
                self.assertIsNot(now[key].default, now[key].empty, (name, key))


@slow
class TestSavedModules(RankTestCase):
    @on_ranks(1, 2)
    def test_pickles_and_state_dicts_take_the_step_that_the_release_took(self):
        counts = uneven(6, self.size)
        own = slice(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))
        for name, saved in released.fixtures():
            unpickled = released.from_bytes(saved["pickle"])
            built = released.build()[name]
            built.load_state_dict(saved["state"])
            self.assertEqual(repr(unpickled), repr(built), name)
            for module in (unpickled, built):
                assert_close(
                    everyones(dml_dist.gather_state(module.state_dict()))[0], saved["state"], tolerance=0
                )
                self.assertEqual("evaluation=" in repr(module), "theirs" not in name and name != "columns")
                found, expected = released.step(name, module, 2, own), saved["next"]
                if name != "miner":
                    assert_close(found, [expected[0], self.size * expected[1][own]])
                elif self.rank == 0:  # whose numbering is the global one
                    assert_close(found, [part[own] for part in expected])
                module.load_state_dict(saved["state"])
                assert_close(
                    everyones(dml_dist.gather_state(module.state_dict()))[0], saved["state"], tolerance=0
                )

    @on_ranks(2)
    def test_each_rank_s_own_shards_take_the_step_that_the_release_took(self):
        if self.size != 2:
            self.skipTest("they were saved on 2 ranks")
        for file in FIXTURES.glob("shards_*.pt"):
            for name, saved in torch.load(file, weights_only=True)[self.rank].items():
                built = released.build()[name]
                built.load_state_dict(released.from_bytes(saved["state"], weights_only=True))
                for module in (released.from_bytes(saved["pickle"]), built):
                    found = released.step(name, module, 2, released.own_rows(self.rank))
                    assert_close(found, saved["next"])
                if "trained" in saved:
                    optimizer = torch.optim.Adam(built.parameters(), 0.1)
                    states = released.from_bytes(saved["in training"], weights_only=True)
                    built.load_state_dict(states[0]), optimizer.load_state_dict(states[1])
                    weights = released.train(built, optimizer, released.own_rows(self.rank))
                    assert_close(weights, saved["trained"], file.name)

    @on_ranks(2)
    def test_pickles_with_a_group_or_from_a_prepared_trainer(self):
        if self.size != 2:
            self.skipTest("they were saved on 2 ranks")
        for file in FIXTURES.glob("attached_*.pt"):
            for name, saved in torch.load(file, weights_only=True)[self.rank].items():
                module, own = released.from_bytes(saved["pickle"]), released.own_rows(self.rank)
                if "group" in name:
                    with self.assertRaisesRegex(dml_dist.errors.InputError, "assign its `.group`"):
                        released.step(name, module, 1, own)
                    module.group = torch.distributed.new_group()
                assert_close(released.step(name, module, 1, own), saved["next"])
                module.load_state_dict(module.state_dict())

    @on_ranks(2)
    def test_new_pickles_name_no_hook_and_only_known_places(self):
        named, own = set(), slice(self.rank, None, self.size)
        old = [(name, released.from_bytes(saved["pickle"])) for name, saved in released.fixtures()]
        for name, module in (*released.build().items(), *old):
            released.step(name, module, 0, own)
            operations = pickletools.genops(pickle.dumps(module, protocol=2))
            named |= {argument for operation, argument, _ in operations if operation.name == "GLOBAL"}
        known = {
            f"dml_dist.{file} {name}" for file, names in NAMED_IN_PICKLES.items() for name in names.split()
        }
        self.assertEqual({name for name in named if name.startswith("dml_dist")}, known)

    def test_the_source_of_every_public_class_can_be_shown(self):
        for kind in (*vars(dml_dist).values(), dml_dist.integrations.sentence_transformers.Loss):
            if inspect.isclass(kind):
                self.assertIn(f"class {kind.__name__}(", inspect.getsource(kind))

    def test_a_pickled_sampler_draws_what_the_release_drew(self):
        for file in FIXTURES.glob("sampler_*.pt"):
            saved, built = torch.load(file, weights_only=True), released.sampler()
            built.set_epoch(2)
            self.assertEqual([list(released.from_bytes(saved["pickle"])), list(built)], [saved["next"]] * 2)

    def test_a_sampler_goes_on_from_the_middle_of_an_epoch(self):
        for file in FIXTURES.glob("mid_epoch_*.pt"):
            for name, saved in torch.load(file, weights_only=True).items():
                built, unpickled = released.resumable_samplers()[name], released.from_bytes(saved["pickle"])
                built.load_state_dict(saved["state"])
                self.assertEqual(list(built), saved["rest"])
                self.assertEqual(unpickled.state_dict(), saved["state"])
                self.assertEqual(list(unpickled), saved["taken"] + saved["rest"])
