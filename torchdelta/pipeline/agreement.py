"""The thread that reports to the referee in rounds, whatever the source and the trainer do."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchdelta.comm import Channel, Team
from torchdelta.errors import PeerFailedError, SyncTimeoutError, describe
from torchdelta.pipeline.board import Board
from torchdelta.pipeline.meeting import Meeting
from torchdelta.pipeline.referee import Fault, Referee, Report, Ruling

logger = logging.getLogger("torchdelta")

_TICK = 0.1  # The longest that a rank with no news holds up a round.
_SHORTEST_IDLE_ROUND = 0.005
_GRACE = 1.0


class Agreement:
    """This rank's two channels: one for the rounds, and one for the training thread's meetings.

    Building it is collective.
    """

    def __init__(self, board: Board, team: Team, timeout: float, pause_timeout: float) -> None:
        self.meeting_wait = 0.0
        self._board, self._timeout, self._pause_timeout = board, timeout, pause_timeout
        self._rounds = Channel(team, "rounds", step=board.step + 1, timeout=timeout)
        self._meetings = Channel(team, "meetings", step=board.step + 1, timeout=timeout)
        self._referee = Referee(team.ranks, timeout, pause_timeout)
        self._ruling = Ruling(0, board.step, None, None, None, None, False)
        self._reported_at = time.monotonic()
        self._reported_stop = board.stopped_time(self._reported_at)
        self._thread = threading.Thread(target=self._run, name="torchdelta-agree", daemon=True)
        self._thread.start()

    def meeting(self, topic: str, step: int, patience: float | None = None) -> Meeting:
        return Meeting(
            self._meetings,
            topic,
            step=step,
            # The referee times these waits; this deadline is for when it cannot.
            timeout=2 * (self._timeout + self._pause_timeout),
            patience=patience,
            waiting=lambda: self._waiting(topic, step),
        )

    @property
    def can_meet(self) -> bool:
        return not self._meetings.closed

    def join(self) -> None:
        """Waits for the last round, once the board has a farewell, and closes the channels."""
        self._thread.join(_GRACE)
        self._rounds.close()
        self._meetings.close()
        self._thread.join(_GRACE)

    @contextmanager
    def _waiting(self, topic: str, step: int) -> Iterator[None]:
        board, began = self._board, time.monotonic()
        with board.changing():
            if board.topic is not None:
                raise RuntimeError(f"two threads call {board.topic} and {topic} at once")
            if board.fault and board.fault.exchanges <= board.exchanges:
                board.fault_raised = True
                raise board.fault.error()
            board.exchanges += 1
            waiting, board.waiting, board.topic = board.waiting, step + 1, topic
        try:
            yield
        except PeerFailedError:
            with board.lock:
                # A broken channel says that someone is gone. The referee knows who was first.
                if not self.can_meet and board.for_callers.wait_for(lambda: board.fault, _GRACE):
                    assert board.fault is not None
                    board.fault_raised = True
                    raise board.fault.error() from None
            raise
        finally:
            self.meeting_wait += time.monotonic() - began
            with board.changing():
                board.waiting, board.topic = waiting, None

    def _run(self) -> None:
        board, fault = self._board, None
        while fault is None:
            try:
                fault = self._round()
            except (PeerFailedError, SyncTimeoutError) as error:
                fault = Fault(False, str(error), error.step, error.ranks)
            except Exception as error:  # Whatever happens, no one may be left waiting.
                logger.exception("The agreement between ranks failed.")
                fault = Fault(False, describe(error), board.step + 1, [self._rounds.team.rank])
        with board.lock:
            board.fault = fault
            hopeless = board.topic is not None and board.exchanges > fault.exchanges
            board.wake_all()
        if hopeless:
            self._meetings.close()

    def _round(self) -> Fault | None:
        board, before, began = self._board, self._ruling, time.monotonic()
        with board.lock:
            board.for_agreement.wait_for(self._has_answer, _TICK)
            report = self._report()
        # Only a frozen process misses a round. A paused one may be in a call that keeps the GIL.
        silence = self._timeout + _GRACE + (self._pause_timeout if before.paused else 0)
        answer = self._rounds.exchange(
            "the rounds", report, self._decide, step=before.cleared + 1, timeout=silence
        )
        self._ruling = ruling = Ruling(*answer)
        if ruling.warning:
            logger.warning("%s", ruling.warning)
        if ruling[:4] != before[:4]:
            self._apply(ruling)
        elif not ruling.fault:  # All may have answers and still be stuck, in different passes.
            time.sleep(max(0.0, began + _SHORTEST_IDLE_ROUND - time.monotonic()))
        return Fault(*ruling.fault) if ruling.fault else None

    def _has_answer(self) -> bool:
        """A round can clear nothing until every rank has the next batch, or knows it has none."""
        current = self._board.current
        if self._board.farewell:
            return True
        answered = current.ready > current.cleared or current.exhausted
        return answered and not (current.is_decided or current.left)

    def _report(self) -> Report:
        board, current, now = self._board, self._board.current, time.monotonic()
        stopped = board.stopped_time(now)
        share = (stopped - self._reported_stop) / max(now - self._reported_at, 1e-6)
        self._reported_at, self._reported_stop = now, stopped
        return Report(
            number=current.number,
            origin=current.origin,
            ready=current.ready,
            exhausted=current.exhausted,
            error=None if current.error is None else describe(current.error),
            left=current.left,
            asked=current.ready < current.allowed,
            step=board.step,
            waiting=board.waiting,
            exchanges=board.exchanges,
            topic=board.topic,
            paused=board.is_stopping_clocks,
            paused_share=share,
            farewell=board.farewell,
        )

    def _decide(self, reports: list[Any]) -> Ruling:
        return self._referee.rule([Report(*report) for report in reports], time.monotonic())

    def _apply(self, ruling: Ruling) -> None:
        with self._board.lock:
            current = self._board.current
            if ruling.number == current.number:
                current.cleared = min(ruling.cleared, current.ready)
                current.dry = ruling.dry
                current.fault = Fault(*ruling.source_fault) if ruling.source_fault else None
                self._board.for_callers.notify_all()
