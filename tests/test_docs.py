"""The documentation says what the code does."""

import inspect
import re

from pytorch_metric_learning import losses, miners

import dml_dist
from dml_dist.pml.routing import catalog
from tests.helpers.files import ROOT
from tests.helpers.ranks import RankTestCase
from tests.helpers.zoo import exported, make_loss, make_miner

CONTAINERS = ("CrossBatchMemory", "MultipleLosses", "SelfSupervisedLoss")


def route(module):
    return re.search(r"evaluation=\[\w+: (.*?)\]", repr(module))[1]


def loss_rows():
    for name in exported(losses):
        if name not in CONTAINERS:
            loss = make_loss(name)
            reason = catalog.LOSSES[type(loss)].whole_because or ""
            yield f"| {name} | {route(dml_dist.DistributedLossWrapper(loss, True))} | {reason} |"


def miner_rows():
    for name in exported(miners):
        miner = make_miner(name)
        fused = "yes" if catalog.MINERS[type(miner)].is_fused else "no"
        reason = catalog.MINERS[type(miner)].whole_because or ""
        yield f"| {name} | {route(dml_dist.DistributedMinerWrapper(miner, True))} | {fused} | {reason} |"


class TestDocs(RankTestCase):
    def test_the_tables_of_losses_and_miners(self):
        listed = re.findall(r"^\| [A-Z]\w+[A-Z]\w+ \|.*", (ROOT / "docs/losses.md").read_text(), re.MULTILINE)
        self.assertEqual(listed, [*loss_rows(), *miner_rows()])

    def test_the_reference_has_every_public_name_and_argument(self):
        reference = (ROOT / "docs/api.md").read_text()
        for name in set(dml_dist.__all__) - {"errors", "integrations"}:
            (arguments,) = re.findall(rf"[`\n]{name}\((.*?)\)[`\n]", reference, re.DOTALL)
            parameters = list(inspect.signature(getattr(dml_dist, name)).parameters)
            self.assertEqual(re.findall(r"(?:^|,\s+)([a-z_]+)", arguments), parameters)
        for name, _ in inspect.getmembers(dml_dist.errors, inspect.isclass):
            self.assertIn(f"`{name}`", reference)

    def test_links_lead_to_files(self):
        for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
            prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
            for target in re.findall(r"\]\((?!https)([^)#]+)", prose):
                self.assertTrue((page.parent / target).exists(), f"{page.name}: {target}")
