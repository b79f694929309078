"""The examples and scripts, run as a user runs them."""

import itertools
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from dml_dist.examples import moco as moco_example
from tests.helpers.files import ROOT
from tests.helpers.launching import launch, torchrun
from tests.helpers.oracle import assert_close
from tests.helpers.ranks import RankTestCase, starts_ranks
from tests.helpers.trainers import WORDS, save_tiny_model

FAILING_TEST = """
import torch, dml_dist
from tests.helpers.ranks import RankTestCase, on_ranks

class Test(RankTestCase):
    @on_ranks(2)
    def test_a_fails_on_rank_1_before_a_collective(self):
        self.assertEqual(self.rank, 0)
        dml_dist.all_gather(torch.ones(1))

    @on_ranks(2)
    def test_b_passes(self):
        self.assertEqual(len(dml_dist.all_gather(torch.ones(1))), 2)
"""


def last_number(output):
    return float(output.split()[-1])


class TestExamples(RankTestCase):
    @starts_ranks
    def test_digits(self):
        output = torchrun("-m", "dml_dist.examples.digits")
        self.assertRegex(output.splitlines()[-1], r"^MAP@R 0\.\d{3}$")
        self.assertGreaterEqual(last_number(output), 0.9)
        for words in ("SupConLoss: blockwise", "all 2 rank(s) hold the same queue", "the gradients match"):
            self.assertIn(words, output)

    @starts_ranks
    def test_digits_without_a_launcher(self):
        self.assertGreater(last_number(launch("dml_dist.examples.digits", "--steps=60", ranks=None)), 0.7)

    @starts_ranks
    def test_moco_resumes_at_another_world_size(self):
        with tempfile.TemporaryDirectory() as folder:
            moco = ["dml_dist.examples.moco", "--checkpoint"]
            for name, steps in (("whole", 8), ("resumed", 5)):
                arguments = ["moco", f"--checkpoint={folder}/{name}.pt", f"--steps={steps}"]
                with (
                    mock.patch.object(sys, "argv", arguments),
                    mock.patch("torch.cuda.device_count", return_value=0),
                ):
                    moco_example.main()
            self.assertIn("resumed after step 5", launch(*moco, f"{folder}/resumed.pt", "--steps=8"))
            resumed, whole = (torch.load(f"{folder}/{name}.pt")["modules"] for name in ("resumed", "whole"))
        assert_close(resumed, whole, tolerance=1e-5)  # float32

    @starts_ranks
    def test_the_pml_project_gives_the_same_on_two_ranks_and_resumes(self):
        def run(folder, epochs, ranks):
            return launch(
                "dml_dist.examples.pml_project", f"--folder={folder}", f"--epochs={epochs}", ranks=ranks
            )

        with tempfile.TemporaryDirectory() as folder:
            alone, together = run(f"{folder}/alone", 1, None), run(f"{folder}/together", 1, 2)
            assert_close(
                last_number(together), last_number(alone), tolerance=2e-3
            )  # three decimals of float32
            resumed = run(f"{folder}/alone", 2, 2)
            self.assertTrue(resumed.startswith(alone) and last_number(resumed) > last_number(alone), resumed)
            self.assertIn("nothing is left to train", run(f"{folder}/alone", 2, None))

    @starts_ranks
    def test_two_towers(self):
        self.assertGreater(last_number(launch("dml_dist.examples.two_towers", "--steps=30")), 0.1)

    @starts_ranks
    def test_lightning_and_accelerate(self):
        for name in ("with_lightning", "with_accelerate"):
            self.assertGreater(last_number(launch(f"dml_dist.examples.{name}", "--epochs=3")), 0.6)

    @starts_ranks
    def test_text_retrieval_on_a_tiny_model_and_wordnet(self):
        with tempfile.TemporaryDirectory() as folder:
            save_tiny_model(Path(folder, "model"))
            lines = ["  1 a licence @ 1"]
            for number, words in enumerate(itertools.product(WORDS, repeat=3)):
                parent, gloss = number // 4, " ".join(words)
                head = f"{number} 03 n 02 {words[0]}_{words[1]} 0 {words[2]} 0 001 @ {parent} n 0000"
                lines.append(f'{head} | {gloss}; "in use"')
            Path(folder, "data.noun").write_text("\n".join(lines))
            Path(folder, "data.verb").touch()
            options = f"--model={folder}/model", "--steps=3", "--held-out=40"
            output = launch("dml_dist.examples.text_retrieval", folder, *options)
        before, after = map(float, re.findall(r"nDCG@10 .*: (0\.\d+)", output))
        self.assertGreater(min(before, after), 0)
        self.assertIn("over 40 held-out queries", output)

    @starts_ranks
    def test_the_readme_s_snippets(self):
        *scripts, test = re.findall(r"```python\n(.*?)```", ROOT.joinpath("README.md").read_text(), re.DOTALL)
        self.assertEqual(len(scripts), 2)
        with tempfile.TemporaryDirectory() as folder:
            for script in scripts:
                Path(folder, "train.py").write_text(script)
                values = re.findall(r"loss (\d+\.\d{4})", launch(f"{folder}/train.py"))
                self.assertEqual((len(values), len(set(values))), (2, 1))  # both ranks print the global loss
            Path(folder, "test_loss.py").write_text(f"{test}        print('checked')\n")
            self.assertEqual(torchrun("-m", "unittest", "test_loss", cwd=folder).count("checked"), 2)

    @starts_ranks
    def test_a_failure_on_one_of_torchrun_s_ranks_fails_the_run(self):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_failing.py").write_text(FAILING_TEST)
            with self.assertRaises(AssertionError) as raised:
                torchrun("-m", "unittest", "test_failing", cwd=folder)
        for words in ("--- on ranks [1] of 2 ---", "Ran 2 tests", "FAILED (failures=1)"):
            self.assertEqual(str(raised.exception).count(words), 1, raised.exception)
