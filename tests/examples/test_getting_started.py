"""docs/getting-started.md: its script, after each of its changes, prints what the page says."""

import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

from tests.helpers.files import ROOT
from tests.helpers.launching import launch
from tests.helpers.oracle import assert_close
from tests.helpers.ranks import RankTestCase, starts_ranks


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/getting-started.md").read_text(), re.DOTALL)


def scripts():
    """The first script, and then the one after each step."""
    (script,) = blocks("python")
    yield script
    for diff in blocks("diff"):
        for hunk in diff.split("@@\n"):
            old, new = (
                "".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-"
            )
            assert f"\n{script}".count(f"\n{old}") == 1, old
            script = f"\n{script}".replace(f"\n{old}", f"\n{new}")[1:]
        yield script


def run_in(folder):
    os.chdir(folder)
    if os.environ.get("RANK", "0") != "0":
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115  the page shows rank 0's output
    globals()["_kept"] = runpy.run_path("train.py")  # as in tests.helpers.launching


def output_of(script, folder, ranks):
    Path(folder, "train.py").write_text(script)
    return launch(run_in, folder, ranks=ranks)


def numbers(text):
    return [float(number) for number in re.findall(r"\d\.\d{3}", text)]


class TestGettingStarted(RankTestCase):
    @starts_ranks
    def test_each_step(self):
        first, sampled, under_ddp, wrapped, evaluated, saved = scripts()
        alone, too_few_negatives = map(numbers, blocks("text"))
        with tempfile.TemporaryDirectory() as folder:
            self.assertEqual(len(numbers(output_of(first, folder, None))), 3)
            for script, ranks, expected in (
                (sampled, None, alone),
                (under_ddp, 2, too_few_negatives),
                (wrapped, 2, alone),
                (evaluated, 2, alone),
                (saved.replace("range(start, 2)", "range(start, 1)"), 2, None),
                (saved, None, alone[1:]),  # resumes under plain python
            ):
                printed = numbers(output_of(script, folder, ranks))
                if expected:
                    assert_close(printed, expected, script, tolerance=1e-3)  # three decimals are printed
            self.assertIn("nothing is left to train", output_of(saved, folder, 2))
