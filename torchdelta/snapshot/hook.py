"""The part of a hook that writes versions on a schedule, with a stage or without one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from torchdelta import interrupts
from torchdelta.arguments import optional_keep, whole_number
from torchdelta.comm import Channel, Team
from torchdelta.pipeline import Boundary, Hook, Stage, controller_of
from torchdelta.pipeline.meeting import Meeting
from torchdelta.pipeline.stage import DEFAULT_TIMEOUT
from torchdelta.snapshot.engine import Recorder
from torchdelta.snapshot.schedule import Schedule
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.log import VersionLog
from torchdelta.tracking import ModelDeltaTracker

logger = logging.getLogger("torchdelta")


class VersionHook(Hook):
    def __init__(
        self,
        path: PathLike,
        tracker: ModelDeltaTracker,
        recorder: Callable[[VersionLog, ModelDeltaTracker, int | None], Recorder],
        *,
        every: int | timedelta,
        keep: int | None,
        storage_options: StorageOptions,
    ) -> None:
        if not isinstance(tracker, ModelDeltaTracker):
            raise TypeError(
                "`tracker` must be a ModelDeltaTracker, such as `DeltaTracker(model, optimizer)`, "
                f"not {type(tracker).__name__}."
            )
        keep = optional_keep(keep)
        self._schedule = Schedule(every)
        self.predictable = self._schedule.predictable
        self._tracker = tracker
        self._recorder = recorder(VersionLog(path, storage_options), tracker, keep)
        self._stage: Stage | None = None
        self._channels: dict[str, Channel] = {}
        self._overdue = self._closed = False
        self._rewinds = 0

    def attach(self, stage: Stage) -> None:
        self._stage, self._closed, self._rewinds = stage, False, 0
        self._schedule.done(None)
        self._recorder.rejoin_tracker()

    def due(self, boundary: Boundary) -> bool:
        if self._stage and self._rewinds != controller_of(self._stage).rewinds:
            self._stored(None)  # The same step may now be another state.
        return self._overdue or self._schedule.due(boundary)

    def wait(self) -> None:
        """Blocks until every version captured is committed. Call it on all ranks.

        Raises CheckpointError on all of them if the last write failed. Its rows stay dirty, and
        the next boundary writes them.
        """
        with interrupts.deferred():
            self._settle()
            with self._clocks_stopped():
                trouble = self._recorder.finish_cleanup()
        if trouble:  # Only the hub's, so it is not raised.
            logger.warning("%s", trouble)

    def close(self) -> None:
        """Waits as `wait` does, and lets go of the connections and the tracker.

        A later version blocks until it is written, and has whole any table trained since the close.
        """
        with interrupts.deferred():
            self._closed = True
            try:
                self.wait()
            finally:
                self._recorder.cancel_rebase()
                self._hang_up()
                self._recorder.leave_tracker()

    def _settle(self, *, borrowed: bool = False) -> None:
        try:
            with self._clocks_stopped():
                self._recorder.settle(borrowed=borrowed)
        except BaseException:
            self._overdue = True
            self._stored(None)
            raise

    def _clocks_stopped(self) -> AbstractContextManager[None]:
        board = self._stage and controller_of(self._stage).crew.board
        return board.clocks_stopped() if board else nullcontext()

    def _stored(self, step: int | None) -> None:
        self._rewinds = controller_of(self._stage).rewinds if self._stage else 0
        self._schedule.done(step)

    def _capture(self, meeting: Meeting, step: int, more_state: Mapping[str, Any]) -> None:
        self._overdue = True  # Stays so if anything below raises.
        channel = self._channel("writer", meeting.team)
        timeout = self._timeouts()[1]
        must_wait = self._recorder.capture(meeting, channel, step, more_state, timeout)
        self._overdue = False
        self._stored(step)
        if must_wait or self._closed:
            self._settle(borrowed=must_wait)

    def _step_for(self, given: int | None) -> int:
        """The step of a version that is asked for by hand, once the last one has settled."""
        if given is None:
            tip = self._recorder.tip
            return self._stage.step if self._stage else tip.manifest.step + 1 if tip else 0
        if self._stage and given != self._stage.step:
            raise ValueError(f"The stage is at step {self._stage.step}. Leave `step` out.")
        return whole_number("step", given, low=0)

    @contextmanager
    def _together(self, topic: str) -> Iterator[Meeting]:
        """A meeting of all ranks, with the model at rest. The caller defers interrupts."""
        controller = self._stage and controller_of(self._stage)
        if controller and not controller.crew.is_known_over:
            with controller.at_rest(), controller.crew.meeting(topic) as meeting:
                yield meeting
            return
        team = controller.crew.team if controller else Team.of(None)
        try:
            channel = self._channel("meetings", team)
            with Meeting(channel, topic, step=self._step, timeout=sum(self._timeouts())) as meeting:
                yield meeting
        finally:
            if self._closed:
                self._hang_up()

    @property
    def _step(self) -> int:
        return self._stage.step if self._stage else 0

    def _timeouts(self) -> tuple[float, float]:
        """For a rank to arrive, and for work during which the clocks are stopped."""
        crew = self._stage and controller_of(self._stage).crew
        return (crew.timeout, crew.pause_timeout) if crew else (DEFAULT_TIMEOUT, DEFAULT_TIMEOUT)

    def _channel(self, use: str, team: Team) -> Channel:
        channel = self._channels.get(use)
        if channel is None or channel.closed or channel.team.ranks != team.ranks:
            purpose, timeout = f"{self._recorder.purpose}/{use}", self._timeouts()[0]
            channel = self._channels[use] = Channel(team, purpose, step=self._step, timeout=timeout)
        return channel

    def _hang_up(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()
