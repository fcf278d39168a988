"""The training thread's side of a pass: waiting for each batch until all ranks have theirs."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from torchdelta.errors import name_ranks
from torchdelta.pipeline import rng
from torchdelta.pipeline.board import Fetched, Pass
from torchdelta.pipeline.crew import Crew
from torchdelta.pipeline.position import Bookmark, Phase, Position
from torchdelta.pipeline.race import RaceProbe
from torchdelta.pipeline.reading import read_pass
from torchdelta.pipeline.sources import default_prefetch

logger = logging.getLogger("torchdelta")

_SETTLE = 1.0
_LINGER = 0.05


class Supply:
    def __init__(
        self, crew: Crew, prefetch: int | None, warm: Callable[[Any], None] | None
    ) -> None:
        self.current: Pass | None = None
        self.source: Any = None
        self.data_wait = self.peer_wait = 0.0
        self.dropped = 0
        self._crew, self._board, self._prefetch = crew, crew.board, prefetch
        self._warm, self._depth = warm, 0
        self._probe = RaceProbe(enabled=bool(prefetch))  # The default never races.
        self._last_taken: Bookmark | None = None
        self._resumed_at: Bookmark | None = None
        self._from_start = True

    @property
    def has_failed(self) -> bool:
        """Whether the latest pass ended, on all ranks, because some source raised."""
        return self._board.current.finished and self._board.current.fault is not None

    @property
    def has_read_ahead(self) -> bool:
        """Whether the source has been asked for more than was handed over."""
        return self._board.current.allowed > self._board.current.taken

    def open(self, source: Any, position: Position, resumed: rng.RngState | None) -> None:
        self._crew.start()
        self._depth = default_prefetch(source) if self._prefetch is None else self._prefetch
        warm = self._warm if self._depth else None
        step, reader = position.step, read_pass(source, position, resumed, warm)
        self.source = source
        is_mid_pass = bool(resumed) and position.phase is Phase.WITHIN
        self._from_start = not is_mid_pass and position.phase is not Phase.ENDED
        self._resumed_at = position.bookmark if is_mid_pass else None
        self._last_taken = None
        with self._board.lock:
            number = self._board.current.number + 1
            self.current = Pass(number, (step, position.epoch), reader, step, step, step, step)
            self._board.current = self.current

    def peek(self) -> Fetched | None:
        """Waits for the next batch, or for the agreed end, which is None."""
        board, current = self._board, self.current
        assert current is not None
        with board.lock:
            if board.holds or board.farewell or current.cleared == current.taken:
                self._wait(current)
            if current.cleared > current.taken:
                return current.batches[0]
            if current.fault is None:
                return None
            own, current.error = current.error, None
            is_blamed = self._crew.team.rank in current.fault.ranks
            error = own if own is not None and is_blamed else current.fault.error()
        self.close()
        raise error

    def take(self) -> None:
        """Counts the batch that `peek` gave as handed over, and lets the prefetch move on."""
        board, current = self._board, self.current
        assert current is not None
        with board.lock:
            self._last_taken = current.batches.popleft().bookmark
            current.answered_at.popleft()
            current.taken += 1
            if self._probe.is_untried:
                # A fast source never makes the trainer wait again, so this is the one chance.
                with self._probe.watching():
                    self._allow(current, current.taken + 1)
                    board.await_fetcher(lambda: current.answered_at, _LINGER)
            self._allow(current, current.taken + self._depth)

    def close(self, *, at_end: bool = False) -> None:
        """Ends the pass. Unless its end is agreed, the other ranks learn that this one left."""
        board, current, self.current = self._board, self.current, None
        if current is None:
            return
        with board.lock:
            current.finished = current.is_decided and current.taken == current.cleared
            current.left = not current.finished
            if not (at_end and self._crew.team.rank in (current.dry or ())):
                self._undo_prefetch(current)
            if at_end:
                self._count_dropped(current)
            current.batches.clear()
            board.wake_all()
            if not (self._depth or board.fetching):  # A source's `finally` is its own code too.
                board.await_fetcher(lambda: board.is_source_idle, _SETTLE)
        self.source = None

    def rest(self) -> None:
        """Leaves the source alone until the trainer next asks for a batch."""
        board = self._board
        with board.lock:
            board.current.allowed = max(board.current.ready, board.waiting * board.parked)
            board.await_fetcher(lambda: board.is_source_idle or board.fault, self._crew.timeout)

    def _allow(self, current: Pass, step: int) -> None:
        if step > current.allowed:
            current.allowed = step
            self._board.for_fetcher.notify()

    def _wait(self, current: Pass) -> None:
        board, crew = self._board, self._crew

        def has_outcome() -> bool:
            return current.cleared > current.taken or current.is_decided

        def can_go_on() -> bool:
            return has_outcome() and not board.holds

        # The first fetch may draw: the trainer waits through it for that very reason.
        probe = nullcontext() if self._last_taken is None else self._probe.watching()
        with self._waiting(current), probe:
            self._allow(current, current.taken + 1)
            board.await_news(lambda: can_go_on() or board.fault or board.farewell)
            if board.fault and not board.fault.is_timeout and has_outcome():
                # A peer that has finished is no reason to cut this rank's pause short.
                board.await_news(lambda: can_go_on() or board.farewell, crew.pause_timeout)
        if board.farewell or not can_go_on():
            raise crew.error()

    @contextmanager
    def _waiting(self, current: Pass) -> Iterator[None]:
        board, began = self._board, time.monotonic()
        stopped_before = board.stopped_time(began)
        board.waiting, board.parked = current.taken + 1, True
        board.for_callers.notify_all()
        try:
            yield
        finally:
            board.waiting, board.parked = 0, False
            now = time.monotonic()
            began += board.stopped_time(now) - stopped_before
            answered = current.answered_at[0] if current.answered_at else now
            self.data_wait += max(0.0, answered - began)
            self.peer_wait += max(0.0, now - max(answered, began))

    def _undo_prefetch(self, current: Pass) -> None:
        """Rewinds the source's generators, or the next pass would depend on the prefetch's luck."""
        board, last = self._board, self._last_taken or self._resumed_at
        if last and last.generators and self.has_read_ahead and not board.farewell:
            rewind = partial(rng.set_generators, rng.generators_of(self.source), last.generators)
            # At once if possible, so as not to undo a seeding that the program does next.
            if not board.await_fetcher(lambda: not board.fetching, _SETTLE):
                current.rewind = rewind
            rewind()

    def _count_dropped(self, current: Pass) -> None:
        assert current.dry is not None
        dropped = len(current.batches)
        if not current.exhausted:
            with suppress(TypeError, NotImplementedError):
                taken = current.batches[0].bookmark.offset - 1
                dropped = max(dropped, len(self.source) - taken)
        self.dropped += dropped
        if self._from_start and self._last_taken is None:
            logger.warning(
                "Epoch %d is empty on all ranks, because %s had no batch. Check the sharding, and "
                "that the source can be iterated more than once.",
                current.origin[1],
                name_ranks(current.dry),
            )
