"""A tiny text model, and settings for Hugging Face's trainers."""

from pathlib import Path

import torch
import torch.distributed as dist

from tests.helpers.models import encoder
from tests.helpers.oracle import WIDTH

WORDS = "abcdefgh"


def settings(folder, **changes):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    plain = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_steps": 1}
    return {"output_dir": folder, "use_cpu": True, "ddp_backend": "gloo"} | quiet | plain | sizes | changes


def save_tiny_model(folder):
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
    BertModel(BertConfig(vocab_size=len(tokens), **sizes, **still)).save_pretrained(folder)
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
