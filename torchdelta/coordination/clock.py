"""The time that does not count towards any rank's timeout."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class PauseClock:
    """Adds up the seconds for which this rank has been paused or busy between steps.

    A busy rank that waits for the others is waiting, and stops no clock. Any thread may call.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pauses = self._busy = self._waits = 0
        self._total = 0.0
        self._since: float | None = None

    @property
    def is_stopped(self) -> bool:
        return self._since is not None

    def seconds(self, now: float) -> float:
        with self._lock:
            return self._total + (0.0 if self._since is None else max(0.0, now - self._since))

    def credit(self, seconds: float) -> None:
        """Counts time as stopped after the fact."""
        with self._lock:
            self._total += seconds

    def add(self, *, pauses: int = 0, busy: int = 0, waits: int = 0) -> None:
        """Takes 1 for each that begins, and -1 for each that ends."""
        with self._lock:
            now = time.monotonic()
            self._total = self.seconds(now)
            self._pauses += pauses
            self._busy += busy
            self._waits += waits
            self._since = now if self._pauses or (self._busy and not self._waits) else None

    @contextmanager
    def busy(self) -> Iterator[None]:
        """A block of work between steps, such as a hook."""
        self.add(busy=+1)
        try:
            yield
        finally:
            self.add(busy=-1)
