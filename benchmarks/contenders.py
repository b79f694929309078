"""Ways to take one training step. A builder returns `step()`, which gives the value and a gradient.

Contenders of one shape start from the same queue and see the same batches, so their results can be compared.
"""

import copy
import itertools
from dataclasses import dataclass

import torch
import torch.distributed as dist
from pytorch_metric_learning import losses
from torch.nn.functional import cross_entropy, normalize

import dml_dist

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


def hand_written_moco(shape, enqueue_first=False, compiled=False):
    """With `enqueue_first` a query's key is one of the queue's rows, as in pml's recipe."""
    queue = normalize(shape.draw(shape.references, 0)[0].float()).to(shape.dtype)
    places = torch.arange(shape.anchors, device=shape.device)
    starts = itertools.count(0, shape.anchors)

    def in_queue(rows, keys, slots):
        return cross_entropy((normalize(rows) / TEMPERATURE) @ queue.T, slots)

    def beside_queue(rows, keys, slots):
        queries = normalize(rows) / TEMPERATURE
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], dim=1)
        return cross_entropy(logits, torch.zeros_like(slots))

    formula = in_queue if enqueue_first else beside_queue
    formula = torch.compile(formula) if compiled else formula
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


def function_on_whole_queue(shape):
    queue = losses.CrossBatchMemory(losses.NTXentLoss(), shape.width, shape.references)
    queue.add_to_memory(*shape.draw(shape.references, 0), shape.references)

    def loss(rows, labels, _):
        queue.add_to_memory(rows, labels, len(rows))
        same = labels[:, None] == queue.label_memory
        positive = same.scatter(1, queue.curr_batch_idx[:, None], False)
        return soft_nearest(normalize(rows) @ normalize(queue.embedding_memory).T, positive, ~same).mean()

    return shape.stepper(loss)
