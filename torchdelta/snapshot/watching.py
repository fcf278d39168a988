"""Making large tensors that no tracker follows safe to guard: dense layers, moments, an average."""

from __future__ import annotations

import weakref

import torch
from torch.optim import Optimizer

from torchdelta._compat import is_write_flag_set
from torchdelta.config import CONFIG
from torchdelta.optimizer_steps import listen_to_optimizers
from torchdelta.tracking.versions import TensorVersion
from torchdelta.writes import WriteDetector


class Watchlist:
    """Takes any optimizer's step for the writer of all that it has seen since the last.

    A tensor is fit for a guard once nothing has written to it from a boundary to that step.

    Attributes:
        idle: Those that have been frozen since the last version, for which a step need not wait.
    """

    def __init__(self) -> None:
        self._watched: dict[WriteDetector, torch.Tensor] = {}
        self.idle: set[WriteDetector] = set()
        self._proven: weakref.WeakSet[WriteDetector] = weakref.WeakSet()
        listen_to_optimizers(self)

    def clear(self) -> None:
        self._watched, self.idle = {}, set()

    def watch(self, tensor: torch.Tensor) -> TensorVersion | None:
        """Call it at a boundary, with the program's own tensor. Returns its version, if large."""
        if tensor.nbytes < CONFIG.watched_bytes or not tensor.is_cpu:
            return None
        version = TensorVersion.of(tensor)
        version.detector.is_at_boundary, self._watched[version.detector] = True, tensor
        return version

    def is_proven(self, version: TensorVersion | None) -> bool:
        return version is not None and version.detector in self._proven

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        for detector, tensor in self._watched.items():
            if detector not in self.idle or tensor.grad is not None:
                detector.finish_guards()
            detector.is_edited_early |= detector.is_at_boundary and not is_write_flag_set(tensor)
            detector.is_at_boundary = False
            self._proven.add(detector)
        self.clear()

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        """The flags stay down until the next boundary."""
