"""Imports point down the layers, pml has one door, and only `comm` talks to other ranks."""

import ast
import importlib.util
from pathlib import Path

import dml_dist

from .ranks import RankTestCase

PACKAGE = Path(dml_dist.__file__).parent
BELOW = {
    "errors": set(),
    "base": {"errors"},
    "comm": {"base", "errors"},
    "queues": {"base", "errors"},
    "fused": {"base", "errors"},
    "metrics": {"base", "errors"},
    "caching": {"comm", "base", "errors"},
    "objectives": {"fused", "queues", "base", "errors"},
    "pipeline": {"objectives", "fused", "queues", "comm", "base", "errors"},
    "pml": {"pipeline", "objectives", "fused", "queues", "base", "errors"},
}
TYPES_ALONE = {"torch.distributed.ProcessGroup"}


def imports():
    """(the first part of a file's name in the package, the full name of something that it imports)."""
    for file in PACKAGE.rglob("*.py"):
        *folders, name = file.relative_to(PACKAGE).with_suffix("").parts
        layer, package = [*folders, name][0], ".".join(["dml_dist", *folders])
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((layer, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((layer, f"{module}.{alias.name}") for alias in node.names)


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

        self.assertEqual(importers("pytorch_metric_learning"), {"pml"})
        self.assertEqual(importers("torch.distributed"), {"comm"})

    def test_the_top_of_the_package_is_public(self):
        homes = {
            getattr(dml_dist, name).__module__ for name in set(dml_dist.__all__) - {"errors", "integrations"}
        }
        files = {f"dml_dist.{file.stem}" for file in PACKAGE.glob("*.py")}
        self.assertEqual(files - homes, {"dml_dist.__init__", "dml_dist.errors", "dml_dist.testing"})
