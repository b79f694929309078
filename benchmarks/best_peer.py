"""Our losses beside the fastest hand-written form: eager, compiled, or chunked `linear_cross_entropy`."""

import argparse
from functools import partial

import torch
from pytorch_metric_learning import losses

import dml_dist

from . import batches, report
from . import contenders as c
from .contenders import Shape
from .forms import ALL_FORMS, COLUMNS, OURS, WHOLE_MATRIX, race_forms
from .measure import in_fresh_process

METHOD = """\
Forward and backward in float32, on one thread. A hand-written loss normalises, scales the smaller operand,
multiplies once and calls `cross_entropy` or its like. It runs eagerly, under `torch.compile`, and, where the
loss is a plain softmax, as `F.linear_cross_entropy` with the best of 64, 256 and 1,024 rows in a chunk. Every
peer's value and gradient must agree with ours. All then take turns, and the median is shown. Queues are full
and of width 128. A peak is the growth of the resident set during a step that has run before, gradients
included."""


def moco(form, shape):
    return c.our_moco(shape) if form == OURS else c.hand_written_moco(shape, form=form)


def masked_moco(form, shape):
    return c.our_masked_moco(shape) if form == OURS else c.hand_written_moco(shape, True, form)


def queue(form, shape, loss, by_hand):
    return c.our_queue(shape, loss) if form == OURS else c.hand_written_queue(shape, by_hand, form)


def compiled_anchor_loss(form, shape):
    return queue(form, shape, dml_dist.AnchorLoss(torch.compile(c.soft_nearest)), soft_nearest)


def soft_nearest(*arguments):
    return c.soft_nearest(*arguments).mean()


def large_cases():
    retrieval = partial(batches.infonce, queries=1024, each=7, width=768)
    documents = partial(batches.documents, queries=1024, count=8192)
    yield "TwoTowerLoss(NTXent), 4,096 x 512", partial(batches.towers, rows=4096), ALL_FORMS
    yield "SigLIPLoss, 4,096 x 512", partial(batches.siglip, rows=4096), WHOLE_MATRIX
    yield "NTXent, two views, 8,192 x 128", partial(batches.two_views, rows=8192), WHOLE_MATRIX
    yield "NTXent, 1,024 queries x 8,192 documents x 768", documents, ALL_FORMS
    yield "InfoNCELoss, 1,024 queries, 7 negatives each, width 768", retrieval, ALL_FORMS
    yield "That InfoNCELoss with ids and a margin", partial(retrieval, filtered=True), WHOLE_MATRIX
    yield (
        "That InfoNCELoss at widths 768, 512, 256, 128 and 64",
        partial(retrieval, dims=batches.DIMS),
        ALL_FORMS,
    )
    for shape in (Shape(256, 65536), Shape(32, 65536)):
        yield f"MoCoLoss, {shape}", partial(moco, shape=shape), WHOLE_MATRIX
    shape = Shape(256, 65536)
    yield f"NTXent queue with enqueue_mask, {shape}", partial(masked_moco, shape=shape), ALL_FORMS
    for loss, by_hand in (
        (losses.SupConLoss(c.TEMPERATURE), c.supcon),
        (losses.ContrastiveLoss(), c.contrastive),
        (losses.MultiSimilarityLoss(), c.multi_similarity),
        (losses.CircleLoss(), c.circle),
        (dml_dist.AnchorLoss(c.soft_nearest), soft_nearest),
    ):
        name = f"{type(loss).__name__} queue, {shape}"
        yield name, partial(queue, shape=shape, loss=loss, by_hand=by_hand), WHOLE_MATRIX
    yield "That AnchorLoss of a compiled function", partial(compiled_anchor_loss, shape=shape), WHOLE_MATRIX


def small_cases():
    documents = partial(batches.documents, queries=64, count=512)
    retrieval = partial(batches.infonce, queries=64, each=1, width=384)
    yield "TwoTowerLoss(NTXent), 256 x 512", partial(batches.towers, rows=256), ALL_FORMS
    yield "NTXent, two views, 512 x 128", partial(batches.two_views, rows=512), WHOLE_MATRIX
    yield "NTXent, 64 queries x 512 documents x 768", documents, ALL_FORMS
    yield "InfoNCELoss, 64 queries, 1 negative each, width 384", retrieval, ALL_FORMS


def section(title, cases, matching):
    rows = ((name, *in_fresh_process(race_forms, *case)) for name, *case in cases if matching in name)
    return report.table(title, ("Case", *COLUMNS), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matching", default="", help="print only the cases with this in their name")
    matching = parser.parse_args().matching
    sections = [
        section("Large problems", large_cases(), matching),
        section("Small problems", small_cases(), matching),
    ]
    if not matching:
        title, command = "Beside the best hand-written form", "python -m benchmarks.best_peer"
        report.write(report.DOCS / "best_peer.md", title, command, [METHOD, *sections])
