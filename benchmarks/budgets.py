"""A replica's AUC against the bytes published, under several budgets.

python benchmarks/budgets.py --data ratings.dat [--chart FILE]
"""

from __future__ import annotations

import argparse
import math
import tempfile
from unittest import mock

import numpy as np
import torch
from matplotlib.figure import Figure
from measuring import RESULTS
from torch import nn

import torchdelta as td
from torchdelta.demo.experiment import auc
from torchdelta.demo.logs import read_log
from torchdelta.demo.train import BATCH_SIZE, LEARNING_RATE, Recommender
from torchdelta.snapshot import quota

BUDGETS, SEEDS, EVERY = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.048), range(3), 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True)
parser.add_argument("--chart", default=RESULTS / "budgets.png")
options = parser.parse_args()

torch.set_num_threads(1)
torch.sparse.check_sparse_tensor_invariants.disable()
log = read_log(options.data)
users, items, labels = map(torch.from_numpy, (log.users, log.items, log.labels()))
split = log.rows - math.ceil(log.rows / 10)


def run(budget: float | None, seed: int) -> tuple[float, float]:
    """Kilobytes for each version but the first, and a replica's AUC before the last comes."""
    torch.manual_seed(seed)
    model, replica = (Recommender(log.num_users, log.num_items) for _ in range(2))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)
    with tempfile.TemporaryDirectory() as path:
        tracker = td.DeltaTracker(model, optimizer)
        publisher = td.DeltaPublish(path, tracker, every=EVERY, budget=budget)
        publisher.publish(0)
        for step, some in enumerate(torch.arange(split).split(BATCH_SIZE), 1):
            scores = model(users[some], items[some])
            nn.functional.binary_cross_entropy_with_logits(scores, labels[some]).backward()
            optimizer.step(), optimizer.zero_grad(), publisher.maybe_publish(step)
        publisher.wait(), td.Subscriber(path, replica).poll()
        sizes = [each.nbytes for each in td.list_versions(path)[1:]]
        publisher.close()
    with torch.no_grad():
        scores = replica(users[split:], items[split:])
    return np.mean(sizes) / 1e3, auc(scores.numpy(), labels[split:].numpy())


def measure(name: str, budgets: tuple[float | None, ...]) -> np.ndarray:
    found = np.array([np.mean([run(each, seed) for seed in SEEDS], axis=0) for each in budgets])
    for budget, (size, score) in zip(budgets, found, strict=True):
        print(f"{name}, budget={budget}: {size:.1f} kB a version, AUC {score:.4f}", flush=True)
    return found


def noise(_: object, rows: np.ndarray) -> torch.Tensor:
    return torch.randn(len(rows), 1)


whole, ours = measure("all rows", (None,)), measure("those that moved most", BUDGETS)
with mock.patch.multiple(quota, _sketch=noise, _OLDEST_EIGHTHS=0):
    at_random = measure("at random", BUDGETS)

figure = Figure(figsize=(7, 3.6), layout="constrained")
chart = figure.subplots()
chart.axhline(whole[0, 1], color="gray", linewidth=0.8)
chart.plot(*whole.T, "ks", label="no budget")
chart.plot(*ours.T, "o-", color="#3b7ea1", label="the rows that moved most")
chart.plot(*at_random.T, "^--", color="#d9822b", label="dirty rows at random")
for budget, point in zip(BUDGETS, ours, strict=True):
    chart.annotate(f"{budget:.1%}", point, (0, 6), textcoords="offset points", ha="right")
chart.set(
    xscale="log", xlabel="kB for each version, new bases included", ylabel="the replica's AUC"
)
chart.set_xticks(ticks := [5, 10, 20, 50, 100, 200], map(str, ticks))
chart.margins(0.08), chart.legend(frameon=False, loc="lower right")
RESULTS.mkdir(parents=True, exist_ok=True)
figure.savefig(options.chart, dpi=90)
