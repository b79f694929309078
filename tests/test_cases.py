"""A failure inside a loop names its case."""

import unittest

from tests.helpers.cases import naming_cases
from tests.helpers.ranks import RankTestCase


def divide_by_each(tables):
    for name, (divisor, _) in tables.items():
        assert 1 / divisor, name


class TestNamingCases(RankTestCase):
    def test_the_loops_around_a_failure_are_named_and_finished_ones_are_not(self):
        with self.assertRaises(AssertionError) as caught, naming_cases():
            for finished in (1, 2):
                divide_by_each({"fine": (finished, 0)})
            for efficient in (False, True):
                divide_by_each({"first": (1, 0), "second": (int(not efficient), 0)})
        case = "in the case:\n  efficient = True\n  name = 'second'\n  divisor = 0"
        self.assertEqual(str(caught.exception), f"division by zero\n{case}")

    def test_a_skip_stays_a_skip(self):
        with self.assertRaises(unittest.SkipTest), naming_cases():
            for reason in ("no GPU",):
                self.skipTest(reason)
