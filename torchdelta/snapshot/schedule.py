"""When a version is due."""

from __future__ import annotations

import time
from datetime import timedelta

from torchdelta.arguments import is_whole
from torchdelta.pipeline import Boundary


class Schedule:
    """`every` so many steps or so much time, and at an epoch's end unless that step is done."""

    def __init__(self, every: int | timedelta) -> None:
        if not (is_whole(every) or isinstance(every, timedelta)):
            raise TypeError(f"`every` must be a number of steps or a timedelta, not {every!r}.")
        if (every.total_seconds() if isinstance(every, timedelta) else every) <= 0:
            raise ValueError(f"`every` must be positive, not {every!r}.")
        self._every, self._clock = every, time.monotonic
        self.predictable = not isinstance(every, timedelta)
        self._last_step: int | None = None
        self._last_time = self._clock()

    def due(self, boundary: Boundary) -> bool:
        if boundary.end_of_epoch:
            return boundary.step != self._last_step
        if boundary.step != self._last_step:
            self._last_step = None
        if isinstance(self._every, timedelta):
            return self._clock() - self._last_time >= self._every.total_seconds()
        return boundary.step % self._every == 0

    def done(self, step: int | None) -> None:
        """Notes the step that is now stored, or None if no step is known to be."""
        self._last_step, self._last_time = step, self._clock()
