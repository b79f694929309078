"""Running a snippet of the docs."""

import re
import types

import torch
from pytorch_metric_learning import losses, miners

import dml_dist
from tests.helpers.files import ROOT


def run(page, words, **names):
    """The one snippet of the page that has these words. Returns what it has defined."""
    text = ROOT.joinpath("docs", f"{page}.md").read_text()
    (snippet,) = (code for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if words in code)
    names = {
        "dml_dist": dml_dist,
        "losses": losses,
        "miners": miners,
        "torch": torch,
        "__name__": __name__,
    } | names
    exec(snippet, names)
    return types.SimpleNamespace(**names)
