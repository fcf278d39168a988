"""Letting a version's files overtake the copy of a whole model on their way to the store."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MOST_CREDIT = 0.25  # Seconds.


class Lanes:
    """A slow write waits for the others, but for no longer than it has worked, so it does end."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._urgent = 0
        self._credit = 0.0

    @contextmanager
    def enter(self, *, is_slow: bool) -> Iterator[Callable[[], None]]:
        """For the length of a write, which calls what this yields between its parts."""
        resumed = time.monotonic()

        def give_way() -> None:
            nonlocal resumed
            with self._changed:
                paused = time.monotonic()
                credit = min(self._credit + paused - resumed, _MOST_CREDIT)
                self._changed.wait_for(lambda: not self._urgent, credit)
                resumed = time.monotonic()
                self._credit = credit - (resumed - paused)

        if is_slow:
            yield give_way
            return
        with self._changed:
            self._urgent += 1
        try:
            yield lambda: None
        finally:
            with self._changed:
                self._urgent -= 1
                self._changed.notify_all()
