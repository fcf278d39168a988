"""The callback beside Lightning's own asynchronous checkpoints, on the standard workload.

python benchmarks/under_lightning.py [--rounds 5]
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
import warnings
from functools import partial
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from measuring import Results, alternating
from torch import nn
from torch.utils.data import DataLoader
from workload import EVERY, Workload, adagrad

from torchdelta.lightning import DeltaCheckpoint

add = Results("lightning").add

WARM_UP = 2 * EVERY


class Module(pl.LightningModule):
    """It keeps one optimizer over all fits, so that each trains the same memory."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model = workload.model()
        self.optimizer, self.times = adagrad(self.model), list[float]()

    def training_step(self, batch: Any, _: int) -> torch.Tensor:
        self.times.append(time.perf_counter())
        scores = self.model(batch["ids"])
        return nn.functional.binary_cross_entropy_with_logits(scores, batch["labels"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer


def step_seconds(module: Module, batches: list[Any], kind: str) -> float:
    """The mean over one fit, after its first checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"enable_checkpointing": False}
        if kind == "deltas":
            options = {"callbacks": DeltaCheckpoint(folder, every=EVERY, keep=2)}
        elif kind == "full":
            saver = ModelCheckpoint(folder, every_n_train_steps=EVERY)
            options = {"callbacks": saver, "plugins": [AsyncCheckpointIO()]}
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        module.times, loader = [], DataLoader(batches, batch_size=None)
        pl.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options).fit(module, loader)
    return float(np.diff(module.times)[WARM_UP:].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Workload.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--checkpoints", type=int, default=60, help="in each fit, with a new base")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    workload = Workload.of(options)
    module = Module(workload)
    batches = list(workload.batches(WARM_UP + options.checkpoints * EVERY + 1))
    fit = partial(step_seconds, module)
    fit(batches[: 10 * EVERY], "none")
    plain, ours = alternating(
        options.rounds, *(partial(fit, batches, k) for k in ("none", "deltas"))
    )
    add("A step under Lightning", ours, "one with no checkpoints", plain, "ms", at_most=1 / 0.9)
    # Its writes queue up with no bound, so a longer fit would run out of memory.
    few = batches[: WARM_UP + 2 * EVERY + 1]
    plain, full = alternating(2, *(partial(fit, few, k) for k in ("none", "full")))
    add("The same with AsyncCheckpointIO", full, "one with no checkpoints", plain, "ms")


if __name__ == "__main__":
    main()
