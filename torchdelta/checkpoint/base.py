"""What both hooks share: when a version is due, and where a stage meets the engine."""

from __future__ import annotations

import logging
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torchdelta import interrupts
from torchdelta.arguments import optional_group, optional_keep, timeout_seconds, whole_number
from torchdelta.checkpoint.schedule import Schedule
from torchdelta.coordination.coordinator import DEFAULT_TIMEOUT, Coordinator
from torchdelta.coordination.rendezvous import Group
from torchdelta.coordination.vote import Vote
from torchdelta.errors import CheckpointError
from torchdelta.pipeline.hooks import Boundary, Hook
from torchdelta.pipeline.stage import Stage, controller_of
from torchdelta.snapshot.engine import SnapshotEngine
from torchdelta.snapshot.local_plan import Policy
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.log import VersionLog
from torchdelta.tracking.base import ModelDeltaTracker

logger = logging.getLogger("torchdelta")

CLOCK, SIGNAL = 1, 2  # Reasons for a version that one rank may have alone.


class VersionHook(Hook):
    """Writes versions on a schedule: on a stage's coordinator, or else on one of its own."""

    predictable = True  # Where one rank has a reason alone, `due` puts it to a vote.

    def __init__(
        self,
        path: PathLike,
        tracker: ModelDeltaTracker,
        policy: Policy,
        *,
        every: int | timedelta,
        keep: int | None,
        storage_options: StorageOptions,
        group: dist.ProcessGroup | None,
        timeout: float | timedelta | None,
        memory_budget: int | None,
    ) -> None:
        if not isinstance(tracker, ModelDeltaTracker):
            raise TypeError(
                "`tracker` must be a ModelDeltaTracker, such as `DeltaTracker(model, optimizer)`, "
                f"not {type(tracker).__name__}."
            )
        keep, self._schedule = optional_keep(keep), Schedule(every)
        self._group = optional_group(group)
        self._timeout = None if timeout is None else timeout_seconds("timeout", timeout)
        if memory_budget is not None:
            memory_budget = whole_number("memory_budget", memory_budget, low=0)
        self._tracker, self._purpose = tracker, policy.purpose
        self._engine = SnapshotEngine(
            VersionLog(path, storage_options), tracker, policy, keep, memory_budget
        )
        self._stage: Stage | None = None
        self._own: Coordinator | None = None
        self._vote: tuple[Coordinator, Vote, weakref.finalize] | None = None
        self._overdue = self._closed = False
        self._rewinds = self._reason = self._step = 0
        self._count_steps: Callable[[], int] | None = None

    def attach(self, stage: Stage) -> None:
        if self._group is not None or self._timeout is not None:
            raise ValueError(
                "A hook takes `group` and `timeout` only with no stage. Give them to FullSync."
            )
        self._stage, self._closed, self._rewinds = stage, False, 0
        self._schedule.done(None)
        self._engine.rejoin_tracker()

    def due(self, boundary: Boundary) -> bool:
        if self._stage and self._rewinds != controller_of(self._stage).rewinds:
            self._stored(None)  # The same step may now be another state.
        self._step, counted = boundary.step, boundary
        if self._count_steps:
            counted = replace(boundary, step=self._count_steps())
        is_scheduled = self._schedule.due(counted)
        self._reason = self._agreed_reason(boundary) if self._has_own_reasons else 0
        is_timely = self._reason == CLOCK and not self._schedule.is_done(counted.step)
        if self._overdue or is_scheduled or is_timely or self._reason == SIGNAL:
            return True
        self._pass_boundary()
        return False

    def __call__(self, boundary: Boundary) -> None:
        self._at_boundary(boundary)

    def wait(self) -> None:
        """Blocks until every version captured is committed. Call it on all ranks.

        Raises CheckpointError on all of them if the last write failed. Its rows stay dirty, and
        the next boundary writes them.
        """
        clock = self._stage and controller_of(self._stage).runtime.coordinator.clock
        with interrupts.deferred(), clock.busy() if clock else nullcontext():
            self._wait_for_write()
            try:
                self._engine.finish_cleanup()
            except CheckpointError as error:  # Only the leader's, so it is not raised.
                logger.warning("%s", error)

    def stats(self) -> dict[str, float]:
        """What the versions have cost, as plain numbers. Local, from any thread; never blocks.

        Of the last version committed, and 0 before the first:

        - `step`.
        - `rows` and `bytes`, of all ranks. The copy for a base counts in the bytes alone.
        - `stall_seconds`: this rank's wait for it, at the boundary and in the next update.
        - `durable_seconds`: from its boundary to its commit.

        Since the hook was built: `versions`, `total_bytes` and `total_stall_seconds`.
        """
        return self._engine.costs.as_numbers()

    def close(self) -> None:
        """Waits as `wait` does, and lets go of the connections and the tracker.

        A later version blocks until it is written, and has whole any table trained since the close.
        """
        with interrupts.deferred():
            self._closed = True
            try:
                self.wait()
            finally:
                self._engine.cancel_rebase()
                self._hang_up()
                self._engine.leave_tracker()

    @property
    def _is_collective(self) -> bool:  # type: ignore[override]
        return type(self).__call__ is VersionHook.__call__

    @property
    def _has_named_data(self) -> bool:
        return self._stage is not None and controller_of(self._stage).position.data_id is not None

    @property
    def _has_own_reasons(self) -> bool:
        return self._schedule.is_timed

    def _own_reason(self) -> int:
        return CLOCK if self._schedule.has_expired and not self._overdue else 0

    @abstractmethod
    def _at_boundary(self, boundary: Boundary) -> bool:
        """Does the work of a boundary that is due. Returns whether it wrote a version."""

    def _write_now(self, step: int) -> None:
        self._write("the last step", step)

    def _pass_boundary(self) -> None:
        if self._engine.awaits_first_base:
            with interrupts.deferred():
                self._engine.work_on_first_base(lambda: self._coordinator().group)

    def _more_state(self, step: int, group: Group) -> Mapping[str, Any]:
        """What this rank stores beside the tracker's model and optimizers."""
        return {}

    def _maybe_write(self, step: int) -> bool:
        self._checked_step(step := whole_number("step", step, low=0))
        boundary = Boundary(step, 0)
        with interrupts.deferred():
            return self.due(boundary) and self._at_boundary(boundary)

    def _write(
        self, topic: str, step: int | None, *, defers: bool = False, is_last: bool = False
    ) -> bool:
        """One version, with one outcome on all ranks. One that `is_last` is waited for."""
        with interrupts.deferred():
            self._step = self._step if step is None else step
            cost = self._engine.costs.begin()
            try:
                with self._together(topic, confirm=False) as coordinator:
                    self._wait_for_write(or_warn=is_last)
                    step, group = self._step_for(step), coordinator.group
                    is_written = self._engine.save(
                        coordinator, step, lambda: self._more_state(step, group), defers=defers
                    )
                    if is_last or self._closed:
                        self._engine.wait()
                        coordinator.exchange()
            except BaseException:
                self._overdue = True
                self._stored(None)
                raise
            finally:
                self._engine.costs.end(cost)
            self._overdue = not is_written
            if is_written:
                self._step = self._step if self._stage else step
                self._stored(step)
            return is_written

    def _wait_for_write(self, *, or_warn: bool = False) -> None:
        """`or_warn` is for when what follows matters more than the write before it."""
        try:
            self._engine.wait()
        except BaseException as error:
            self._overdue = True
            self._stored(None)
            if not (or_warn and isinstance(error, Exception)) or self._engine.is_writing:
                raise
            logger.warning("%s", error)

    def _stored(self, step: int | None) -> None:
        self._rewinds = controller_of(self._stage).rewinds if self._stage else 0
        self._schedule.done(step)

    def _step_for(self, given: int | None) -> int:
        """The step of a version, once the last one has been waited for."""
        if self._stage:
            return self._count_steps() if self._count_steps else self._stage.step
        if given is None:
            return self._engine.head.step + 1 if self._engine.head else 0
        return given

    def _checked_step(self, given: Any) -> int | None:
        step = None if given is None else whole_number("step", given, low=0)
        if self._stage and step not in (None, self._stage.step):
            raise ValueError(f"The stage is at step {self._stage.step}. Leave `step` out.")
        return step

    @contextmanager
    def _together(self, topic: str, *, confirm: bool = True) -> Iterator[Coordinator]:
        """A block of all ranks, with the model at rest. The caller defers interrupts."""
        coordinator, stage = self._coordinator(), self._stage
        is_lent = stage is not None and coordinator is not self._own
        try:
            with controller_of(stage).at_rest() if stage and is_lent else nullcontext():
                step = stage.step if stage else self._step
                with coordinator.together(topic, step, confirm=confirm):
                    yield coordinator
        finally:
            if self._closed and not is_lent:
                self._hang_up()

    def _coordinator(self) -> Coordinator:
        """The stage's, for as long as that lasts, and else the hook's own."""
        lent = self._stage and controller_of(self._stage).runtime
        if lent and not (lent.coordinator.is_known_over or lent.queue.is_shut_down):
            lent.start()
            return lent.coordinator
        group = lent.coordinator.group if lent else Group.of(self._group)
        if not (self._own and self._own.is_usable and self._own.group.ranks == group.ranks):
            self._hang_up()
            timeout = pause_timeout = whole = self._timeout or DEFAULT_TIMEOUT
            if lent:
                timeout, pause_timeout = lent.coordinator.timeout, lent.coordinator.pause_timeout
                whole = timeout + pause_timeout
            self._own = Coordinator(group, self._purpose, timeout, pause_timeout, whole)
        assert self._own is not None
        return self._own

    def _agreed_reason(self, boundary: Boundary) -> int:
        reason, coordinator = self._own_reason(), self._coordinator()
        if coordinator.group.size == 1:
            return reason
        if not self._vote or self._vote[0] is not coordinator:
            self._end_vote()
            coordinator.connect(boundary.step)
            vote = Vote(coordinator.channel(), coordinator.timeout)
            self._vote = coordinator, vote, weakref.finalize(self, vote.close)
        return self._vote[1].at_boundary(boundary.step, reason, is_urgent=reason == SIGNAL)

    def _end_vote(self) -> None:
        vote, self._vote = self._vote, None
        if vote:
            vote[2]()

    def _hang_up(self) -> None:
        self._end_vote()
        own, self._own = self._own, None
        if own:
            own.close()


def count_steps(hook: VersionHook, count: Callable[[], int]) -> None:
    """Has `every` and the versions go by a trainer's own count, which may stand still or skip."""
    hook._count_steps = count
    hook._schedule.count_from(count())


def write_unless_stored(hook: VersionHook) -> None:
    """For a trainer that stops inside an epoch. Collective."""
    if not hook._schedule.is_done(step := hook._step_for(None)):
        hook._write_now(step)
