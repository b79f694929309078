"""Fine-tune a sentence encoder to find a word from its definition (`pip install ".[sentence-transformers]"`).

torchrun --nproc-per-node 2 -m dml_dist.examples.text_retrieval /usr/share/wordnet

The folder is that of Debian's wordnet-base: WordNet 3.0, by Princeton University. A query is a definition,
and its document is the words that it defines. Its hard negative is mined with `search`, or is a sibling:
another kind of the same thing.
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import dml_dist
from dml_dist.integrations.sentence_transformers import Loss

from .common import launched, own_share, say

BATCH_SIZE = 64  # over all the ranks
MINING_DEPTH = 100
MINING_MARGIN = 0.05


class Sense(NamedTuple):
    definition: str
    words: str
    parent: str


def read_senses(folder: Path) -> list[Sense]:
    """The nouns and verbs that are a kind of something."""
    senses = []
    for name in ("data.noun", "data.verb"):
        for line in (folder / name).read_text(encoding="utf-8").splitlines():
            head, _, gloss = line.partition(" | ")
            fields = head.split()
            if not line.startswith(" ") and "@" in fields:
                words = ", ".join(fields[4 : 4 + 2 * int(fields[3], 16) : 2]).replace("_", " ")
                senses.append(Sense(gloss.split(";")[0].strip(), words, name + fields[fields.index("@") + 1]))
    return senses


def with_siblings(senses: list[Sense]) -> list[dict[str, str]]:
    """In a fixed random order."""
    draw, families = random.Random(0), dict[str, list[str]]()
    for sense in senses:
        families.setdefault(sense.parent, []).append(sense.words)
    rows = []
    for definition, words, parent in draw.sample(senses, len(senses)):
        if siblings := [other for other in families[parent] if other != words]:
            rows.append({"query": definition, "document": words, "negative": draw.choice(siblings)})
    return rows


def with_mined_negatives(model: Any, rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """Among the rows' documents and siblings: the nearest that scores clearly below the right answer."""
    texts = sorted({row[column] for row in rows for column in ("document", "negative")})
    own_rows = [rows[place] for place in own_share(torch.arange(len(rows)))]
    queries = embedded(model, [row["query"] for row in own_rows])
    answers = [row["document"] for row in own_rows]
    own_texts = [texts[place] for place in own_share(torch.arange(len(texts)))]
    depth = min(MINING_DEPTH, len(texts) - 1)
    scores, indices = dml_dist.search(
        queries, embedded(model, own_texts), depth, ids=answers, ref_ids=own_texts
    )
    limits = torch.cosine_similarity(queries, embedded(model, answers)) - MINING_MARGIN
    too_close = (scores > limits[:, None]).sum(1, keepdim=True)
    mined = dml_dist.all_gather(indices.gather(1, too_close.clamp(max=depth - 1)).flatten())
    return [row | {"negative": texts[place]} for row, place in zip(rows, mined.tolist(), strict=True)]


def embedded(model: Any, texts: list[str]) -> torch.Tensor:
    return model.encode(texts, batch_size=128, convert_to_tensor=True)


def ndcg_at_10(model: Any, rows: list[dict[str, str]]) -> float:
    """Each query searches the documents and negatives of all of them. Ids are made of the texts."""
    own = slice(dist.get_rank(), None, dist.get_world_size())
    queries = [row["query"] for row in rows[own]]
    documents = sorted({row[column] for row in rows for column in ("document", "negative")})[own]
    relevance: dict[str, dict[str, int]] = {}
    for row in rows:
        relevance.setdefault(f"defining {row['query']}", {})[row["document"]] = 1
    found, among = embedded(model, queries), embedded(model, documents)
    metrics = dml_dist.evaluate_retrieval(
        found,
        ref_emb=among,
        ids=[f"defining {query}" for query in queries],
        ref_ids=documents,
        relevance=relevance,
    )
    return metrics["ndcg_at_10"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wordnet", type=Path, help="the folder with data.noun and data.verb")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--negatives", choices=("mined", "siblings", "none"), default="mined")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--held-out", type=int, default=3000, help="the number of queries to evaluate on")
    parser.add_argument(
        "--peer", action="store_true", help="train with sentence-transformers' own loss instead"
    )
    args = parser.parse_args()
    if not (args.wordnet / "data.noun").exists():
        parser.error(f"{args.wordnet} has no data.noun. On Debian: apt-get install wordnet-base")

    with launched() as device, tempfile.TemporaryDirectory() as folder:
        rows = with_siblings(read_senses(args.wordnet))
        held_out, train = rows[: args.held_out], rows[args.held_out :][: args.steps * BATCH_SIZE]
        settings = SentenceTransformerTrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=max(1, BATCH_SIZE // dist.get_world_size()),
            learning_rate=5e-5,
            warmup_steps=args.steps // 10,
            use_cpu=device.type == "cpu",
            ddp_backend=dist.get_backend() if dist.get_world_size() > 1 else None,
            logging_steps=20,
            save_strategy="no",
            report_to=[],
        )
        model = SentenceTransformer(args.model, device=str(device))
        say(f"nDCG@10 before, over {len(held_out):,} held-out queries: {ndcg_at_10(model, held_out):.4f}")
        dataset = Dataset.from_list(
            with_mined_negatives(model, train) if args.negatives == "mined" else train
        )
        if args.negatives == "none":
            dataset = dataset.remove_columns("negative")
        loss: torch.nn.Module = Loss(model, dml_dist.InfoNCELoss(temperature=0.05))
        if args.peer:
            loss = MultipleNegativesRankingLoss(model, scale=20, gather_across_devices=True)
        SentenceTransformerTrainer(model, settings, train_dataset=dataset, loss=loss).train()
        say(f"nDCG@10 after: {ndcg_at_10(model, held_out):.4f}")


if __name__ == "__main__":
    main()
