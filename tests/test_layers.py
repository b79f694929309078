"""Imports point down the layers, and only `comm` issues collectives."""

import ast
import collections
import graphlib
import importlib.util
from pathlib import Path

import dml_dist
from tests.helpers.files import ROOT
from tests.helpers.ranks import RankTestCase, slow

PACKAGE = Path(dml_dist.__file__).parent
LAYERS = (
    *("errors", "base", "comm", "sharding", "queues", "fused", "pipeline", "losses", "pml"),
    *("caching", "retrieval", "data", "integrations", "testing", "check"),
)


def modules(folder):
    """(the full name, the syntax tree) of each file."""
    for file in folder.rglob("*.py"):
        yield ".".join(file.relative_to(folder.parent).with_suffix("").parts), ast.parse(file.read_text())


def imported_by(name, tree):
    """The full names of all that a file imports, even inside a function or for types alone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), name.rpartition(".")[0]
            )
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports():
    """(the first part of a file's name in the package, the full name of something that it imports)."""
    for name, tree in modules(PACKAGE):
        yield from ((name.split(".")[1], imported) for imported in imported_by(name, tree))


class TestLayers(RankTestCase):
    def test_imports_point_down(self):
        for layer, name in imports():
            if layer in LAYERS and name.startswith("dml_dist."):
                self.assertIn(
                    name.split(".")[1], LAYERS[: LAYERS.index(layer) + 1], f"{layer} imports {name}"
                )

    def test_the_top_of_the_package_has_two_files_and_the_layers(self):
        files = {file.stem for file in PACKAGE.glob("*.py")}
        folders = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
        self.assertEqual(files, {"__init__", "errors"})
        self.assertEqual(files | folders, {"__init__", "examples", *LAYERS})

    @slow
    def test_who_imports_pml_and_the_collectives(self):
        of_pml = {layer for layer, name in imports() if name.startswith("pytorch_metric_learning")}
        of_collectives = {layer for layer, name in imports() if name == "torch.distributed"}
        self.assertEqual(
            (of_pml, of_collectives),
            ({"pml", "integrations", "check", "examples"}, {"comm", "check", "examples"}),
        )

    @slow
    def test_no_files_import_each_other_in_a_circle(self):
        trees = dict(modules(PACKAGE))
        graph = {
            name: {
                file
                for each in imported_by(name, tree)
                for file in (each, each.rpartition(".")[0])
                if file in trees
            }
            for name, tree in trees.items()
        }
        self.assertIn("dml_dist.pml.routing.catalog", graph["dml_dist.pml.routing.routes"])
        graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the files

    @slow
    def test_no_backward_is_compiled(self):
        """Inside a compiled step, torch.compile would trace it, with its collectives."""
        for name, tree in modules(PACKAGE):
            for node in ast.walk(tree):
                if (
                    isinstance(node, ast.FunctionDef)
                    and node.name == "backward"
                    and node.args.args[0].arg == "ctx"
                ):
                    self.assertIn("torch.compiler.disable", map(ast.unparse, node.decorator_list), name)

    @slow
    def test_no_two_classes_share_a_name(self):
        names = collections.Counter(
            node.name
            for name, tree in modules(PACKAGE)
            for node in tree.body
            if isinstance(node, ast.ClassDef) and ".examples." not in name
        )
        self.assertEqual([name for name, count in names.items() if count > 1], [])

    @slow
    def test_tests_share_code_only_through_the_helpers(self):
        for name, tree in modules(ROOT / "tests"):
            for imported in imported_by(name, tree):
                self.assertTrue(
                    imported.startswith("tests.helpers") or not imported.startswith("tests"), name
                )
