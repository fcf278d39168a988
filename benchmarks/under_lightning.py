"""The callback beside Lightning's own asynchronous checkpoints, on the standard workload.

python benchmarks/under_lightning.py [--checkpoints 120]
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from measuring import Results
from saving import COPY_MAY_RUN
from torch import nn
from torch.utils.data import DataLoader
from training import Trainer
from workload import EVERY, Workload

from torchdelta import optimizer_steps
from torchdelta.lightning import DeltaCheckpoint
from torchdelta.snapshot.rebase import Rebase

add = Results("lightning").add

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
WARM_UP = 2  # Blocks, of which the first ends with the first base.


class Module(pl.LightningModule):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.model, self.optimizer = trainer.model, trainer.optimizer

    def training_step(self, batch: Any, _: int) -> torch.Tensor:
        scores = self.model(batch["ids"])
        return nn.functional.binary_cross_entropy_with_logits(scores, batch["labels"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer


class Blocks(pl.Callback):
    """Times each block of steps with its checkpoint. `between` runs just before that is due."""

    def __init__(self, between: Callable[[], object] = int, shift: int = 0) -> None:
        self.seconds, self._between, self._shift, self._began = list[float](), between, shift, 0.0

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step % EVERY == EVERY - 1 - self._shift:
            self.seconds += [time.perf_counter() - self._began] if self._began else []
            self._between()
            self._began = time.perf_counter()


def fit(module: Module, batches: list[Any], *callbacks: pl.Callback, **options: Any) -> None:
    saves = len(callbacks) > 1
    options |= {"callbacks": list(callbacks), "enable_checkpointing": saves, **QUIET}
    loader = DataLoader(batches, batch_size=None)
    pl.Trainer(accelerator="cpu", max_epochs=1, **options).fit(module, loader)


def beside_plain(
    trainer: Trainer, batches: list[Any], saver: pl.Callback, **options: Any
) -> tuple[list[float], list[float]]:
    """Each block's seconds, and those of a fit with no checkpoints that trains the same memory."""
    twin, plain = Module(trainer.twin()), list[float]()

    def plain_block() -> None:
        start, blocks = EVERY * len(plain), Blocks(shift=EVERY - 3)
        COPY_MAY_RUN.clear()
        with mock.patch.object(optimizer_steps, "_LISTENERS", {}):
            fit(twin, (batches * 2)[start : start + EVERY + 3], blocks)
        COPY_MAY_RUN.set()
        plain.extend(blocks.seconds)

    fit(Module(trainer), batches, blocks := Blocks(plain_block), saver, **options)
    return blocks.seconds[WARM_UP:], plain[WARM_UP : len(blocks.seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Workload.add_arguments(parser)
    parser.add_argument("--checkpoints", type=int, default=120)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    workload, write, peer = Workload.of(options), Rebase._write, "Lightning with no checkpoints"
    trainer = Trainer(workload)
    batches = list(workload.batches((WARM_UP + options.checkpoints + 1) * EVERY))
    Rebase._write = lambda *args: COPY_MAY_RUN.wait() and write(*args)  # Not in the peer's time.
    with tempfile.TemporaryDirectory() as folder:
        ours, plain = beside_plain(trainer, batches, DeltaCheckpoint(folder, every=EVERY, keep=2))
    add("10 steps under Lightning", ours, peer, plain, "ms", at_most=1 / 0.9, average=np.mean)
    with tempfile.TemporaryDirectory() as folder:
        saver = ModelCheckpoint(folder, every_n_train_steps=EVERY)
        few = batches[: (WARM_UP + 4) * EVERY]  # Its writes queue up in memory, with no bound.
        full, plain = beside_plain(trainer, few, saver, plugins=[AsyncCheckpointIO()])
    add("The same with AsyncCheckpointIO", full, peer, plain, "ms", average=np.mean)


if __name__ == "__main__":
    main()
