"""What the training, fetching and agreeing threads of one stage share, under one lock."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torchdelta import interrupts
from torchdelta.pipeline.position import Bookmark
from torchdelta.pipeline.reading import Reader
from torchdelta.pipeline.referee import Farewell, Fault


class Fetched(NamedTuple):
    batch: Any
    bookmark: Bookmark


@dataclass
class Pass:
    """One pass over the source. In steps: taken <= cleared <= ready <= allowed."""

    number: int = 0
    origin: tuple[int, int] = (0, 0)
    reader: Reader | None = None
    taken: int = 0
    cleared: int = 0
    ready: int = 0
    allowed: int = 0
    batches: deque[Fetched] = field(default_factory=deque)
    answered_at: deque[float] = field(default_factory=deque)  # For each batch, and for the end.
    exhausted: bool = False
    error: BaseException | None = None
    dry: Sequence[int] | None = None
    fault: Fault | None = None
    left: bool = False
    finished: bool = False
    rewind: Callable[[], None] | None = None  # Left for the fetcher, after a slow last fetch.

    @property
    def is_decided(self) -> bool:
        return self.dry is not None or self.fault is not None

    @property
    def is_closed(self) -> bool:
        return self.left or self.finished


class Board:
    """Each thread waits on a condition of its own, so that news wakes only whom it concerns."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.for_fetcher = threading.Condition(self.lock)
        self.for_agreement = threading.Condition(self.lock)
        self.for_callers = threading.Condition(self.lock)
        self.current = Pass()
        self.step = 0
        self.opened: Pass | None = None  # The pass whose iterator is open.
        self.fetching = False
        self.watchers = 0  # Threads that wait for the fetcher, which otherwise wakes none.
        self.holds = 0  # No fetch may start while there are any.
        self.pausers: Counter[int] = Counter()  # Threads whose pause has taken effect.
        self.in_hooks = 0
        self.waiting = 0  # The step that the trainer waits for, or 0.
        self.parked = False  # The trainer waits for a batch, so no step is under way.
        self.exchanges = 0  # How many the trainer has entered,
        self.topic: str | None = None  # and the topic of one that it is in.
        self.fault: Fault | None = None
        self.fault_raised = False
        self.farewell: Farewell | None = None
        self._stopped_total = 0.0
        self._stopped_since: float | None = None

    @property
    def is_source_idle(self) -> bool:
        clean_up_is_next = self.opened and self.opened.is_closed and not self.holds
        return not (self.fetching or clean_up_is_next)

    def await_news(self, is_done: Callable[[], object], timeout: float = math.inf) -> bool:
        """Waits, with the lock held. Ctrl-C ends the wait."""
        return interrupts.wait(partial(self.for_callers.wait_for, is_done), timeout)

    def await_fetcher(
        self, is_done: Callable[[], object], timeout: float, *, is_interruptible: bool = False
    ) -> bool:
        """Waits, with the lock held, for something that the fetching thread brings about."""
        wait: Any = self.await_news if is_interruptible else self.for_callers.wait_for
        self.watchers += 1
        try:
            return bool(wait(lambda: is_done() or self.farewell, timeout))
        finally:
            self.watchers -= 1

    @property
    def is_stopping_clocks(self) -> bool:
        # A rank that waits for the others inside a hook is waiting, not pausing.
        return bool(self.pausers or (self.in_hooks and self.topic is None))

    def stopped_time(self, now: float) -> float:
        """The seconds for which this rank has stopped the clocks so far."""
        since = self._stopped_since
        return self._stopped_total + (0.0 if since is None else now - since)

    def credit(self, seconds: float) -> None:
        """Counts time as stopped after the fact."""
        self._stopped_total += seconds

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Holds the lock for a change that may stop or start the clocks."""
        with self.lock:
            try:
                yield
            finally:
                now = time.monotonic()
                self._stopped_total = self.stopped_time(now)
                self._stopped_since = now if self.is_stopping_clocks else None

    @contextmanager
    def clocks_stopped(self) -> Iterator[None]:
        with self.changing():
            self.in_hooks += 1
        try:
            yield
        finally:
            with self.changing():
                self.in_hooks -= 1

    @contextmanager
    def fetching_held(self) -> Iterator[None]:
        self.hold(+1)
        try:
            yield
        finally:
            self.hold(-1)

    def hold(self, change: int) -> None:
        with self.lock:
            self.holds += change
            self.for_fetcher.notify()
            self.for_callers.notify_all()

    def wake_all(self) -> None:
        with self.lock:
            for condition in (self.for_fetcher, self.for_agreement, self.for_callers):
                condition.notify_all()
