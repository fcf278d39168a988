"""The life of one stage's helper threads and connections."""

from __future__ import annotations

import os
import threading

import torch.distributed as dist

from torchdelta import interrupts
from torchdelta.comm import Team
from torchdelta.errors import RankError, SyncTimeoutError, TorchDeltaError, describe
from torchdelta.pipeline.agreement import Agreement
from torchdelta.pipeline.board import Board
from torchdelta.pipeline.fetcher import Fetcher
from torchdelta.pipeline.meeting import Meeting
from torchdelta.pipeline.referee import Farewell, Fault


class Crew:
    """Holds no reference to the stage, so that a stage that is dropped can stop its threads."""

    def __init__(
        self, group: dist.ProcessGroup | None, timeout: float, pause_timeout: float
    ) -> None:
        self.board = Board()
        self.timeout, self.pause_timeout = timeout, pause_timeout
        self.pid = os.getpid()
        self._group = group
        self._team: Team | None = None
        self._agreement: Agreement | None = None
        self._fetcher: Fetcher | None = None

    @property
    def team(self) -> Team:
        # Until the start it is looked up anew: a stage may be built before the process group.
        return self._team or Team.of(self._group)

    @property
    def is_live(self) -> bool:
        """Whether the ranks can still meet here."""
        over = self.board.farewell or self.board.fault
        return not over and (self._agreement is None or self._agreement.can_meet)

    @property
    def is_known_over(self) -> bool:
        """Whether the program has shut the stage down, or has been told that it failed."""
        return self.board.fault_raised or self.board.farewell is not None

    @property
    def meeting_wait(self) -> float:
        return self._agreement.meeting_wait if self._agreement else 0.0

    def start(self) -> None:
        """Connects the ranks, once. Collective. A failure is left on the board, for a wait."""
        if self._team or self.board.farewell:
            return
        with interrupts.deferred():
            team = self.team
            try:
                self._agreement = Agreement(self.board, team, self.timeout, self.pause_timeout)
            except RankError as error:
                is_timeout = isinstance(error, SyncTimeoutError)
                self.board.fault = Fault(is_timeout, str(error), error.step, error.ranks)
            else:
                self._fetcher = Fetcher(self.board)
            self._team = team

    def meeting(self, topic: str, patience: float | None = None) -> Meeting:
        self.start()
        if self._agreement is None:
            raise self.error()
        return self._agreement.meeting(topic, self.board.step, patience)

    def error(self) -> TorchDeltaError:
        """Why the stage cannot go on."""
        self.board.fault_raised = True
        if self.board.fault and not self.board.farewell:
            return self.board.fault.error()
        return TorchDeltaError("this stage is shut down. Build a new FullSync to go on.")

    def stop(self, error: BaseException | None = None, step: int | None = None) -> None:
        """Tells the other ranks, and ends the threads. A hung fetch delays it by a second."""
        if os.getpid() != self.pid:
            return
        with interrupts.deferred(), self.board.lock:
            if self.board.farewell:
                return
            self.board.farewell = Farewell(step, None if error is None else describe(error))
            if isinstance(error, SyncTimeoutError) and error.ranks == [self.team.rank]:
                self.board.farewell = Farewell(error.step, str(error), is_timeout=True)
            self.board.wake_all()
        # The collector can bring any thread here, and none can wait for itself.
        is_helper = threading.current_thread().name.startswith("torchdelta-")
        if self._agreement and self._fetcher and not is_helper:
            self._agreement.join()
            self._fetcher.join()
