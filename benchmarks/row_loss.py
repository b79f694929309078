"""RowLoss and maxsim beside the whole-matrix forms that a user would write."""

from functools import partial

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

import dml_dist

from . import report
from .batches import stepper
from .measure import best_speed_up, in_fresh_process, median_seconds, on_ranks, peak_mib_of, race
from .report import ms, table

METHOD = """\
Forward and backward in float32, one thread a process. The peer is the same function on the whole batch at
once, and for `maxsim` one product and `max`. Value and gradient must agree before the two take turns.
Memory is the growth of the resident set's high-water mark in a fresh process, gradients included."""


def infonce(rows, batch, index, scale):
    return cross_entropy((scale * rows["q"]) @ batch["d"].T, index, reduction="none")


def four_directions(rows, batch, index, scale):
    q, d = scale * rows["q"], scale * rows["d"]
    logits = torch.cat([q @ batch["d"].T, d @ batch["q"].T, q @ batch["q"].T, d @ batch["d"].T], 1)
    itself = torch.stack([index + 2 * len(batch["q"]), index + 3 * len(batch["q"])], 1)
    return cross_entropy(logits.scatter_(1, itself, -torch.inf), index, reduction="none")


def of_rows(function, width, ours, rows):
    loss_fn = dml_dist.RowLoss(function)

    def loss(q, d, scale):
        batch = {"q": q, "d": d}
        if ours:
            return loss_fn(batch, scale=scale)
        return function(batch, batch, torch.arange(len(q)), scale).mean()

    return stepper(loss, (rows, width), (rows, width))


def late_interaction(ours, rows):
    def loss(q, d, scale):
        if ours:
            scores = dml_dist.maxsim(q, d)
        else:
            scores = (q.flatten(0, 1) @ d.flatten(0, 1).T).view(rows, 32, rows, 180).max(3).values.sum(1)
        return cross_entropy(scores * scale / 10, torch.arange(rows))

    return stepper(loss, (rows, 32, 128), (rows, 180, 128))


def colbert(ours, rows):
    def function(rows, batch, index, scale):
        return cross_entropy(dml_dist.maxsim(rows["q"], batch["d"]) * scale / 10, index, reduction="none")

    loss_fn = dml_dist.RowLoss(function)
    if not ours:
        return late_interaction(False, rows)
    return stepper(
        lambda q, d, scale: loss_fn({"q": q, "d": d}, scale=scale), (rows, 32, 128), (rows, 180, 128)
    )


INFONCE = "`RowLoss`, InfoNCE, width 128", partial(of_rows, infonce, 128), 4096
FOUR = "`RowLoss`, four directions, width 384", partial(of_rows, four_directions, 384), 2048
MAXSIM = "`maxsim`, 32 query tokens, 180 document tokens, width 128", late_interaction, 128
COLBERT = "`RowLoss` of that `maxsim`", colbert, 128


def _peak(build, ours, rows):
    build(ours, 8)()  # loads the code
    return peak_mib_of(build(ours, rows))


def _shared_step(build, rows):
    step = build(True, rows // dist.get_world_size())
    with FlopCounterMode(display=False) as counter:
        step()
    return median_seconds([step], 9, before=dist.barrier)[0], counter.get_total_flops()


def beside_the_peer():
    def rows():
        for name, build, size in (INFONCE, FOUR, MAXSIM, COLBERT):
            ours, theirs = in_fresh_process(
                race, partial(build, True, size), partial(build, False, size), [], 9
            )
            sizes = (True, size), (False, size), (True, 10 * size)
            peak, of_peer, larger = (in_fresh_process(_peak, build, *each) for each in sizes)
            times = ms(ours), ms(theirs), f"{theirs / ours:.2f}x"
            yield name, f"{size:,}", *times, f"{peak:.0f} MiB", f"{of_peer:.0f} MiB", f"{larger:.0f} MiB"

    header = "Case", "Rows", "Ours", "Peer", "Peer's time over ours", "Our peak", "Peer's peak"
    return table("One rank", (*header, "Our peak at ten times the rows"), rows())


def on_two_ranks():
    def rows():
        for name, build, size in (INFONCE, FOUR, COLBERT):
            (one, all_work), (two, work) = (on_ranks(ranks, _shared_step, build, size)[0] for ranks in (1, 2))
            yield name, f"{size:,}", f"{work / all_work:.2f}", ms(one), ms(two), f"{one / two:.2f}x"

    header = "Case", "Rows", "A rank's share of the products", "One rank", "Two ranks", "Speed-up"
    return f"{table('The same batch on two ranks', header, rows())}\n\n{best_speed_up()}"


if __name__ == "__main__":
    sections = [METHOD, beside_the_peer(), on_two_ranks()]
    report.write(report.DOCS / "row_loss.md", "RowLoss and maxsim", "python -m benchmarks.row_loss", sections)
