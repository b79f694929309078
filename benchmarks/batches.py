"""Losses over one batch, each beside the fastest plain form that a user would write, or beside pml."""

import copy
from functools import partial

import torch
from pytorch_metric_learning import losses, miners
from torch.nn.functional import cross_entropy, logsigmoid, normalize

import dml_dist

from .forms import CHUNKED, EAGER, OURS, in_form, softmax_loss
from .measure import footprint, in_fresh_process, median_seconds, race
from .report import ms, table

DIMS = (768, 512, 256, 128, 64)


def stepper(loss, *shapes, dtype=torch.float32):
    """`loss` takes one tensor for each shape, and a learned temperature."""
    generator = torch.Generator().manual_seed(0)
    inputs = [*(torch.randn(shape, generator=generator).to(dtype) for shape in shapes), torch.tensor(0.07)]

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        value = loss(*leaves)
        value.backward()
        return value.detach(), leaves[0].grad

    return step


def towers(form, rows, dtype=torch.float32):
    clip, partners = dml_dist.TwoTowerLoss(losses.NTXentLoss()), torch.arange(rows)

    def by_hand(a, b, temperature):
        a, b = normalize(a) / temperature, normalize(b)
        if form in CHUNKED:
            return (softmax_loss(form, a, b, partners) + softmax_loss(form, b, a, partners)) / 2
        logits = (a @ b.T).to(torch.promote_types(dtype, torch.float32))
        return (cross_entropy(logits, partners) + cross_entropy(logits.T, partners)) / 2

    loss = in_form(form, lambda a, b, t: clip(a, b, temperature=t), by_hand)
    return stepper(loss, (rows, 512), (rows, 512), dtype=dtype)


def two_views(form, rows):
    wrapper, partners = (
        dml_dist.DistributedLossWrapper(losses.NTXentLoss()),
        torch.arange(rows).roll(rows // 2),
    )
    labels = torch.arange(rows // 2).repeat(2)

    def by_hand(x, _):
        x = normalize(x)
        return cross_entropy(((x / 0.07) @ x.T).fill_diagonal_(-torch.inf), partners)

    return stepper(in_form(form, lambda x, _: wrapper(x, labels), by_hand), (rows, 128))


def documents(form, queries, count):
    wrapper, labels = (
        dml_dist.DistributedLossWrapper(losses.NTXentLoss()),
        (torch.arange(queries), torch.arange(count)),
    )

    def by_hand(q, d, _):
        return softmax_loss(form, normalize(q) / 0.07, normalize(d), labels[0])

    loss = in_form(form, lambda q, d, _: wrapper(q, labels[0], None, d, labels[1]), by_hand)
    return stepper(loss, (queries, 768), (count, 768))


def of_pml(ours, loss, rows, width=128, miner=None, wrapped=False):
    labels, loss, miner = torch.arange(rows) // 4, *copy.deepcopy((loss, miner))
    if ours and wrapped:
        loss, miner = dml_dist.DistributedLossWrapper(loss), dml_dist.DistributedMinerWrapper(miner)
    elif ours:
        loss, miner = dml_dist.DistributedLossWrapper(loss, miner=miner), None
    return stepper(lambda x, _: loss(x, labels, miner and miner(x, labels)), (rows, width))


def given_tuples(ours, loss, miner, rows):
    labels = torch.arange(rows) // 4
    tuples = miner(torch.randn(rows, 128, generator=torch.Generator().manual_seed(1)), labels)
    loss = dml_dist.DistributedLossWrapper(loss) if ours else loss
    return stepper(lambda x, _: loss(x, labels, tuples), (rows, 128))


def infonce(form, queries, each, width, filtered=False, dims=None):
    ids = torch.randint(4 * queries, (queries * (1 + each),), generator=torch.Generator().manual_seed(1))
    loss, rows = (
        dml_dist.InfoNCELoss(false_negative_margin=0.1 if filtered else None, dims=dims),
        torch.arange(queries),
    )
    named = {"ids": ids[:queries], "negative_ids": ids[queries:]} if filtered else {}

    def by_hand(q, d, n, _):
        candidates, total = torch.cat([d, n]), 0
        for cut in dims or (width,):
            total = total + softmax_loss(
                form, normalize(q[:, :cut]) / 0.05, normalize(candidates[:, :cut]), rows
            )
        return total

    def filtered_by_hand(q, d, n, _):
        logits = (normalize(q) / 0.05) @ normalize(torch.cat([d, n])).T
        left_out = (ids[:queries, None] == ids) | (logits > logits.diagonal()[:, None] + 0.1 / 0.05)
        return cross_entropy(logits.masked_fill(left_out.fill_diagonal_(False), -torch.inf), rows)

    shapes = (queries, width), (queries, width), (queries * each, width)
    peer = filtered_by_hand if filtered else by_hand
    return stepper(in_form(form, lambda q, d, n, _: loss(q, d, n, **named), peer), *shapes)


def siglip(form, rows):
    loss, bias = dml_dist.SigLIPLoss(), torch.tensor(-10.0, requires_grad=True)
    signs = None if form == OURS else 2 * torch.eye(rows) - 1

    def by_hand(a, b, t):
        return -logsigmoid(signs * torch.addmm(bias, normalize(a) / t, normalize(b).T)).sum() / rows

    return stepper(
        in_form(form, lambda a, b, t: loss(a, b, scale=1 / t, bias=bias), by_hand), (rows, 512), (rows, 512)
    )


def cases():
    fused = ("NTXent", "SupCon", "Contrastive", "MultiSimilarity", "Circle", "TripletMargin")
    similarity = partial(
        of_pml, loss=losses.MultiSimilarityLoss(), rows=2048, width=512, miner=miners.MultiSimilarityMiner()
    )
    semihard = partial(
        of_pml, loss=losses.TripletMarginLoss(0.2), rows=512, miner=miners.TripletMarginMiner(0.2, "semihard")
    )
    return [
        *((f"{n}, 128 x 128", partial(of_pml, loss=getattr(losses, f"{n}Loss")(), rows=128)) for n in fused),
        ("MultiSimilarity with its wrapped miner, 2,048 x 512", partial(similarity, wrapped=True)),
        ("MultiSimilarity with its `miner=`, 2,048 x 512", similarity),
        ("TripletMargin with a semi-hard `miner=`, 512 x 128", semihard),
        *(
            (
                f"{name} with an `indices_tuple` of {what}, {n:,} x 128",
                partial(given_tuples, loss=getattr(losses, f"{name}Loss")(), miner=miner, rows=n),
            )
            for name, what, miner in (
                ("Contrastive", "many pairs", miners.PairMarginMiner(0, 1.4)),
                ("MultiSimilarity", "many pairs", miners.MultiSimilarityMiner()),
                ("TripletMargin", "one triplet a row", miners.BatchHardMiner()),
            )
            for n in (128, 2048)
        ),
    ]


def speed(matching=""):
    def rows():
        for name, build in cases():
            if matching in name:
                ours, theirs = in_fresh_process(race, partial(build, True), partial(build, False), [], 5)
                yield name, ms(ours), ms(theirs), f"{theirs / ours:.2f}x"

    return table(
        "Beside pml, on one batch (rows x width)", ("Case", "Ours", "pml", "pml's time over ours"), rows()
    )


def _in_bfloat16(rows):
    steps = [towers(form, rows, torch.bfloat16) for form in (OURS, EAGER)]
    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randn(rows, 512, generator=generator).bfloat16().double().requires_grad_() for _ in range(2)
    )
    logits, partners = normalize(a) @ normalize(b).T / 0.07, torch.arange(rows)
    exact = (cross_entropy(logits, partners) + cross_entropy(logits.T, partners)) / 2
    exact.backward()
    errors = [
        [
            float((found - truth).norm() / truth.norm())
            for found, truth in zip(step(), (exact.detach(), a.grad), strict=True)
        ]
        for step in steps
    ]
    return list(zip(median_seconds(steps, 3), errors, strict=True))


def bfloat16():
    found = zip(("TwoTowerLoss(NTXent)", "hand-written"), in_fresh_process(_in_bfloat16, 256), strict=True)
    rows = ((name, ms(seconds), *(f"{error:.1e}" for error in errors)) for name, (seconds, errors) in found)
    header = "Loss", "Time", "Error of the value", "Error of the gradient"
    return table("Two towers of bfloat16 rows, 256 x 512, with errors relative to float64", header, rows)


def _large_infonce():
    loss = dml_dist.InfoNCELoss(symmetric=True)
    return stepper(lambda q, d, _: loss(q, d), (32768, 128), (32768, 128))


def _large_siglip():
    loss = dml_dist.SigLIPLoss()
    return stepper(lambda a, b, t: loss(a, b, scale=1 / t, bias=-10), (32768, 128), (32768, 128))


def memory():
    def rows():
        for name, build in (("InfoNCELoss(symmetric=True)", _large_infonce), ("SigLIPLoss", _large_siglip)):
            seconds, peak = in_fresh_process(footprint, build)
            yield name, f"{peak:.0f} MiB", ms(seconds)

    return table(
        "Peak memory at 32,768 x 128, with the 32 MiB of gradients", ("Loss", "Memory", "Time"), rows()
    )
