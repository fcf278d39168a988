"""Saving under stock AdamW, and LazyAdamW beside other optimizers.

python benchmarks/optimizers.py [--data ratings.dat] [whole] [lazy] [quality]

`quality` needs a log, as for `torchdelta demo`.
"""

from __future__ import annotations

import argparse
import logging
import math
import tempfile
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from measuring import Results, alternating, seconds
from torch import nn, optim
from workload import EVERY, Workload, adagrad, train_step

import torchdelta as td
from torchdelta._compat import memory_of
from torchdelta.demo.experiment import auc
from torchdelta.demo.logs import read_log
from torchdelta.demo.train import BATCH_SIZE, Recommender

RATES, SEEDS, DEMO_EVERY = (0.001, 0.003, 0.01, 0.03, 0.1), range(3), 5

add = Results("optimizers").add


def with_dense_gradients(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.sparse = False
    return model


def whole(folder: str, _: argparse.Namespace) -> None:
    """1.15 GB of state. The peers read its memory in a way that the tracker does not see."""
    workload = Workload(tables=3)
    model, batches = with_dense_gradients(workload.model()), workload.batches(10_000)
    optimizer = optim.AdamW(model.parameters())
    hook = td.DeltaCheckpointing(
        f"{folder}/ours", td.DeltaTracker(model, optimizer), every=1, keep=1
    )

    def train(steps: int = EVERY) -> None:
        for _ in range(steps):
            train_step(model, optimizer, next(batches))

    train(1), hook.save(), train(1), hook.save(), train(1), hook.wait()
    moments = [each for state in optimizer.state.values() for each in state.values() if each.dim()]
    tensors = enumerate([*model.parameters(), *moments])
    state = {str(n): torch.frombuffer(memory_of(each), dtype=each.dtype) for n, each in tensors}
    copies = {key: tensor.clone() for key, tensor in state.items()}

    def ours() -> float:
        before = hook.stats()["total_stall_seconds"]
        hook.save(), train()
        late = seconds(hook._wait_for_write)  # As the next boundary would.
        hook.wait()
        return hook.stats()["total_stall_seconds"] - before + late

    def async_save() -> float:
        running: list[Any] = []
        stall = seconds(
            lambda: running.append(dcp.async_save(state, checkpoint_id=f"{folder}/dcp"))
        )
        train()
        return stall + seconds(running[0].result)

    def full_copy() -> float:
        return seconds(lambda: [copies[key].copy_(tensor) for key, tensor in state.items()])

    waits, copy, theirs = alternating(5, ours, full_copy, async_save)
    add("all waits under AdamW", waits, "a full copy", copy, "ms", at_most=1.3)
    add("all waits under AdamW", waits, "dcp.async_save", theirs, "ms", at_most=1)
    hook.close()


def lazy(folder: str, _: argparse.Namespace) -> None:
    workload = Workload()
    model, batches = workload.model(), workload.batches(1000)
    tables = list(model.tables.parameters())
    ours, theirs = (
        [td.LazyAdamW(model)],
        [optim.SparseAdam(tables), optim.AdamW(model.head.parameters())],
    )

    def update(optimizers: list[optim.Optimizer]) -> float:
        batch = next(batches)
        model.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(
            model(batch["ids"]), batch["labels"]
        ).backward()
        return seconds(lambda: [each.step() for each in optimizers])

    times = alternating(60, partial(update, ours), partial(update, theirs))
    add("LazyAdamW's step", times[0], "SparseAdam's", times[1], "ms", at_most=1.2)
    rows = []
    for optimizer in (*ours, adagrad(model)):
        tracker = td.DeltaTracker(model, optimizer)
        for batch in workload.batches(EVERY):
            train_step(model, optimizer, batch)
        rows.append(sum(map(len, tracker.get_unique_ids().values())))
    print(f"Dirty rows after {EVERY} steps: {rows[0]:,}, and {rows[1]:,} under Adagrad.")


def quality(folder: str, options: argparse.Namespace) -> None:
    """The demo's model and split. The rate is chosen on the tenth before the one that is scored."""
    if not options.data:
        return
    torch.set_num_threads(1)
    log = read_log(options.data)
    users, items, labels = map(torch.from_numpy, (log.users, log.items, log.labels()))
    tenth = math.ceil(log.rows / 10)

    def run(kind: Any, rate: float, seed: int, split: int, path: str = "") -> list[float]:
        torch.manual_seed(seed)
        model, times = with_dense_gradients(Recommender(log.num_users, log.num_items)), []
        optimizer = kind(model if kind is td.LazyAdamW else model.parameters(), lr=rate)
        hook = path and td.DeltaCheckpointing(
            path, td.DeltaTracker(model, optimizer), every=DEMO_EVERY
        )

        def step(some: slice) -> None:
            scores = model(users[some], items[some])
            nn.functional.binary_cross_entropy_with_logits(scores, labels[some]).backward()
            optimizer.step(), optimizer.zero_grad()

        for number, start in enumerate(range(0, split, BATCH_SIZE), 1):
            times.append(seconds(step, slice(start, min(start + BATCH_SIZE, split))))
            if hook and hook.maybe_save(number):
                hook.wait()
        with torch.no_grad():
            scored = slice(split, split + tenth)
            score = auc(model(users[scored], items[scored]).numpy(), labels[scored].numpy())
        sizes = [version.nbytes for version in td.list_versions(path)] if path else [0]
        return [score, np.median(times), np.mean(sizes)]

    for kind in (optim.AdamW, td.LazyAdamW):
        name, split = kind.__name__, log.rows - tenth
        rate = max(RATES, key=lambda rate: run(kind, rate, 0, split - tenth)[0])
        runs = np.array([run(kind, rate, seed, split, f"{folder}/{name}{seed}") for seed in SEEDS])
        print(
            f"{name} at lr={rate}: AUC {runs[:, 0].round(4).tolist()}, a step "
            f"{1e3 * runs[:, 1].mean():.2f} ms, a version {runs[:, 2].mean() / 1e6:.2f} MB"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (whole, lazy, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("torchdelta").setLevel(logging.ERROR)
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder, options)
