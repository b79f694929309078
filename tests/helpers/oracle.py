"""Global batches, their shards, and the comparison with unmodified pml in one process."""

import contextlib
import copy
import itertools
import random
import warnings
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings

import dml_dist
from dml_dist.base import chunked as by_rows
from dml_dist.fused.tiled import positives, tiles
from tests.helpers.ranks import DEVICE

WIDTH = 6


def randn(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(
        DEVICE, dtype
    )


def randint(high, rows, seed=0):
    return torch.randint(high, (rows,), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def labelled(rows=18, classes=3, seed=0, width=WIDTH):
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    return {"embeddings": randn(rows, width, seed=seed), "labels": order % classes}


def with_references(batch, rows=14, classes=4, seed=1):
    references = labelled(rows, classes, seed, batch["embeddings"].shape[1])
    return batch | {"ref_emb": references["embeddings"], "ref_labels": references["labels"]}


def uneven(rows, size):
    """Row counts that grow with the rank."""
    edges = [rows * edge * (edge + 1) // (size * (size + 1)) for edge in range(size + 1)]
    return [stop - start for start, stop in itertools.pairwise(edges)]


def layouts(rows, size):
    """Uneven shards; then one row on the first rank; then no row on the first and one on the last."""
    if size == 1:
        return [[rows]]
    last_has_one = [0, *uneven(rows - 1, size - 2), 1] if size > 2 else [0, rows]
    return [uneven(rows, size), [1, *uneven(rows - 1, size - 1)], last_has_one]


def shard(case, tensor, counts=None):
    return tensor.split(counts or uneven(len(tensor), case.size))[case.rank]


def sharded(case, batch, counts=None):
    """References are split the other way round, unless they are aligned with the embeddings."""
    counts = counts or uneven(len(batch["embeddings"]), case.size)
    return {
        name: shard(
            case, tensor, counts if len(tensor) == sum(counts) else uneven(len(tensor), case.size)[::-1]
        )
        for name, tensor in batch.items()
    }


def leaves(batch):
    return {
        k: v.detach().clone().requires_grad_() if k in ("embeddings", "ref_emb") else v
        for k, v in batch.items()
    }


def grad(tensor):
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def assert_close(actual, expected, what="", tolerance=1e-9):
    torch.testing.assert_close(
        actual,
        expected,
        rtol=tolerance,
        atol=tolerance,
        check_dtype=False,
        msg=lambda text: f"{what}: {text}",
    )


def assert_same_step(case, ours, theirs, batch, counts=None, *, call_ours=None, call_theirs=None):
    """One forward and backward: `ours` on this rank's shard against `theirs` on the whole batch."""
    whole, own = leaves(batch), leaves(sharded(case, batch, counts))
    ours.zero_grad(), theirs.zero_grad()
    torch.manual_seed(7)
    expected = (call_theirs or theirs)(**whole)
    torch.manual_seed(7 + case.rank)  # a random draw must be rank 0's
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dml_dist.errors.WholeBatchWarning)
        actual = (call_ours or ours)(**own)
    (3 * expected).backward()
    (3 * actual).backward()
    assert_close(actual.detach(), expected.detach(), "value")
    rows = {name: grad(tensor) for name, tensor in whole.items() if tensor.requires_grad}
    for name, gradient in sharded(case, rows, counts).items():
        assert_close(own[name].grad, case.size * gradient, f"gradient of {name}")
    for mine, (name, weight) in zip(ours.parameters(), theirs.named_parameters(), strict=True):
        assert_close(mine.grad, grad(weight), f"gradient of {name}")
    return expected.detach()


def assert_wraps(case, loss, batch, counts=None, *, miner=None, modes=(False, True), **options):
    for efficient in modes:
        theirs = copy.deepcopy(loss).to(DEVICE, torch.float64)
        ours = dml_dist.DistributedLossWrapper(copy.deepcopy(theirs), efficient, **options)
        calls = {}
        if miner is not None:
            our_miner = dml_dist.DistributedMinerWrapper(copy.deepcopy(miner), efficient)
            calls["call_ours"] = lambda loss=ours, miner=our_miner, **b: loss(**b, indices_tuple=miner(**b))
            calls["call_theirs"] = lambda loss=theirs, **b: loss(**b, indices_tuple=miner(**b))
        expected = assert_same_step(case, ours, theirs, batch, counts, **calls)
    return expected


@contextlib.contextmanager
def tiny_blocks(cells=40, kept_cells=0, indexed=False, tile=None):
    """Make a batch of a few rows span several chunks and tiles, with positives masked or `indexed`."""
    limits = tiles.Limits(rows=5, columns=7, numel=400 if indexed else 35, saved_weights=kept_cells, dense=0)
    limits = limits if tile is None else limits._replace(rows=tile, columns=tile, numel=tile * tile)
    with (
        mock.patch.multiple(by_rows, CPU_CHUNK_SIZE=cells, GPU_CHUNK_SIZE=cells),
        mock.patch.multiple(tiles, CPU_LIMITS=limits, GPU_LIMITS=limits),
        mock.patch.object(positives, "INDEXED_SHARE", 1 if indexed else 1000),
    ):
        yield


def seeded(loss, seed):
    """`loss`, with Python's and NumPy's generators seeded before each call."""

    def call(**batch):
        random.seed(seed), np.random.seed(seed)
        return loss(**batch)

    return call


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def for_all(case, strategy, check, examples):
    """Rank 0 runs Hypothesis, seeded, and hands each example to the other ranks."""

    def share(example=None):
        box = [example]
        dist.broadcast_object_list(box)
        return box[0]

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def drive(example):
        if not failures:  # Hypothesis would replay a failure, which the other ranks cannot follow
            try:
                run(share(example))
            except Exception as error:
                failures.append(error)

    def run(example):
        try:
            check(example)
        except Exception as error:
            raise AssertionError(f"for the example {example}: {error}") from error

    failures = []
    if case.rank == 0:
        drive()
        if failures:
            raise failures[0]
        share()
    else:
        while (example := share()) is not None:
            run(example)


def clustered(rows, classes, spread, seed=0, width=6):
    batch = labelled(rows, classes, seed, width)
    return batch | {
        "embeddings": randn(classes, width, seed=99)[batch["labels"]] + spread * batch["embeddings"]
    }


def as_lists(indices, anchor_ids=None, ref_ids=None):
    """Sorted lists of tuples, with each index replaced by its id."""
    groups = [indices] if len(indices) == 3 else [indices[:2], indices[2:]]
    return [
        sorted(
            (anchor_ids[a], *(ref_ids[o] for o in others)) if anchor_ids else (a, *others)
            for a, *others in zip(*(part.tolist() for part in group), strict=True)
        )
        for group in groups
    ]
