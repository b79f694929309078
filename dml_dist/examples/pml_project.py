"""An ordinary pml script, with a trainer, a miner, a tester and the preset hooks. Run it again to resume.

pip install record-keeper tensorboard
python -m dml_dist.examples.pml_project
torchrun --nproc-per-node 2 -m dml_dist.examples.pml_project
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from pytorch_metric_learning import losses, miners, samplers, testers, trainers
from pytorch_metric_learning.utils import logging_presets
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from torch import nn
from torch.utils.data import TensorDataset

import dml_dist

from .common import EMBEDDING_SIZE, digits, launched, say

BATCH_SIZE = 40  # of all ranks together


def train(folder: Path, epochs: int, device: torch.device) -> None:
    torch.manual_seed(0)
    train_set, validation = (TensorDataset(*split.tensors[:2]) for split in digits())
    models = {
        "trunk": nn.Sequential(nn.Linear(64, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU()).to(device),
        "embedder": nn.Linear(128, EMBEDDING_SIZE).to(device),
    }
    optimizers = {
        f"{name}_optimizer": torch.optim.SGD(each.parameters(), 0.5) for name, each in models.items()
    }

    model_folder = folder / "models"
    model_folder.mkdir(parents=True, exist_ok=True)
    record_keeper, _, _ = logging_presets.get_record_keeper(str(folder / "logs"))
    hooks = logging_presets.get_hook_container(record_keeper)
    tester = testers.GlobalEmbeddingSpaceTester(
        end_of_testing_hook=hooks.end_of_testing_hook,
        accuracy_calculator=AccuracyCalculator(exclude=("AMI", "NMI"), k="max_bin_count", device=device),
        data_device=device,
        dataloader_num_workers=0,
    )
    trainer = trainers.MetricLossOnly(
        models,
        optimizers,
        BATCH_SIZE,
        {"metric_loss": losses.MultiSimilarityLoss()},
        train_set,
        mining_funcs={"tuple_miner": miners.MultiSimilarityMiner()},
        sampler=samplers.MPerClassSampler(train_set.tensors[1], 4, BATCH_SIZE, len(train_set)),
        data_device=device,
        dataloader_num_workers=0,
        end_of_iteration_hook=hooks.end_of_iteration_hook,
        end_of_epoch_hook=hooks.end_of_epoch_hook(tester, {"val": validation}, str(model_folder)),
    )

    dml_dist.integrations.pml.prepare(trainer, tester, hooks)

    start = hooks.load_latest_saved_models(trainer, str(model_folder), device)
    if start > epochs:
        say(f"{folder} already holds {start - 1} epochs: nothing is left to train")
        return
    # pml saves no generator, so a resumed run would draw the first epoch's batches again.
    np.random.seed(start)
    trainer.train(start, epochs)
    history = hooks.get_accuracy_history(tester, "val")
    for epoch, value in zip(*history.values(), strict=True):
        say(f"epoch {epoch:3d}  MAP@R {value:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--folder", type=Path, default=Path("pml_project"), help="for the models and records")
    arguments = parser.parse_args()
    with launched() as device:  # calls init_process_group
        train(arguments.folder, arguments.epochs, device)


if __name__ == "__main__":
    main()
