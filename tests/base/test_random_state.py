"""Seeding one rank's draws touches only the generators that are restored."""

from unittest import mock

import torch

from dml_dist.base.random_state import per_rank_rng
from tests.helpers.ranks import RankTestCase


class TwoGpus:
    """The generator calls of torch.cuda, on two devices of which the second is current."""

    def __init__(self):
        self.states = [torch.tensor(0), torch.tensor(1)]

    def get_rng_state(self, device):
        return self.states[device.index]

    def set_rng_state(self, state, device):
        self.states[device.index] = state

    def manual_seed(self, seed):
        self.states[1] = torch.tensor(seed)

    def manual_seed_all(self, seed):
        self.states = [torch.tensor(seed)] * 2


class TestRandomState(RankTestCase):
    def test_other_gpus_keep_their_generators(self):
        gpus = TwoGpus()
        with (
            mock.patch("torch.get_device_module", return_value=gpus),
            mock.patch("torch.cuda.manual_seed_all", gpus.manual_seed_all),
            mock.patch("torch.accelerator.device_index"),
            per_rank_rng(3, torch.device("cuda", 1)),
        ):
            self.assertNotEqual(gpus.states[1], 1)
        self.assertEqual(gpus.states, [0, 1])

    def test_a_backend_from_outside_torch_needs_only_manual_seed_all(self):
        gpus = TwoGpus()
        backend = mock.Mock(["get_rng_state", "set_rng_state", "manual_seed_all"], wraps=gpus)
        with (
            mock.patch("torch.get_device_module", return_value=backend),
            mock.patch("torch.accelerator.device_index"),
            per_rank_rng(3, torch.device("cuda", 1)),
        ):
            self.assertNotEqual(gpus.states[1], 1)
        self.assertEqual(gpus.states[1], 1)
