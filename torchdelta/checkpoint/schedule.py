"""When a version is due."""

from __future__ import annotations

import time
from datetime import timedelta

from torchdelta.arguments import is_whole
from torchdelta.pipeline.hooks import Boundary


class Schedule:
    """`every` so many steps or so much time, and at an epoch's end unless that step is done."""

    def __init__(self, every: int | timedelta) -> None:
        if not (is_whole(every) or isinstance(every, timedelta)):
            raise TypeError(f"`every` must be a number of steps or a timedelta, not {every!r}.")
        if (every.total_seconds() if isinstance(every, timedelta) else every) <= 0:
            raise ValueError(f"`every` must be positive, not {every!r}.")
        self._every, self._clock = every, time.monotonic
        self.is_timed = isinstance(every, timedelta)
        self._last_step: int | None = None
        self._last_time = self._clock()
        self._counted: int | None = None

    def count_from(self, step: int) -> None:
        """From now on, a boundary is due if its step has reached or passed a new multiple."""
        self._counted = step

    @property
    def has_expired(self) -> bool:
        """Whether this rank's clock calls for a version. The other ranks' may not yet."""
        every = self._every
        return (
            isinstance(every, timedelta)
            and self._clock() - self._last_time >= every.total_seconds()
        )

    def due(self, boundary: Boundary) -> bool:
        """Whether the step calls for one, which it does on all ranks alike."""
        earlier = boundary.step - 1 if self._counted is None else self._counted
        self._counted = None if self._counted is None else boundary.step
        if boundary.end_of_epoch:
            return boundary.step != self._last_step
        if boundary.step != self._last_step:
            self._last_step = None
        every = self._every
        return not isinstance(every, timedelta) and boundary.step // every > earlier // every

    def is_done(self, step: int) -> bool:
        return step == self._last_step

    def done(self, step: int | None) -> None:
        """Notes the step that is now stored, or None if no step is known to be."""
        self._last_step, self._last_time = step, self._clock()
