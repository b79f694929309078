"""The project's files."""

import io
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
