"""Pausing a stage, from any thread."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torchdelta import interrupts
from torchdelta.errors import SyncTimeoutError, TorchDeltaError
from torchdelta.pipeline.crew import Crew


class Pauses:
    """One switch, for `pause` and `resume`, and any number of `paused` blocks beside it."""

    def __init__(self, crew: Crew) -> None:
        self._crew, self._board = crew, crew.board
        self._switched_by: int | None = None
        self._finished_seconds = 0.0
        self._since = 0.0

    @property
    def seconds(self) -> float:
        with self._board.lock:
            ongoing = time.monotonic() - self._since if self._board.pausers else 0.0
            return self._finished_seconds + ongoing

    def pause(self) -> None:
        with interrupts.deferred(), self._board.lock:
            thread = self._enter()
            if self._switched_by is None:
                self._switched_by = thread
            else:
                self._leave(thread)

    def resume(self) -> None:
        with interrupts.deferred(), self._board.lock:
            thread, self._switched_by = self._switched_by, None
            if thread is not None:
                self._leave(thread)

    def resume_own(self) -> None:
        with interrupts.deferred(), self._board.lock:
            if self._switched_by == threading.get_ident():
                self.resume()

    @contextmanager
    def paused(self) -> Iterator[None]:
        thread = None
        try:
            with interrupts.deferred():
                thread = self._enter()
            yield
        finally:
            with interrupts.deferred():
                if thread is not None:
                    self._leave(thread)

    def refuse_own(self) -> None:
        if self._board.pausers and threading.get_ident() in self._board.pausers:
            raise TorchDeltaError(
                "this thread paused the stage, so it would wait for itself. Call `resume()`, or "
                "leave the `paused()` block, before asking for the next batch."
            )

    def _enter(self) -> int:
        board, thread = self._board, threading.get_ident()
        with board.changing():
            board.hold(+1)
            try:
                self._await_fetch()
            except BaseException:
                board.hold(-1)
                raise
            # Only now do the clocks stop, so a pause cannot hide this rank's own hung source.
            if not board.pausers:
                self._since = time.monotonic()
            board.pausers[thread] += 1
        return thread

    def _await_fetch(self) -> None:
        board, timeout = self._board, self._crew.timeout
        if not board.await_fetcher(lambda: not board.fetching, timeout, is_interruptible=True):
            rank, step = self._crew.team.rank, board.current.ready + 1
            raise SyncTimeoutError(
                f"rank {rank} cannot pause: its fetch for step {step:,} has not returned after "
                f"{timeout:g} s. Check that rank's data source, or raise `timeout`.",
                step,
                [rank],
            )

    def _leave(self, thread: int) -> None:
        board = self._board
        with board.changing():
            board.pausers -= Counter([thread])
            if not board.pausers:
                self._finished_seconds += time.monotonic() - self._since
            board.hold(-1)
