"""The snippets of the docs, as they are written."""

import types

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses, miners
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel

import dml_dist
from dml_dist.fused import backends
from dml_dist.fused.masks import AllNegative, PairType
from dml_dist.fused.pairs import Pairs
from dml_dist.fused.score import DOT
from dml_dist.fused.score_matrix import ScoreMatrix
from tests.helpers.formulas import by_hand, number, plain_infonce, plain_siglip
from tests.helpers.launching import launch, launch_with_folder
from tests.helpers.models import assert_same_gradients, encoder
from tests.helpers.oracle import (
    WIDTH,
    assert_close,
    clustered,
    everyones,
    labelled,
    leaves,
    randint,
    randn,
    shard,
    sharded,
    tiny_blocks,
)
from tests.helpers.queues import PlainMoCo
from tests.helpers.ranks import DEVICE, RankTestCase, on_ranks, slow, starts_ranks
from tests.helpers.recipes import run
from tests.helpers.trainers import Embedder, settings, texts, tiny_model
from tests.helpers.zoo import heads


def sharded_head_under_lightning(folder):
    import lightning

    faces, found = run("sharding", "class Faces", lightning=lightning).Faces, []
    torch.set_default_dtype(torch.float64)
    batches = [tuple(labelled(seed=seed).values()) for seed in range(2)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet["use_distributed_sampler"] = False
    for epochs in (1, 2):  # the first model is built before the process group, and the second after
        model = faces(encoder(seed=epochs), 5, WIDTH)
        found = found or [model.heads[0].loss.W.detach().clone()]
        trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=epochs, **quiet)
        own = [[part.tensor_split(2)[trainer.global_rank] for part in batch] for batch in batches]
        trainer.fit(
            model, torch.utils.data.DataLoader(own, None), ckpt_path=f"{folder}/saved" if epochs > 1 else None
        )
        trainer.save_checkpoint(f"{folder}/saved")
    reference, head = encoder(seed=1), losses.ArcFaceLoss(5, WIDTH)
    head.W.data = found[0]
    optimizer = torch.optim.Adam([*reference.parameters(), head.W])
    for rows, labels in batches * 2:
        optimizer.zero_grad()
        head(reference(rows), labels).backward()
        optimizer.step()
    assert_close(
        [*model.parameters(), torch.load(f"{folder}/saved")["head"]["loss.W"]],
        [*reference.parameters(), head.W],
    )
    print("matches one process")


def under_the_trainers(folder):
    import sentence_transformers as st
    from datasets import Dataset
    from transformers import Trainer, TrainingArguments

    args = st.SentenceTransformerTrainingArguments(**settings(folder))
    dataset, model = Dataset.from_dict({"query": texts(8, 0), "document": texts(8, 1)}), tiny_model(folder)
    before = [weight.clone() for weight in model.parameters()]
    run(
        "frameworks",
        "import Loss",
        model=model,
        args=args,
        dataset=dataset,
        SentenceTransformerTrainer=st.SentenceTransformerTrainer,
    )
    assert not all(map(torch.equal, before, model.parameters()))
    dataset = [{"rows": row, "labels": label} for row, label in zip(*labelled(8).values(), strict=True)]
    loss_fn = dml_dist.CrossBatchMemory(losses.SupConLoss(), WIDTH)
    best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    names = {"args": TrainingArguments(**settings(folder, **best)), "dataset": dataset, "validation": dataset}
    made = run("frameworks", "import prepare", model=Unlabelled(), loss_fn=loss_fn, Trainer=Trainer, **names)
    assert made.trainer.state.best_metric > 0
    print(f"enqueued {loss_fn.queue_idx}")


class Unlabelled(Embedder):
    def forward(self, rows):
        return super().forward(rows)


def moco_under_lightning():
    import lightning

    model = run("moco", "class MoCo", lightning=lightning).MoCo(encoder(), WIDTH).double()
    batches = [[randn(8, WIDTH, seed=seed + view) for view in (0, 9)] for seed in range(6)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet["use_distributed_sampler"] = False
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=1, accumulate_grad_batches=2, **quiet
    )
    own = [[view.tensor_split(2)[trainer.global_rank] for view in views] for views in batches]
    trainer.fit(model, torch.utils.data.DataLoader(own, None))
    queries, keys, loss = encoder(), encoder().requires_grad_(False), PlainMoCo(99, 0.07)
    for step in range(3):
        mean = sum(loss(queries(first), keys(second)) for first, second in batches[2 * step :][:2]) / 2
        gradients = torch.autograd.grad(mean, list(queries.parameters()))
        for weight, gradient, key in zip(queries.parameters(), gradients, keys.parameters(), strict=True):
            weight.data -= 0.03 * gradient
            key.lerp_(weight.data, 0.001 if step else 1)
    assert_close(model.encoder.state_dict(), queries.state_dict())
    assert_close(model.key_encoder.module.state_dict(), keys.state_dict())
    print("matches one process")


class TestRecipes(RankTestCase):
    @on_ranks(2)
    def test_adding_a_loss(self):
        ours, margins = run("architecture", "class Repel").RepelLoss(), [number(0.1), number(0.1)]
        whole, own = leaves(labelled()), leaves(sharded(self, labelled()))
        rows, labels = normalize(whole["embeddings"]), whole["labels"]
        expected, actual = (
            (rows @ rows.T - margins[0])[labels[:, None] != labels].relu().mean(),
            ours(*own.values(), margins[1]),
        )
        expected.backward(), actual.backward()
        self.assertIn("[Repel: blockwise]", repr(ours))
        assert_close([actual, margins[1].grad], [expected, margins[0].grad])
        assert_close(own["embeddings"].grad, self.size * shard(self, whole["embeddings"].grad))

    def test_adding_a_reduction(self):
        reduction, rows = (
            run("architecture", "class SquaredHinge").SquaredHinge(PairType.NEGATIVES),
            randn(18, WIDTH).requires_grad_(),
        )
        with tiny_blocks():
            (found,) = Pairs(ScoreMatrix(rows, rows + 1, DOT, AllNegative()), backends.in_pytorch).reduce(
                reduction
            )
        values = found.value.sum(), (rows @ (rows + 1).T).relu().square().sum()
        assert_close(*([value, *torch.autograd.grad(value, rows)] for value in values))

    @on_ranks(2)
    def test_losses_and_metrics(self):
        batch, (a, b, c) = labelled(), (randn(18, WIDTH, seed=seed) for seed in range(3))
        made = run("row-loss", "def soft_nearest")
        expected = by_hand(
            made.soft_nearest, *batch.values(), *batch.values(), torch.arange(18, device=DEVICE)
        )
        assert_close(
            [loss(**sharded(self, batch)) for loss in (made.loss_fn, made.queue.double())], [expected] * 2
        )

        model = types.SimpleNamespace(logit_scale=number(2.0), logit_bias=number(-3.0))
        made = run(
            "two-towers",
            "SigLIPLoss",
            model=model,
            image_embeddings=shard(self, a),
            text_embeddings=shard(self, b),
        )
        assert_close(made.loss, plain_siglip(a, b, None, model.logit_scale.exp(), model.logit_bias))

        rows = dict(
            zip(("queries", "documents", "negatives"), (shard(self, each) for each in (a, b, c)), strict=True)
        )
        words, places = texts(18, 0), shard(self, torch.arange(18)).tolist()
        named = {"document_texts": [words[i] for i in places], "negative_texts": [words[~i] for i in places]}
        expected = plain_infonce(a, b, c, words, words[::-1], 0.05, false_negative_margin=0.1, dims=(6, 3))
        assert_close(run("text-retrieval", "InfoNCELoss", **rows, **named).loss, expected)
        self.assertEqual(
            run("retrieval", "relevance", queries=a[:2], documents=a[:2]).metrics["ndcg_at_5"], 1
        )

    @on_ranks(2)
    def test_simclr_and_two_streams(self):
        (a, labels), b, model = labelled(12).values(), randn(12, WIDTH, seed=1), encoder()
        own = shard(self, a), shard(self, b)
        made = run("migration", "simclr", encoder=model, first_view=own[0], second_view=own[1])
        assert_close(made.loss, losses.NTXentLoss(0.1)(model(torch.cat([a, b])), torch.arange(12).repeat(2)))

        ddp, theirs = DistributedDataParallel(model), encoder()
        made = run(
            "migration", "two_stream", encoder=ddp, anchors=own[0], others=own[1], labels=shard(self, labels)
        )
        anchors, *others = miners.BatchHardMiner()(theirs(a), labels, theirs(b), labels.clone())
        tuples = anchors, *(part + len(a) for part in others)  # as pml's trainer has it in one process
        made.loss.backward()
        losses.TripletMarginLoss()(theirs(torch.cat([a, b])), labels.repeat(2), tuples).backward()
        assert_same_gradients(model, theirs)

    @on_ranks(2)
    def test_clip_and_a_row_loss(self):
        a, b, partners = randn(18, WIDTH), randn(18, WIDTH, seed=1), torch.arange(18, device=DEVICE)
        local_a, local_b, logits = shard(self, a), shard(self, b), normalize(a) @ normalize(b).T
        towers = dict.fromkeys(("image_encoder", "text_encoder"), torch.nn.Identity())
        model = types.SimpleNamespace(logit_scale=number(2.0))
        learned = run("two-towers", "Parameter", images=local_a, texts=local_b, **towers)
        given = run("two-towers", "-model", model=model, image_embeddings=local_a, text_embeddings=local_b)
        for made, scale in ((learned, 1 / learned.temperature.double()), (given, model.logit_scale.exp())):
            assert_close(
                made.loss, sum(cross_entropy(scale * each, partners) for each in (logits, logits.T)) / 2
            )
        made = run("row-loss", "def infonce", queries=local_a, documents=local_b)
        assert_close(made.loss, cross_entropy(20 * a @ b.T, partners))

    @on_ranks(2)
    def test_the_moco_loop(self):
        ours, theirs, keys = (torch.nn.Linear(WIDTH, 128).to(DEVICE) for _ in range(3))
        for other in (theirs, keys):
            other.load_state_dict(ours.state_dict())
        batches = [[randn(8, WIDTH, seed=seed + view).float() for view in (0, 9)] for seed in range(3)]
        loader = [[shard(self, view) for view in views] for views in batches]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, theirs)]
        run(
            "moco", "in loader", encoder=DistributedDataParallel(ours), loader=loader, optimizer=optimizers[0]
        )
        loss = PlainMoCo(99, 0.07, 128)
        for step, (first, second) in enumerate(batches):
            optimizers[1].zero_grad()
            loss(theirs(first), keys(second).detach()).backward()
            optimizers[1].step()
            for key, weight in zip(keys.parameters(), theirs.parameters(), strict=True):
                key.data.lerp_(weight.data, 0.001 if step else 1)
        assert_close(ours.state_dict(), theirs.state_dict(), tolerance=1e-5)  # the recipe's queue is float32

    @on_ranks(2)
    def test_cross_batch_memory_after_a_warm_up(self):
        made, loss = run("moco", "def xbm_loss"), losses.ContrastiveLoss()
        made.memory.to(DEVICE, torch.float64)
        memory = losses.CrossBatchMemory(loss, 128, 16384).to(DEVICE, torch.float64)
        for step in range(998, 1003):
            batch = labelled(seed=step, width=128)
            whole, own = leaves(batch), leaves(sharded(self, batch))
            expected, actual = (
                loss(**whole) + (memory(**whole) if step >= 1000 else 0),
                made.xbm_loss(**own, step=step),
            )
            (expected + actual).backward()
            assert_close(actual, expected)
            assert_close(own["embeddings"].grad, self.size * shard(self, whole["embeddings"].grad))

    @on_ranks(2)
    def test_moco_v3(self):
        views, ours, theirs, keys = (
            [randn(9, WIDTH, seed=seed) for seed in (0, 1)],
            encoder(),
            encoder(),
            encoder(seed=5),
        )
        own = {"first_view": shard(self, views[0]), "second_view": shard(self, views[1])}
        made = run("moco", "first_keys", encoder=DistributedDataParallel(ours), key_encoder=keys, **own)
        logits = [normalize(theirs(a)) @ normalize(keys(b)).detach().T / 0.2 for a, b in (views, views[::-1])]
        expected = sum(0.4 * cross_entropy(each, torch.arange(9, device=DEVICE)) for each in logits)
        (made.loss + expected).backward()
        assert_close(made.loss, expected)
        assert_same_gradients(ours, theirs)

    @on_ranks(2)
    def test_eer_and_min_dcf(self):
        (rows, labels), first, second = clustered(60, 6, 1.0).values(), randint(60, 300), randint(60, 300, 1)
        first, second = first[first < second], second[first < second]
        is_target, scores = (
            labels[first] == labels[second],
            (normalize(rows) @ normalize(rows).T)[first, second],
        )
        accepted = scores >= torch.cat([scores, scores[:1] + 9]).sort().values[:, None]  # at each threshold
        misses, false_accepts = (
            (~accepted[:, is_target]).double().mean(1),
            accepted[:, ~is_target].double().mean(1),
        )
        found = run("retrieval", "def eer").eer_and_min_dcf(shard(self, rows), first, second, is_target.cpu())
        # The curve is a staircase, so the two rates cross at the corner where the larger one is least.
        expected = (
            torch.maximum(misses, false_accepts).min(),
            (0.01 * misses + 0.99 * false_accepts).min() / 0.01,
        )
        assert_close([*map(float, found)], [*map(float, expected)])
        self.assertTrue(0 < found[0] < 0.5 and 0 < found[1] < 1)

    @on_ranks(2)
    def test_open_set_identification(self):
        (probes, labels), (gallery, enrolled) = (
            clustered(90, 9, 0.7).values(),
            clustered(12, 9, 0.7, 1).values(),
        )
        gallery, enrolled = gallery[enrolled < 5], enrolled[enrolled < 5]
        scores, nearest = (normalize(probes) @ normalize(gallery).T).max(1)
        rate = run("retrieval", "def identification").identification_rate
        for fpir in (0.01, 0.11, 0.52):
            threshold = scores[labels >= 5].sort(descending=True).values[int(fpir * 40)]
            expected = ((scores > threshold) & (enrolled[nearest] == labels))[labels < 5].double().mean()
            found = rate(*(shard(self, each) for each in (probes, labels, gallery, enrolled)), fpir)
            assert_close(float(found), float(expected))
        self.assertTrue(0 < found < 1)

    @on_ranks(2)
    def test_rows_without_a_label(self):
        (rows, labels), loss = labelled().values(), losses.SupConLoss()
        labels[:8] = -1  # all of the first rank's
        own = {"embeddings": rows, "labels": labels, "indices": torch.arange(18, device=DEVICE)}
        made = run(
            "row-loss", "as_negatives", loss_fn=dml_dist.DistributedLossWrapper(loss), **sharded(self, own)
        )
        assert_close(made.without_them, loss(rows[8:], labels[8:]))
        assert_close(
            made.as_negatives, loss(rows, torch.cat([torch.arange(10, 18, device=DEVICE), labels[8:]]))
        )

    @slow
    @on_ranks(2)
    def test_metrics_and_sharded_modules(self):
        labels = torch.arange(60, device=DEVICE) % 6
        rows = {"embeddings": shard(self, 9 * randn(6, WIDTH)[labels] + randn(60, WIDTH, seed=1) / 9)}
        rows |= {"labels": shard(self, labels), "ids": shard(self, torch.arange(60))}
        self.assertEqual(run("retrieval", "ids=ids", **rows).metrics["r_precision"], 1)
        self.assertEqual(run("retrieval", "evaluate_verification", **rows).tar, 1)
        made = run("sharding", "2**20")
        self.assertEqual(sum(everyones(made.head.loss.W.shape[1])), 200_000)
        self.assertEqual((made.queue.memory_size, made.queue.queue.columns["rows"].numel()), (2**20, 0))

    @slow
    @on_ranks(2)
    def test_checking_a_model_and_a_subclass(self):
        self.require_peers()
        run("row-loss", "SquaredContrastive", __name__="__main__")
        made = run("testing", "class Model", __name__="__main__")
        model = made.Model()
        model.encoder[1] = torch.nn.BatchNorm1d(8)
        with self.assertRaisesRegex(AssertionError, "step 1, ranks 0, 1.*: the loss is off by"):
            made.assert_trains_as_single_process(model, made.batches)

    @starts_ranks
    def test_moco_under_lightning(self):
        self.assertEqual(launch(moco_under_lightning).count("matches one process"), 2)

    @on_ranks(2)
    def test_gradient_caching(self):
        ours, theirs, batch, loss_fn = (
            encoder(),
            encoder(),
            labelled(),
            dml_dist.DistributedLossWrapper(losses.SupConLoss()),
        )
        images, labels = sharded(self, batch).values()
        run(
            "gradient-caching",
            "cached_loss",
            encoder=DistributedDataParallel(ours),
            images=images,
            labels=labels,
            loss_fn=loss_fn,
        )
        loss_fn.loss(theirs(batch["embeddings"]), batch["labels"]).backward()
        assert_same_gradients(ours, theirs)

    @on_ranks(2)
    def test_clipping_and_scaling_with_a_sharded_head(self):
        (head, whole), ours, theirs, batch = (
            heads(),
            DistributedDataParallel(encoder()),
            encoder(),
            labelled(),
        )
        rows, labels = sharded(self, batch).values()
        head(ours(rows), labels).backward(), whole(theirs(batch["embeddings"]), batch["labels"]).backward()
        run("sharding", "norm = ", head=head, encoder=ours, max_norm=0.1)
        torch.nn.utils.clip_grad_norm_([*theirs.parameters(), whole.W], 0.1)
        assert_same_gradients(ours, theirs)
        assert_close(head.loss.W.grad, whole.W.grad.tensor_split(self.size, 1)[self.rank])

        scaler, optimizer = (
            ShardedGradScaler(DEVICE.type, 16),
            torch.optim.SGD(head.float().parameters(), 0.1),
        )
        scaler.scale(head(rows.float(), labels)).backward()
        head.loss.W.grad[0, 0] /= self.rank
        scaler.step(optimizer), scaler.update()
        self.assertEqual(everyones(scaler.get_scale()), [8] * self.size)

    @slow
    @on_ranks(2)
    def test_under_fsdp2_and_torch_compile(self):
        a, b, loss = randn(9, WIDTH), randn(9, WIDTH, seed=1), dml_dist.InfoNCELoss(symmetric=True)
        theirs = encoder()
        plain_infonce(theirs(a), theirs(b), a[:0], [None] * 9, [], 0.05, symmetric=True).backward()
        shards = fully_shard(encoder(), mesh=init_device_mesh(DEVICE.type, (self.size,)))
        loss(shards(shard(self, a)), shards(shard(self, b))).backward()
        assert_close(
            [w.grad.full_tensor() for w in shards.parameters()], [w.grad for w in theirs.parameters()]
        )
        compiled = torch.compile(DistributedDataParallel(encoder()), backend="aot_eager")
        step = torch.compile(lambda x, y: loss(compiled(x), compiled(y)), backend="aot_eager")
        for call in (step, lambda x, y: dml_dist.cached_loss(loss, compiled, [x, y], chunk_size=2)):
            compiled.zero_grad()
            call(shard(self, a), shard(self, b)).backward()
            assert_same_gradients(compiled, theirs)
        dist.barrier()

    @starts_ranks
    def test_a_sharded_head_under_lightning(self):
        self.assertEqual(launch_with_folder(sharded_head_under_lightning).count("matches one process"), 2)

    @starts_ranks
    def test_the_trainers(self):
        self.assertEqual(launch_with_folder(under_the_trainers).count("enqueued 8"), 2)
