"""The trials of `python -m dml_dist.check`. Every rank runs each one, and gets its own error."""

import io
import math
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.parallel import DistributedDataParallel

from ..base.tensors import predates_ampere
from ..comm.collectives import all_gather
from ..comm.cpu_groups import object_of_first_rank
from ..comm.groups import rank_and_size
from ..errors import RankTimeoutError, SlowRankWarning
from ..losses.moco import MoCoLoss
from ..pml.wrapper import DistributedLossWrapper
from ..queues.queue import Queue
from ..retrieval.evaluate import evaluate_retrieval
from ..retrieval.verification import evaluate_verification
from ..sharding.gather import gather_state
from ..sharding.state_tensor import is_shard
from .cases import CASES, CLASSES, QUEUE_ROWS, ROWS, WIDTH, Case, arcface

STEPS = 2  # the second reads what the first has enqueued
IN_FLOAT32, UNDER_AUTOCAST = 1e-3, 5e-2  # limits on the relative error
ABSENCE_TIMEOUT = 4.0


class Outcome(NamedTuple):
    error: float  # relative to the result of one process
    seconds: float | None = None  # of a step


class Trial(NamedTuple):
    name: str
    precision: str
    limit: float
    run: Callable[[], Outcome]


def all_trials(device: torch.device) -> Iterator[Trial]:
    half = torch.float16 if device.type == "cuda" and predates_ampere(device) else torch.bfloat16
    for name, case in CASES.items():
        yield Trial(name, "float32", IN_FLOAT32, partial(_train, case, device, None))
        yield Trial(
            name, str(half).removeprefix("torch."), UNDER_AUTOCAST, partial(_train, case, device, half)
        )
    yield Trial("Queue", "float32", 0, partial(_enqueue, device))
    yield Trial("evaluate_retrieval", "float32", IN_FLOAT32, partial(_retrieve, device))
    yield Trial("evaluate_verification", "float32", IN_FLOAT32, partial(_verify, device))
    yield Trial("Resuming a sharded head and queue", "float32", 1e-5, partial(_resume, device))
    if rank_and_size()[1] > 1:  # last, since it breaks our connection
        yield Trial("An absent rank is named", "", 0, partial(_miss_a_rank, device))


def _batch(step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Two noisy views of the class centres, and the labels."""
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(CLASSES, (ROWS,), generator=generator)
    centres = torch.randn(CLASSES, WIDTH, generator=generator)[labels]
    first, second = centres + torch.randn(2, ROWS, WIDTH, generator=generator)
    return first, second, labels


def _share(step: int, device: torch.device) -> list[Tensor]:
    """Later ranks get more rows. Of three ranks or more, the first gets none."""
    rank, size = rank_and_size()
    weights = torch.arange(size) + (size < 3)
    edges = (ROWS * weights.cumsum(0) // weights.sum())[:-1]
    return [each.tensor_split(edges)[rank].to(device) for each in _batch(step)]


def _seeded(build: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return build()


def _error(found: Tensor, wanted: Tensor) -> float:
    error = (found.detach().cpu().double() - wanted.detach()).norm() / wanted.detach().double().norm()
    return error.nan_to_num(math.inf, math.inf).item()


def _gradients(*modules: nn.Module) -> list[Tensor]:
    gradients = []
    for weight in (weight for module in modules for weight in module.parameters()):
        assert weight.grad is not None
        gradients.append(all_gather(weight.grad.T).T if is_shard(weight) else weight.grad)
    return gradients


@cache
def _in_one_process(case: Case) -> list[Tensor]:
    """The last step's loss and gradients, in float64 on the CPU."""
    encoder, loss = (_seeded(build).double() for build in (partial(nn.Linear, WIDTH, WIDTH), case.theirs))
    for step in range(STEPS):
        first, second, labels = _batch(step)
        nn.ModuleList([encoder, loss]).zero_grad()
        value = case.call_theirs(loss, encoder(first.double()), encoder(second.double()), labels)
        value.backward()
    return [value, *_gradients(encoder, loss)]


def _train(case: Case, device: torch.device, half: torch.dtype | None) -> Outcome:
    encoder = DistributedDataParallel(_seeded(partial(nn.Linear, WIDTH, WIDTH)).to(device))
    loss = _seeded(case.ours).to(device)
    wanted = _in_one_process(case)
    for step in range(STEPS):
        first, second, labels = _share(step, device)
        nn.ModuleList([encoder, loss]).zero_grad()
        start = time.perf_counter()
        with torch.autocast(device.type, half, enabled=half is not None):
            a, b = encoder(torch.stack([first, second]))
            value = case.call_ours(loss, a, b, labels)
        (1024 * value).backward()  # as GradScaler does, or float16 would flush the gradients to zero
        found = [value.cpu(), *(gradient.cpu() / 1024 for gradient in _gradients(encoder, loss))]
    seconds = time.perf_counter() - start
    return Outcome(max(map(_error, found, wanted)), seconds)


def _enqueue(device: torch.device) -> Outcome:
    queue = Queue(QUEUE_ROWS, {"rows": torch.empty(WIDTH)}).to(device)
    for step in range(STEPS):
        queue.enqueue({"rows": _share(step, device)[0]})
    return Outcome(_error(queue["rows"], torch.cat([_batch(step)[0] for step in range(STEPS)])[-QUEUE_ROWS:]))


def _retrieve(device: torch.device) -> Outcome:
    (rows, _, labels), (local, _, local_labels) = _batch(0), _share(0, device)
    names = "precision_at_1", "r_precision", "mean_average_precision_at_r"

    def nearest(queries: Tensor, k: int, references: Tensor, _: bool) -> tuple[Tensor, Tensor]:
        return (queries @ references.T).fill_diagonal_(-2).topk(k)  # so that the check needs no faiss

    calculator = AccuracyCalculator(names, device=torch.device("cpu"), knn_func=nearest)
    wanted, found = calculator.get_accuracy(normalize(rows), labels), evaluate_retrieval(local, local_labels)
    return Outcome(max(abs(found[name] / wanted[name] - 1) for name in names))


def _verify(device: torch.device) -> Outcome:
    (rows, _, labels), (local, _, local_labels) = _batch(0), _share(0, device)
    first, second = torch.triu_indices(ROWS, ROWS, 1)
    scores = (normalize(rows.double()) @ normalize(rows.double()).T)[first, second]
    impostors = scores[labels[first] != labels[second]].sort(descending=True).values
    found = evaluate_verification(local, local_labels, far=0.01)["threshold_at_far_0.01"]
    return Outcome(_error(torch.tensor(found), impostors[len(impostors) // 100]))


def _resume(device: torch.device) -> Outcome:
    def build() -> tuple[nn.ModuleList, torch.optim.Optimizer]:
        head, queue = (
            DistributedLossWrapper(arcface(), sharded=True),
            MoCoLoss(WIDTH, QUEUE_ROWS, sharded=True),
        )
        modules = nn.ModuleList([head, queue]).to(device)
        return modules, torch.optim.Adam(modules.parameters(), 0.1)

    def train(modules: nn.ModuleList, optimizer: torch.optim.Optimizer, step: int) -> Tensor:
        first, second, labels = _share(step, device)
        optimizer.zero_grad()
        value = modules[0](first, labels) + modules[1](first, second)
        value.backward()
        optimizer.step()
        return value.detach().cpu()

    unbroken, resumed, file = build(), build(), io.BytesIO()
    train(*unbroken, step=0)
    torch.save(gather_state([part.state_dict() for part in unbroken]), file)
    saved = torch.load(io.BytesIO(object_of_first_rank(file.getvalue())), "cpu", weights_only=True)
    resumed[0].load_state_dict(saved[0])
    resumed[1].load_state_dict(saved[1])
    found, wanted = (torch.stack([train(*job, step=step) for step in (1, 2)]) for job in (resumed, unbroken))
    return Outcome(_error(found, wanted))


def _miss_a_rank(device: torch.device) -> Outcome:
    rank, size = rank_and_size()
    all_gather(torch.ones(1, device=device))
    if rank == size - 1:
        return Outcome(0)
    start = time.perf_counter()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SlowRankWarning)
            all_gather(torch.ones(1, device=device), timeout=ABSENCE_TIMEOUT)
    except RankTimeoutError as error:
        if f"waiting for rank {size - 1}." not in str(error):
            raise
        return Outcome(0, time.perf_counter() - start)
    return Outcome(math.inf)
