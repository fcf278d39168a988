"""The batches between a stage's threads, and all that those threads wait for."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torchdelta import interrupts
from torchdelta.coordination.clock import PauseClock
from torchdelta.errors import Fault, describe
from torchdelta.pipeline.policy import Decision, RankStatus, ShutdownNotice
from torchdelta.pipeline.position import Fetched
from torchdelta.pipeline.sources import Reader

_SETTLE = 1.0  # Seconds that closing a pass waits for the source to be let go.


@dataclass
class _Pass:
    """One pass over the source. In steps: taken <= agreed <= ready <= allowed."""

    number: int = 0
    origin: tuple[int, int] = (0, 0)
    reader: Reader | None = None
    taken: int = 0
    agreed: int = 0
    ready: int = 0
    allowed: int = 0
    batches: deque[Fetched] = field(default_factory=deque)
    answered_at: deque[float] = field(default_factory=deque)  # For each batch, and for the end.
    is_exhausted: bool = False
    error: BaseException | None = None
    exhausted_ranks: Sequence[int] | None = None
    fault: Fault | None = None
    is_left: bool = False
    is_finished: bool = False
    rewind: Callable[[], None] | None = None  # Left for the prefetcher, after a slow last fetch.

    @property
    def is_decided(self) -> bool:
        return self.exhausted_ranks is not None or self.fault is not None

    @property
    def is_closed(self) -> bool:
        return self.is_left or self.is_finished


class PrefetchQueue:
    """Takes batches from the prefetcher, and gives the trainer those that all ranks have.

    It owns the lock that the stage's threads share. Each waits on a condition of its own, so that
    news wakes only whom it concerns.
    """

    def __init__(self, clock: PauseClock) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._for_prefetcher = threading.Condition(self._lock)
        self._for_rounds = threading.Condition(self._lock)
        self._for_callers = threading.Condition(self._lock)
        self._pass = _Pass()
        self._opened: _Pass | None = None  # The pass whose reader the prefetcher has begun.
        self._is_fetching = False
        self._watchers = 0  # Threads that wait for the prefetcher, which otherwise wakes none.
        self._holds = 0  # No fetch may start while there are any.
        self._pausers: Counter[int] = Counter()  # Threads whose pause has taken effect.
        self._paused_seconds = self._paused_since = 0.0
        self._waiting = 0  # The step that the trainer waits for, or 0.
        self._fault: Fault | None = None
        self._notice: ShutdownNotice | None = None

    # For the training thread.

    @property
    def has_read_ahead(self) -> bool:
        """Whether the source has been asked for more than was handed over."""
        return self._pass.allowed > self._pass.taken

    @property
    def has_failed(self) -> bool:
        """Whether the latest pass ended, on all ranks, because some source raised."""
        return self._pass.is_finished and self._pass.fault is not None

    @property
    def must_wait(self) -> bool:
        return bool(self._holds or self._notice or self._pass.agreed == self._pass.taken)

    @property
    def exhausted_ranks(self) -> Sequence[int]:
        """Those whose data ended the latest pass, if that is agreed."""
        return self._pass.exhausted_ranks or ()

    @property
    def is_exhausted(self) -> bool:
        """Whether this rank's source has given all that it had."""
        return self._pass.is_exhausted

    def open(self, reader: Reader, step: int, epoch: int) -> None:
        """Begins a pass after `step`."""
        with self._lock:
            self._pass = _Pass(self._pass.number + 1, (step, epoch), reader, step, step, step, step)

    def wait(self, pause_timeout: float) -> bool:
        """Waits until the ranks agree on the next batch, or that there is none.

        Returns False if the stage is over instead.
        """
        current = self._pass

        def has_outcome() -> bool:
            return current.agreed > current.taken or current.is_decided

        def can_go_on() -> bool:
            return has_outcome() and not self._holds

        with self._lock:
            try:
                self._waiting = current.taken + 1
                self._for_callers.notify_all()
                self.fetch_ahead(1)
                self._await(lambda: can_go_on() or self._fault or self._notice)
                if self._fault and not self._fault.is_timeout and has_outcome():
                    # A peer that has finished is no reason to cut this rank's pause short.
                    self._await(lambda: can_go_on() or self._notice, pause_timeout)
            finally:
                self._waiting = 0
            return can_go_on() and not self._notice

    def answered_at(self) -> float | None:
        """When the source gave the next batch, or ended."""
        with self._lock:
            return self._pass.answered_at[0] if self._pass.answered_at else None

    def peek(self, rank: int) -> Fetched | BaseException | None:
        """What is agreed: a batch, the error that ends the pass, or None for its end."""
        with self._lock:
            current = self._pass
            if current.agreed > current.taken:
                return current.batches[0]
            if current.fault is None:
                return None
            own, current.error = current.error, None
            return own if own is not None and rank in current.fault.ranks else current.fault.error()

    def pop(self) -> Fetched:
        with self._lock:
            self._pass.answered_at.popleft()
            self._pass.taken += 1
            return self._pass.batches.popleft()

    def fetch_ahead(self, depth: int, linger: float = 0.0) -> None:
        """Lets the prefetcher get so far beyond the batches taken, and waits a little for one."""
        with self._lock:
            current = self._pass
            if current.taken + depth > current.allowed:
                current.allowed = current.taken + depth
                self._for_prefetcher.notify()
            if linger:
                self._await_prefetcher(lambda: current.answered_at, linger)

    def close(self, undo: Callable[[], None] | None, *, waits: bool) -> list[Fetched]:
        """Ends the pass, and returns the batches that were fetched and not taken.

        Unless its end is agreed, the other ranks learn that this one left.

        Args:
            undo: Undoes any reading ahead.
            waits: Whether to wait until the source is closed, unless a fetch is in flight.
        """
        with self._lock:
            current = self._pass
            current.is_finished = current.is_decided and current.taken == current.agreed
            current.is_left = not current.is_finished
            if self.has_read_ahead and not self._notice and undo:
                # At once if possible, so as not to undo a seeding that the program does next.
                if not self._await_prefetcher(lambda: not self._is_fetching, _SETTLE):
                    current.rewind = undo
                undo()
            leftover = list(current.batches)
            current.batches.clear()
            self._wake_all()
            if waits and not self._is_fetching:
                self._await_prefetcher(self._is_source_idle, _SETTLE)
            return leftover

    def rest(self, timeout: float) -> None:
        """Leaves the source alone until the trainer next asks for a batch."""
        with self._lock:
            self._pass.allowed = max(self._pass.ready, self._waiting)
            self._await_prefetcher(lambda: self._is_source_idle() or self._fault, timeout)

    # For any thread.

    @property
    def is_shut_down(self) -> bool:
        return self._notice is not None

    @property
    def next_fetch(self) -> int:
        """The step whose batch the source is yet to give."""
        return self._pass.ready + 1

    @property
    def paused_seconds(self) -> float:
        with self._lock:
            ongoing = time.monotonic() - self._paused_since if self._pausers else 0.0
            return self._paused_seconds + ongoing

    def is_paused_by(self, thread: int) -> bool:
        return thread in self._pausers

    @contextmanager
    def held(self) -> Iterator[None]:
        """A block in which no fetch starts and no batch is handed over."""
        self._hold(+1)
        try:
            yield
        finally:
            self._hold(-1)

    def await_trainer(self, has_left: Callable[[], bool], timeout: float) -> bool:
        """Whether the trainer came to wait for a batch in time, or `has_left` its loop."""
        with self._lock:
            return self._await(lambda: self._waiting or has_left(), timeout)

    def pause(self, thread: int, timeout: float) -> bool:
        """Holds fetching and stops the clocks. Returns False if a fetch did not end in time."""
        with self._lock, self.held():
            if not self._await_prefetcher(lambda: not self._is_fetching, timeout, self._await):
                return False
            # Only now do the clocks stop, so a pause cannot hide this rank's own hung source.
            if not self._pausers:
                self._paused_since = time.monotonic()
            self._pausers[thread] += 1
            self._clock.add(pauses=+1)
            self._hold(+1)
            return True

    def resume(self, thread: int) -> None:
        with self._lock:
            self._pausers -= Counter([thread])
            if not self._pausers:
                self._paused_seconds += time.monotonic() - self._paused_since
            self._clock.add(pauses=-1)
            self._hold(-1)

    def fail(self, fault: Fault) -> None:
        """Ends the trainer's wait, now or once it has had the batches that were agreed."""
        with self._lock:
            self._fault = fault
            self._wake_all()

    def shut_down(self, notice: ShutdownNotice) -> bool:
        """Ends every wait. Returns False if that has been done before."""
        with self._lock:
            is_first, self._notice = self._notice is None, self._notice or notice
            self._wake_all()
            return is_first

    # For the prefetcher.

    def next_job(self) -> tuple[Reader, bool] | None:
        """Waits for a reader to fetch from, or with True, to close. None ends the thread."""
        with self._lock:
            self._is_fetching = False
            if self._watchers:
                self._for_callers.notify_all()
            self._for_prefetcher.wait_for(self._has_job)
            if self._notice and self._opened is None:
                return None
            self._is_fetching, is_stale = True, self._is_stale()
            self._opened = self._opened or self._pass
            assert self._opened.reader is not None
            return self._opened.reader, is_stale

    def put(self, fetched: Fetched | None, error: BaseException | None = None) -> None:
        """Takes what a fetch gave: a batch, or None for the source's end or its `error`."""
        with self._lock:
            opened = self._opened
            assert opened is not None
            if fetched is not None:
                opened.batches.append(fetched)
                opened.ready += 1
            opened.is_exhausted, opened.error = fetched is None, error
            opened.answered_at.append(time.monotonic())
            self._for_rounds.notify()

    def forget_reader(self) -> Callable[[], None] | None:
        """Lets go of the reader that is to be closed. Returns any rewinding that is left to do."""
        with self._lock:
            opened, self._opened = self._opened, None
            assert opened is not None
            opened.reader = None
            opened.batches.clear()  # One may have come in after the pass was closed.
            return opened.rewind

    # For the rounds.

    def status(self, patience: float) -> RankStatus:
        """This rank's part of a round, as soon as it has news or else after `patience` seconds."""
        with self._lock:
            self._for_rounds.wait_for(self._has_news, patience)
            current = self._pass
            return RankStatus(
                number=current.number,
                origin=current.origin,
                ready=current.ready,
                exhausted=current.is_exhausted,
                error=None if current.error is None else describe(current.error),
                left=current.is_left,
                asked=current.ready < current.allowed,
                waiting=self._waiting,
                notice=self._notice,
            )

    def apply(self, decision: Decision) -> None:
        with self._lock:
            current = self._pass
            if decision.number == current.number:
                current.agreed = min(decision.agreed, current.ready)
                current.exhausted_ranks, current.fault = decision.exhausted, decision.source_fault
                self._for_callers.notify_all()

    def _has_news(self) -> bool:
        """A round agrees on nothing until every rank has the next batch, or knows it has none."""
        current = self._pass
        has_answer = current.ready > current.agreed or current.is_exhausted
        return bool(self._notice) or (has_answer and not (current.is_decided or current.is_left))

    def _has_job(self) -> bool:
        current = self._pass
        if self._notice or self._holds:
            return bool(self._notice)
        is_over = current.is_exhausted or current.is_closed
        return (current.ready < current.allowed and not is_over) or self._is_stale()

    def _is_stale(self) -> bool:
        return self._opened is not None and bool(self._opened.is_closed or self._notice)

    def _is_source_idle(self) -> bool:
        closing_is_next = self._opened and self._opened.is_closed and not self._holds
        return not (self._is_fetching or closing_is_next)

    def _await(self, is_done: Callable[[], object], timeout: float = math.inf) -> bool:
        """Waits, with the lock held. Ctrl-C ends the wait."""
        return interrupts.wait(partial(self._for_callers.wait_for, is_done), timeout)

    def _await_prefetcher(
        self, is_done: Callable[[], object], timeout: float, wait: Any = None
    ) -> bool:
        self._watchers += 1
        try:
            wait = wait or self._for_callers.wait_for
            return bool(wait(lambda: is_done() or self._notice, timeout))
        finally:
            self._watchers -= 1

    def _hold(self, change: int) -> None:
        with self._lock:
            self._holds += change
            self._for_prefetcher.notify()
            self._for_callers.notify_all()

    def _wake_all(self) -> None:
        for condition in (self._for_prefetcher, self._for_rounds, self._for_callers):
            condition.notify_all()
