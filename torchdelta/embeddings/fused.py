"""The optimizers of KV tables. Each edits records in place, and its state starts as zeros."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchdelta.arrays import Floats

_ADAGRAD_EPS = 1e-10
_ADAM_EPS, _BETA1, _BETA2 = 1e-8, 0.9, 0.999


class FusedOptimizer(NamedTuple):
    state_width: Callable[[int], int]
    update: Callable[[Floats, Floats, Floats, float], None]  # Of rows, state, gradient and lr.


def _sgd(rows: Floats, state: Floats, gradient: Floats, lr: float) -> None:
    rows -= lr * gradient


def _rowwise_adagrad(rows: Floats, state: Floats, gradient: Floats, lr: float) -> None:
    state += np.square(gradient).mean(axis=1, keepdims=True)
    rows -= gradient * (lr / (np.sqrt(state) + _ADAGRAD_EPS))


def _adam(rows: Floats, state: Floats, gradient: Floats, lr: float) -> None:
    # Steps are counted by row, so that an id first seen late gets the bias correction too.
    mean, square, steps = np.split(state, [rows.shape[1], 2 * rows.shape[1]], axis=1)
    steps += 1
    mean += (1 - _BETA1) * (gradient - mean)
    square += (1 - _BETA2) * (np.square(gradient) - square)
    count = steps.astype(np.float64)
    rate = (lr / (1 - _BETA1**count)).astype(np.float32)
    correction = (1 - _BETA2**count).astype(np.float32)
    rows -= rate * mean / (np.sqrt(square / correction) + _ADAM_EPS)


OPTIMIZERS = {
    "sgd": FusedOptimizer(lambda width: 0, _sgd),
    "rowwise_adagrad": FusedOptimizer(lambda width: 1, _rowwise_adagrad),
    "adam": FusedOptimizer(lambda width: 2 * width + 1, _adam),
}
