"""Ways to take one training step. A builder returns `step()`, which gives the value and a gradient.

Contenders of one shape start from the same queue and see the same batches, so their results can be compared.
"""

import copy
import itertools
from dataclasses import dataclass

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses
from torch.nn.functional import cross_entropy, normalize, softplus

import dml_dist

from .forms import COMPILED, EAGER, softmax_loss

TEMPERATURE = 0.07


@dataclass(frozen=True)
class Shape:
    anchors: int
    references: int
    classes: int | None = None  # by default, a quarter of the references
    width: int = 128
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def __str__(self):
        return f"{self.anchors:,} x {self.references:,}" + (
            f", {self.classes} classes" if self.classes else ""
        )

    def draw(self, rows, seed):
        generator = torch.Generator(self.device).manual_seed(seed)
        options = {"generator": generator, "device": self.device}
        embeddings = torch.randn(rows, self.width, **options).to(self.dtype)
        return embeddings, torch.randint(self.classes or self.references // 4, (rows,), **options)

    def stepper(self, loss, batches=48):
        """`loss(rows, labels, keys)` on batches that are drawn in advance."""
        drawn = [
            (*self.draw(self.anchors, 2 * n + 1), self.draw(self.anchors, 2 * n + 2)[0])
            for n in range(batches)
        ]
        cycle = itertools.cycle(drawn)

        def step():
            rows, labels, keys = next(cycle)
            rows = rows.detach().requires_grad_()
            value = loss(rows, labels, keys)
            value.backward()
            return value.detach(), rows.grad

        return step


def matmul_floor(shape):
    """The two products of a queue step, in blocks that stay in cache."""
    anchors, references = shape.draw(shape.anchors, 1)[0], shape.draw(shape.references, 0)[0]

    def step():
        gradient = torch.zeros_like(anchors)
        for block in references.split(2048):
            gradient.addmm_(anchors @ block.T, block)

    return step


def our_queue(shape, loss, miner=None, backend="auto"):
    queue = dml_dist.CrossBatchMemory(loss, shape.width, shape.references, miner, backend=backend)
    queue.to(shape.device, shape.dtype).enqueue(*shape.draw(shape.references, 0))
    return shape.stepper(lambda rows, labels, _: queue(rows, labels))


def pml_queue(shape, loss, miner=None):
    queue = losses.CrossBatchMemory(copy.deepcopy(loss), shape.width, shape.references, miner)
    queue.to(shape.device, shape.dtype).add_to_memory(*shape.draw(shape.references, 0), shape.references)
    return shape.stepper(lambda rows, labels, _: queue(rows, labels))


def our_moco(shape, backend="auto"):
    moco = dml_dist.MoCoLoss(shape.width, shape.references, TEMPERATURE, backend=backend)
    moco.to(shape.device, shape.dtype).enqueue(shape.draw(shape.references, 0)[0])
    return shape.stepper(lambda rows, _, keys: moco(rows, keys))


def our_masked_moco(shape):
    """pml's recipe for MoCo: a fresh label for each query and its key, and only the keys enqueued."""
    queue = dml_dist.CrossBatchMemory(losses.NTXentLoss(TEMPERATURE), shape.width, shape.references)
    queue.enqueue(shape.draw(shape.references, 0)[0], -1 - torch.arange(shape.references))
    mask, starts = torch.arange(2 * shape.anchors) >= shape.anchors, itertools.count(0, shape.anchors)

    def loss(rows, _, keys):
        labels = torch.arange(shape.anchors) + next(starts)
        return queue(torch.cat([rows, keys]), labels.repeat(2), enqueue_mask=mask)

    return shape.stepper(loss)


def hand_written_moco(shape, enqueue_first=False, form=EAGER):
    """With `enqueue_first` a query's key is one of the queue's rows, as in pml's recipe."""
    queue = normalize(shape.draw(shape.references, 0)[0].float()).to(shape.dtype)
    places = torch.arange(shape.anchors, device=shape.device)
    starts = itertools.count(0, shape.anchors)

    def in_queue(rows, keys, slots):
        return softmax_loss(form, normalize(rows) / TEMPERATURE, queue, slots)

    def beside_queue(rows, keys, slots):
        queries = normalize(rows) / TEMPERATURE
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], dim=1)
        return cross_entropy(logits, torch.zeros_like(slots))

    formula = in_queue if enqueue_first else beside_queue
    formula = torch.compile(formula) if form == COMPILED else formula
    waiting = []

    def loss(rows, _, keys):
        keys, slots = normalize(keys), (places + next(starts)) % shape.references
        if waiting:  # the last step's keys could not be written before its backward
            queue.index_copy_(0, *waiting.pop())
        if enqueue_first:
            queue.index_copy_(0, slots, keys)
        else:
            waiting.append((slots, keys))
        return formula(rows, keys, slots)

    return shape.stepper(loss)


def our_enqueue_and_read(shape):
    queue = dml_dist.Queue(shape.references, {"z": torch.empty(shape.width)})
    rows = shape.draw(shape.anchors, 1 + dist.get_rank())[0]
    queue.enqueue({"z": shape.draw(shape.references, 0)[0].chunk(dist.get_world_size())[dist.get_rank()]})

    def step():
        queue.enqueue({"z": rows})
        return queue["z"]

    return step


def hand_written_enqueue_and_read(shape):
    """It needs equal rows on all ranks, and returns them in slot order."""
    queue, rows = shape.draw(shape.references, 0)[0], shape.draw(shape.anchors, 1 + dist.get_rank())[0]
    gathered = rows.new_empty(shape.anchors * dist.get_world_size(), shape.width)
    starts = itertools.cycle(range(0, shape.references, len(gathered)))

    def step():
        dist.all_gather(list(gathered.split(shape.anchors)), rows)
        start = next(starts)
        queue[start : start + len(gathered)] = gathered
        return queue.clone()

    return step


def our_batch(shape, loss):
    wrapper = dml_dist.DistributedLossWrapper(loss)
    return shape.stepper(lambda rows, labels, _: wrapper(rows, labels), batches=2)


def soft_nearest(scores, positive, negative):
    logits = scores / TEMPERATURE
    wrong = logits.masked_fill(~negative, -torch.inf).logsumexp(1)
    return wrong - (logits * positive).sum(1) / positive.sum(1).clamp(min=1)


def supcon(cosines, positive, negative):
    logits, count = cosines / TEMPERATURE, positive.sum(1)
    log_total = logits.masked_fill(~(positive | negative), -torch.inf).logsumexp(1)
    terms = (log_total - (logits * positive).sum(1) / count.clamp(min=1)) * (count > 0)
    return terms.sum() / (count > 0).sum()


def contrastive(cosines, positive, negative):
    distances = (2 - 2 * cosines).clamp(min=1e-12).sqrt()
    hinges = distances * positive, (1 - distances).relu() * negative
    return sum(each.sum() / (each > 0).sum().clamp(min=1) for each in hinges)


def multi_similarity(cosines, positive, negative):
    pulls, pushes = (-2 * (cosines - 0.5)).exp() * positive, (50 * (cosines - 0.5)).exp() * negative
    return (pulls.sum(1).log1p() / 2 + pushes.sum(1).log1p() / 50).mean()


def circle(cosines, positive, negative):
    pulls = (-80 * (1.4 - cosines.detach()).relu() * (cosines - 0.6)).masked_fill(~positive, -1e30)
    pushes = (80 * (cosines.detach() + 0.4).relu() * (cosines - 0.4)).masked_fill(~negative, -1e30)
    return softplus(pulls.logsumexp(1) + pushes.logsumexp(1)).sum() / positive.any(1).sum()


def hand_written_queue(shape, loss, form):
    """`loss(cosines, positive, negative)` on a queue that keeps its rows normalised."""
    queue, queue_labels = shape.draw(shape.references, 0)
    queue, columns = normalize(queue), torch.arange(shape.references)
    starts = itertools.count(0, shape.anchors)

    def formula(rows, labels, slots):
        same = labels[:, None] == queue_labels
        return loss(normalize(rows) @ queue.T, same & (slots[:, None] != columns), ~same)

    formula = torch.compile(formula) if form == COMPILED else formula

    def enqueue_and_score(rows, labels, _):
        slots = (columns[: shape.anchors] + next(starts)) % shape.references
        queue[slots], queue_labels[slots] = normalize(rows.detach()), labels
        return formula(rows, labels, slots)

    return shape.stepper(enqueue_and_score)
