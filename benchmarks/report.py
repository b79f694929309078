"""Markdown tables."""

import os
import platform
import re
from pathlib import Path

import torch

DOCS = Path(__file__).parent.parent / "docs" / "results"


def table(title, header, rows):
    """Prints each row as it is measured, and returns the whole."""
    lines = [f"## {title}", "", _row(header), "|" + "---|" * len(header)]
    print("\n" + "\n".join(lines), flush=True)
    for row in rows:
        lines.append(_row(row))
        print(lines[-1], flush=True)
    return "\n".join(lines)


def write(path, title, command, sections, hardware=None):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = processor[1] if processor else platform.machine()
    hardware = hardware or f"{name} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores"
    head = f"# {title}\n\nWritten by `{command}` on {hardware}, with torch {torch.__version__}."
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join([head, *sections]) + "\n")
    print(f"\nwrote {path}")


def ms(seconds):
    return f"{1000 * seconds:,.{2 if seconds < 0.01 else 0}f} ms"


def _row(cells):
    return "| " + " | ".join(map(str, cells)) + " |"
