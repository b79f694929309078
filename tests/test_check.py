"""`python -m dml_dist.check` passes here, and fails where something is wrong."""

import sys
from unittest import mock

from dml_dist.check import __main__ as check
from dml_dist.check import cases, trials
from tests.helpers.launching import launch
from tests.helpers.ranks import RankTestCase, starts_ranks


def with_few_rows():
    mock.patch.multiple(trials, ROWS=300, QUEUE_ROWS=400, ABSENCE_TIMEOUT=1).start()
    mock.patch.object(cases, "QUEUE_ROWS", 400).start()
    sys.argv = ["check"]


def as_it_is():
    with_few_rows()
    sys.exit(check.main())


def with_faults():
    with_few_rows()
    kept = {name: cases.CASES[name] for name in ("SupCon, efficient=False", "SupCon, efficient=True")}
    with (
        mock.patch.object(trials, "CASES", kept),
        mock.patch("dml_dist.pipeline.placement.scale_gradient_by_world_size", lambda _, rows: rows),
        mock.patch.object(trials, "evaluate_retrieval", side_effect=MemoryError("no room")),
    ):
        sys.exit(check.main())


class TestCheck(RankTestCase):
    @starts_ranks
    def test_it_passes_on_uneven_ranks(self):
        printed = launch(as_it_is, ranks=3)
        self.assertRegex(printed, "dml_dist .*, torch .*\nRanks: 3, hosts: 1, devices: cpu, backend: gloo")
        self.assertEqual(printed.count("| ok "), 2 * len(cases.CASES) + 5)

    @starts_ranks
    def test_it_fails_for_a_wrong_gradient_and_for_an_error(self):
        with self.assertRaisesRegex(AssertionError, r"exit codes \[.*1") as raised:
            launch(with_faults)
        for row in (
            "efficient=False .* float32 .* ok",
            "efficient=True .* float32 .* 5.0e-01 .* FAILED",
            "evaluate_retrieval .* FAILED: MemoryError on rank 0: no room",
            "3 of the checks FAILED",
        ):
            self.assertRegex(str(raised.exception), row)
