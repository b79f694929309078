"""Compares each loss, the queues and the metrics with one process, and prints a table for a report."""

import argparse
import os
import platform
import sys
from importlib.metadata import version

import torch
import torch.distributed as dist

from ..comm.cpu_groups import gather_objects
from .trials import Outcome, Trial, all_trials


def start(use_cpu: bool, backend: str | None) -> torch.device:
    device = torch.device("cpu")
    if not use_cpu and (accelerator := torch.accelerator.current_accelerator(check_available=True)):
        device = torch.device(
            accelerator.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
        )
        torch.accelerator.set_device_index(device)
    dist.init_process_group(backend or dist.get_default_backend_for_device(device))
    return device


def describe(device: torch.device) -> str:
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("dml_dist", "torch", "pytorch-metric-learning")
    )
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    names, hosts = map(set, zip(*gather_objects((hardware, platform.node())), strict=True))
    backend = str(dist.get_backend())
    if backend == "nccl":
        backend += f" {'.'.join(map(str, torch.cuda.nccl.version()))} (CUDA {torch.version.cuda})"
    return (
        f"{packages}, Python {platform.python_version()}\n"
        f"Ranks: {dist.get_world_size()}, hosts: {len(hosts)}, devices: {', '.join(sorted(names))}, "
        f"backend: {backend}\n"
    )


def run(trial: Trial) -> tuple[list[str], bool]:
    """The trial's row of the table, with the worst of all ranks, and whether it passed."""
    outcome: Outcome | str
    try:
        outcome = trial.run()
    except Exception as error:
        outcome = f"{type(error).__name__} on rank {dist.get_rank()}: {' '.join(str(error).split())[:200]}"
    outcomes = gather_objects(outcome)
    if raised := [each for each in outcomes if isinstance(each, str)]:
        return [trial.name, trial.precision, "", "", "", f"FAILED: {raised[0]}"], False
    worst = max(each.error for each in outcomes)
    seconds = max(each.seconds or 0 for each in outcomes)
    passed = worst <= trial.limit
    figures = [f"{worst:.1e}", f"{trial.limit:.0e}", f"{1000 * seconds:.0f} ms" if seconds else ""]
    return [trial.name, trial.precision, *figures, "ok" if passed else "FAILED"], passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="torchrun ... -m dml_dist.check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="leave the accelerators out")
    parser.add_argument("--backend", help="by default that of the device: nccl for CUDA, gloo for a CPU")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it as you start your training, for example with torchrun --nproc-per-node gpu")
    device = start(arguments.cpu, arguments.backend)

    def show(text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)

    def show_row(cells: list[str]) -> None:
        show("| " + " | ".join(map(str.ljust, cells, (33, 9, 14, 5, 8, 6))) + " |")

    show(describe(device))
    show_row(["Check", "Precision", "Relative error", "Limit", "Time", "Result"])
    show_row(["---"] * 6)
    failures = 0
    for trial in all_trials(device):
        cells, passed = run(trial)
        show_row(cells)
        failures += not passed
    show(f"\n{failures} of the checks FAILED." if failures else "\nAll checks passed.")
    dist.barrier()  # a launcher ends all the ranks once one has failed, so the table must be out by then
    dist.destroy_process_group()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
