"""The ids and the chunks of sentence-transformers' columns."""

import torch
from torch import nn

from dml_dist import InfoNCELoss
from dml_dist.integrations.sentence_transformers import Loss
from dml_dist.integrations.sentence_transformers.columns import row_ids, split_column
from tests.helpers.formulas import plain_infonce
from tests.helpers.models import assert_same_gradients, encoder
from tests.helpers.oracle import WIDTH, assert_close, randn
from tests.helpers.ranks import DEVICE, RankTestCase, starts_ranks

TOKENS = torch.tensor([[1, 2, 3], [2, 1, 0], [1, 2, 0]])
PADDED = {"input_ids": TOKENS, "attention_mask": TOKENS > 0}
BAGS = {"input_ids": TOKENS[TOKENS > 0], "offsets": torch.tensor([0, 3, 5])}
PACKED = {"input_ids": BAGS["input_ids"][None], "cu_seq_lens_q": torch.tensor([0, 3, 5, 7])}


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = encoder()

    def forward(self, features):
        return {"sentence_embedding": self.body(features["pixel_values"])}


@starts_ranks  # importing the framework would slow every one of torchrun's ranks
class TestColumns(RankTestCase):
    def test_a_text_s_id_depends_on_its_tokens_alone(self):
        left = torch.tensor([[9, 1, 2, 3], [9, 9, 2, 1], [9, 9, 1, 2]])
        typed = PADDED | {"token_type_ids": TOKENS * 0, "modality": "text"}
        for features in ({"input_ids": left, "attention_mask": left < 9}, BAGS, PACKED, typed):
            self.assertEqual(row_ids(features, 3).tolist(), row_ids(PADDED, 3).tolist())
        self.assertEqual(len(row_ids(PADDED, 3).unique()), 3)

    def test_every_feature_of_a_row_counts(self):
        alike, patches = {"input_ids": torch.ones(3, 2, dtype=torch.int64)}, torch.randn(5, 4)
        grids = torch.tensor([[1, 1, 2], [1, 1, 3], [1, 1, 2]])
        for features in (
            {"token_type_ids": torch.tensor([[0, 1], [1, 0], [0, 1]])},
            {"pixel_values": patches[[0, 1, 0]]},
            {"pixel_values": torch.cat([patches, patches[:2]]), "image_grid_thw": grids},
            {"paths": ["a", "b", "a"]},
        ):
            first, second, third = row_ids(alike | features, 3).tolist()
            self.assertTrue(first == third != second, features)
        self.assertIsNone(row_ids(alike | {"unknown": patches}, 3))

    def test_images_with_the_same_tokens_are_each_other_s_negatives(self):
        a, b = randn(5, WIDTH), randn(4, WIDTH, seed=1)[[0, 1, 2, 3, 0]]
        columns = [
            {"input_ids": torch.ones(5, 2, device=DEVICE).long(), "pixel_values": each} for each in (a, b)
        ]
        for chunk_size in (None, 2):
            ours, theirs = Vision(), encoder()
            value = Loss(ours, InfoNCELoss(), chunk_size=chunk_size)(columns)
            expected = plain_infonce(theirs(a), theirs(b), a[:0], [0, 1, 2, 3, 0], [], 0.05)
            value.backward(), expected.backward()
            assert_close(value, expected)
            assert_same_gradients(ours, theirs)

    def test_chunks_of_every_layout(self):
        for features, tokens in ((PADDED, [[1, 2]]), (BAGS, [1, 2]), (PACKED, [[1, 2]])):
            first, last = split_column(features | {"names": ["a", "b", "c"], "scale": torch.tensor(2)}, 2)
            self.assertEqual((last["input_ids"].tolist(), last["names"], last["scale"]), (tokens, ["c"], 2))
            ids = [row_ids(chunk | {"names": None}, rows) for chunk, rows in ((first, 2), (last, 1))]
            self.assertEqual(torch.cat(ids).tolist(), row_ids(PADDED, 3).tolist())
