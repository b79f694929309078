"""A tiny text model, and settings for Hugging Face's trainers."""

from pathlib import Path

import torch
import torch.distributed as dist

from dml_dist.integrations.sentence_transformers import Loss
from tests.helpers.models import encoder
from tests.helpers.oracle import WIDTH, assert_close, labelled

WORDS = "abcdefgh"


def settings(folder, **changes):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    plain = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_steps": 1}
    return {"output_dir": folder, "use_cpu": True, "ddp_backend": "gloo"} | quiet | plain | sizes | changes


def save_tiny_model(folder, kind=None, **changes):
    from transformers import BertConfig, BertModel, BertTokenizer

    torch.manual_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {
        "hidden_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.5}
    (kind or BertModel)(BertConfig(vocab_size=len(tokens), **sizes | changes, **still)).save_pretrained(
        folder
    )
    BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}).save_pretrained(folder)


def tiny_model(folder):
    from sentence_transformers import SentenceTransformer

    folder = Path(folder, "model")
    if dist.get_rank() == 0 and not folder.exists():
        save_tiny_model(folder)
    dist.barrier()
    return SentenceTransformer(str(folder), device="cpu").double()


def texts(rows, seed):
    """Of different lengths, and with duplicates."""
    draws = torch.randint(len(WORDS), (rows, 2), generator=torch.Generator().manual_seed(seed)).tolist()
    return [" ".join(WORDS[first : first + 1 + length % 3]) for first, length in draws]


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoder()

    def forward(self, rows, labels=None):
        return {"embeddings": self.encoder(rows)}


def st_trainer(folder, columns, build, chunk_size=None, **changes):
    return st_trainer_of(
        folder, columns, lambda model: Loss(model, build(), chunk_size=chunk_size), **changes
    )


def st_trainer_of(folder, columns, loss_of, **changes):
    """`columns` are one dataset's, or those of several by name."""
    from datasets import Dataset, DatasetDict
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments

    arguments = SentenceTransformerTrainingArguments(**settings(folder, **changes))
    if all(isinstance(each, dict) for each in columns.values()):
        data = DatasetDict({name: Dataset.from_dict(each) for name, each in columns.items()})
    else:
        data = Dataset.from_dict(columns)
    model = tiny_model(folder)
    loss = loss_of(model)
    trainer = SentenceTransformerTrainer(model, arguments, train_dataset=data, eval_dataset=data, loss=loss)
    collate, trainer.seen = trainer.data_collator, []
    trainer.data_collator = type(collate).__new__(
        type("VisibleRows", (type(collate),), {"__call__": _recording(trainer)})
    )
    vars(trainer.data_collator).update(vars(collate))
    return trainer


def _recording(trainer):
    def collate(self, rows):
        trainer.seen.append(rows)
        return super(type(self), self).__call__(rows)

    return collate


def assert_took_an_sgd_step(trained, reference, loss):
    loss.backward()
    for mine, weight in zip(trained.parameters(), reference.parameters(), strict=True):
        assert_close(mine, weight if weight.grad is None else weight - 0.1 * weight.grad)


def plain_trainer(folder, loss_fn, rows=8, kind=None, **changes):
    from transformers import Trainer, TrainingArguments

    data = [{"rows": row, "labels": label} for row, label in zip(*labelled(rows).values(), strict=True)]
    return (kind or Trainer)(
        Embedder(),
        TrainingArguments(**settings(folder, **changes)),
        train_dataset=data,
        eval_dataset=data,
        compute_loss_func=lambda outputs, labels, **_: loss_fn(outputs["embeddings"], labels),
    )
