"""Naming the case at which a loop failed. subTest would go on, with ranks that are out of step."""

import ast
import contextlib
import inspect
import textwrap
import traceback
import unittest
from pathlib import Path

from tests.helpers.files import ROOT


@contextlib.contextmanager
def naming_cases():
    """Adds to a failure the variables of the tests' `for` loops that it happened in."""
    try:
        yield
    except unittest.SkipTest:
        raise
    except Exception as error:
        variables = [
            f"\n  {name} = {_describe(value)}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            for name, value in _loop_variables(frame, line).items()
        ]
        if variables:
            raise AssertionError(f"{error}\nin the case:{''.join(variables)}") from error
        raise


def _loop_variables(frame, line):
    file = Path(frame.f_code.co_filename)
    if not file.is_relative_to(ROOT / "tests"):
        return {}
    names = [
        name.id
        for loop in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(loop, ast.For) and loop.body[0].lineno <= line <= loop.end_lineno
        for name in ast.walk(loop.target)
        if isinstance(name, ast.Name)
    ]
    return {name: frame.f_locals[name] for name in names if name in frame.f_locals and name != "_"}


def _describe(value):
    if inspect.isfunction(value):
        return f"{value.__name__} from line {value.__code__.co_firstlineno}"
    return textwrap.shorten(repr(value), 200)
