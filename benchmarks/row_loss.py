"""RowLoss and maxsim beside the whole-matrix forms that a user would write."""

from functools import partial

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

import dml_dist

from . import report
from .batches import stepper
from .forms import ALL_FORMS, CHUNKED, COLUMNS, OURS, WHOLE_MATRIX, in_form, race_forms, softmax_loss
from .measure import best_speed_up, in_fresh_process, median_seconds, on_ranks, peak_mib_of, race
from .report import ms, table

METHOD = """\
Forward and backward in float32, one thread a process. The peer is the same function on the whole batch at
once, and for `maxsim` one product and `max`. Its forms, the timing and the peaks are as [for our other
losses](best_peer.md)."""


def infonce(rows, batch, index, scale):
    return cross_entropy((scale * rows["q"]) @ batch["d"].T, index, reduction="none")


def four_directions(rows, batch, index, scale):
    q, d = scale * rows["q"], scale * rows["d"]
    logits = torch.cat([q @ batch["d"].T, d @ batch["q"].T, q @ batch["q"].T, d @ batch["d"].T], 1)
    itself = torch.stack([index + 2 * len(batch["q"]), index + 3 * len(batch["q"])], 1)
    return cross_entropy(logits.scatter_(1, itself, -torch.inf), index, reduction="none")


def of_rows(function, width, form, rows):
    loss_fn = dml_dist.RowLoss(function)

    def by_hand(q, d, scale):
        batch, index = {"q": q, "d": d}, torch.arange(len(q))
        if form in CHUNKED:
            return softmax_loss(form, scale * q, d, index)
        return function(batch, batch, index, scale).mean()

    loss = in_form(form, lambda q, d, scale: loss_fn({"q": q, "d": d}, scale=scale), by_hand)
    return stepper(loss, (rows, width), (rows, width))


def moco(rows, batch, index, scale, queue):
    queries = scale * rows["q"]
    logits = torch.cat([(queries * rows["d"]).sum(1, keepdim=True), queries @ queue.T], 1)
    return cross_entropy(logits, torch.zeros_like(index), reduction="none")


def with_function(function, rows, queued, compiled):
    loss_fn = dml_dist.RowLoss(torch.compile(function) if compiled else function)
    shared = {"queue": torch.randn(queued, 128, generator=torch.Generator().manual_seed(1))} if queued else {}
    return stepper(
        lambda q, d, scale: loss_fn({"q": q, "d": d}, scale=scale, **shared), (rows, 128), (rows, 128)
    )


def late_interaction(form, rows):
    def ours(q, d, scale):
        return cross_entropy(dml_dist.maxsim(q, d) * scale / 10, torch.arange(rows))

    def by_hand(q, d, scale):
        scores = (q.flatten(0, 1) @ d.flatten(0, 1).T).view(rows, 32, rows, 180).max(3).values.sum(1)
        return cross_entropy(scores * scale / 10, torch.arange(rows))

    return stepper(in_form(form, ours, by_hand), (rows, 32, 128), (rows, 180, 128))


def colbert(form, rows):
    def function(rows, batch, index, scale):
        return cross_entropy(dml_dist.maxsim(rows["q"], batch["d"]) * scale / 10, index, reduction="none")

    loss_fn = dml_dist.RowLoss(function)
    if form != OURS:
        return late_interaction(form, rows)
    return stepper(
        lambda q, d, scale: loss_fn({"q": q, "d": d}, scale=scale), (rows, 32, 128), (rows, 180, 128)
    )


INFONCE = "`RowLoss`, InfoNCE, width 128", partial(of_rows, infonce, 128), 4096
FOUR = "`RowLoss`, four directions, width 384", partial(of_rows, four_directions, 384), 2048
MAXSIM = "`maxsim`, 32 query tokens, 180 document tokens, width 128", late_interaction, 128
COLBERT = "`RowLoss` of that `maxsim`", colbert, 128


def _peak(build, rows):
    build(OURS, 8)()  # loads the code
    return f"{peak_mib_of(build(OURS, rows)):,.0f} MiB"


def _shared_step(build, rows):
    step = build(OURS, rows // dist.get_world_size())
    with FlopCounterMode(display=False) as counter:
        step()
    return median_seconds([step], 9, before=dist.barrier)[0], counter.get_total_flops()


def beside_the_peer():
    def rows():
        for case in (INFONCE, FOUR, MAXSIM, COLBERT):
            name, build, size = case
            forms = ALL_FORMS if case is INFONCE else WHOLE_MATRIX
            cells = in_fresh_process(race_forms, partial(build, rows=size), forms)
            yield name, f"{size:,}", *cells, in_fresh_process(_peak, build, 10 * size)

    return table("One rank", ("Case", "Rows", *COLUMNS, "Our peak at ten times the rows"), rows())


def compiled_functions():
    def rows():
        for name, *case in (
            ("MoCo, 256 x 65,536", moco, 256, 65536),
            ("InfoNCE, 4,096 x 4,096", infonce, 4096, 0),
        ):
            builders = (partial(with_function, *case, compiled) for compiled in (False, True))
            eager, compiled = in_fresh_process(race, *builders, [], 9)
            yield name, ms(eager), ms(compiled), f"{eager / compiled:.2f}x"

    header = "Function, at width 128", "Eager", "Compiled", "Speed-up"
    return table("`RowLoss(torch.compile(function))`", header, rows())


def on_two_ranks():
    def rows():
        for name, build, size in (INFONCE, FOUR, COLBERT):
            (one, all_work), (two, work) = (on_ranks(ranks, _shared_step, build, size)[0] for ranks in (1, 2))
            yield name, f"{size:,}", f"{work / all_work:.2f}", ms(one), ms(two), f"{one / two:.2f}x"

    header = "Case", "Rows", "A rank's share of the products", "One rank", "Two ranks", "Speed-up"
    return f"{table('The same batch on two ranks', header, rows())}\n\n{best_speed_up()}"


if __name__ == "__main__":
    sections = [METHOD, beside_the_peer(), compiled_functions(), on_two_ranks()]
    report.write(report.DOCS / "row_loss.md", "RowLoss and maxsim", "python -m benchmarks.row_loss", sections)
