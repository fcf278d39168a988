"""What a hook's versions have cost, for its `stats()`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torchdelta.coordination.clock import PauseClock


@dataclass
class Cost:
    """Of one version. `began` is when its hook did, by `time.perf_counter`."""

    began: float
    step: int = 0
    rows: int = 0
    nbytes: int = 0
    stall: float = 0.0
    durable: float = 0.0


class Costs:
    """The training thread adds the stalls, the writer the rest, and any thread may read."""

    def __init__(self) -> None:
        self.current = self._committed = Cost(0.0)
        self._versions, self._nbytes, self._stall = 0, 0, 0.0

    def begin(self) -> Cost:
        self.current = Cost(time.perf_counter())
        return self.current

    def end(self, cost: Cost) -> None:
        """Counts the time since it began as a stall."""
        self._add_stall(cost, time.perf_counter() - cost.began)

    @contextmanager
    def stalling(self, cost: Cost, clock: PauseClock) -> Iterator[None]:
        """A wait inside a training step, which is as little a late step as a hook's time is."""
        began = time.perf_counter()
        try:
            with clock.busy():
                yield
        finally:
            self._add_stall(cost, time.perf_counter() - began)

    def _add_stall(self, cost: Cost, seconds: float) -> None:
        cost.stall += seconds
        self._stall += seconds

    def add_commit(self, cost: Cost, step: int, rows: int, nbytes: int) -> None:
        cost.step, cost.rows, cost.nbytes = step, rows, nbytes
        cost.durable = time.perf_counter() - cost.began
        self._committed, self._versions = cost, self._versions + 1
        self._nbytes += nbytes

    def as_numbers(self) -> dict[str, float]:
        last = self._committed
        return {
            "step": last.step,
            "rows": last.rows,
            "bytes": last.nbytes,
            "stall_seconds": last.stall,
            "durable_seconds": last.durable,
            "versions": self._versions,
            "total_bytes": self._nbytes,
            "total_stall_seconds": self._stall,
        }
