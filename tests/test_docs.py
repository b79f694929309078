"""The documentation says what the code does."""

import inspect
import re

from pytorch_metric_learning import losses, miners

import dml_dist
from dml_dist import testing
from dml_dist.pml.routing import catalog
from tests.helpers.files import ROOT
from tests.helpers.ranks import RankTestCase
from tests.helpers.zoo import exported, make_loss, make_miner

CONTAINERS = ("CrossBatchMemory", "MultipleLosses", "SelfSupervisedLoss")


def route(module):
    return re.search(r"evaluation=\[\w+: (.*?)\]", repr(module))[1]


def actual_routes():
    for name in exported(losses):
        if name not in CONTAINERS:
            yield name, route(dml_dist.DistributedLossWrapper(make_loss(name), True))
    for name in exported(miners):
        miner = make_miner(name)
        fused = "blockwise as `miner=`, else " if catalog.MINERS[type(miner)].is_fused else ""
        yield name, fused + route(dml_dist.DistributedMinerWrapper(miner, True))


def documented_signatures():
    """(a name in dml_dist, its parameters). Indented lines are the methods of the class above them."""
    text = "".join(re.findall(r"```text\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL))
    owner = None
    for indent, name, parameters in re.findall(
        r"^( *)([\w.]*)\((.*)\)$", text.replace("\n" + " " * 8, " "), re.MULTILINE
    ):
        owner = owner if indent else name
        yield (owner + (name or ".forward"), f"self, {parameters}") if indent else (name, parameters)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class TestDocs(RankTestCase):
    def test_the_tables_of_losses_and_miners(self):
        rows = re.findall(r"^\| (.*) \| (`.*`) \|$", (ROOT / "docs/losses.md").read_text(), re.MULTILINE)
        listed = [(name, route) for route, names in rows for name in re.findall(r"\w+", names)]
        self.assertCountEqual(listed, actual_routes())

    def test_the_reference_has_every_public_name_once_with_its_signature(self):
        signatures = list(documented_signatures())
        public = {*dml_dist.__all__, *(f"testing.{name}" for name in testing.__all__)} - {
            "errors",
            "integrations",
        }
        self.assertCountEqual([name for name, _ in signatures if name in public], public)
        for name, parameters in signatures:
            documented = inspect.signature(eval(f"lambda {parameters}: None")).parameters.values()
            actual = inspect.signature(eval(name, vars(dml_dist))).parameters.values()
            self.assertEqual(list(documented), [each.replace(annotation=each.empty) for each in actual], name)
        for name, _ in inspect.getmembers(dml_dist.errors, inspect.isclass):
            self.assertIn(f"`{name}`", (ROOT / "docs/api.md").read_text())

    def test_links_lead_to_files_and_headings(self):
        for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/**/*.md")):
            prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
            for file, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", prose):
                target = page.parent / file if file else page
                self.assertTrue(
                    target.exists() and (not anchor or anchor in anchors(target)), (page.name, file, anchor)
                )

    def test_the_readme_links_to_every_page(self):
        for page in ROOT.glob("docs/*.md"):
            self.assertIn(f"(docs/{page.name})", (ROOT / "README.md").read_text())

    def test_the_changelog_starts_with_this_version(self):
        self.assertEqual(
            re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0],
            dml_dist.__version__,
        )
