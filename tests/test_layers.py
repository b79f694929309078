"""Imports point down the layers, pml has one door, and only `comm` talks to other ranks."""

import ast
import collections
import graphlib
import importlib.util
from pathlib import Path

import dml_dist
from tests.helpers.files import ROOT
from tests.helpers.ranks import RankTestCase

PACKAGE = Path(dml_dist.__file__).parent
BELOW = {
    "errors": set(),
    "base": {"errors"},
    "comm": {"base", "errors"},
    "queues": {"comm", "base", "errors"},
    "fused": {"base", "errors"},
    "searching": {"comm", "base", "errors"},
    "metrics": {"searching", "comm", "base", "errors"},
    "caching": {"comm", "base", "errors"},
    "objectives": {"fused", "queues", "base", "errors"},
    "pipeline": {"objectives", "fused", "queues", "comm", "base", "errors"},
    "losses": {"pipeline", "objectives", "fused", "queues", "base", "errors"},
    "pml": {"pipeline", "objectives", "fused", "queues", "base", "errors"},
}
TYPES_ALONE = {"torch.distributed.ProcessGroup"}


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
            if layer in BELOW and name.startswith("dml_dist."):
                self.assertIn(name.split(".")[1], {layer, *BELOW[layer]}, f"{layer} imports {name}")

    def test_who_imports_pml_and_torch_distributed(self):
        def importers(package):
            found = {
                layer for layer, name in imports() if name.startswith(package) and name not in TYPES_ALONE
            }
            return found - {"examples"}  # which are users

        self.assertEqual(importers("pytorch_metric_learning"), {"pml", "wrapper", "two_tower"})
        self.assertEqual(importers("torch.distributed"), {"comm", "clipping"})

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
        self.assertIn("dml_dist.pml.catalog", graph["dml_dist.pml.routes"])
        graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the files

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

    def test_no_two_classes_share_a_name(self):
        names = collections.Counter(
            node.name
            for name, tree in modules(PACKAGE)
            for node in tree.body
            if isinstance(node, ast.ClassDef) and ".examples." not in name
        )
        self.assertEqual([name for name, count in names.items() if count > 1], [])

    def test_tests_share_code_only_through_the_helpers(self):
        for name, tree in modules(ROOT / "tests"):
            for imported in imported_by(name, tree):
                self.assertTrue(
                    imported.startswith("tests.helpers") or not imported.startswith("tests"), name
                )
