"""When a step is agreed, an epoch ends or a rank has timed out, as rules with no threads.

The leader applies them to all ranks' statuses, once a round. Only its clock is read, so all ranks
get one verdict.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchdelta.errors import Fault, name_ranks

_NO_PASS = -1
_ERROR_GRACE = 0.5  # Seconds for other ranks to meet the same error, and so keep their own.
_LATEST_WARNING = 60.0


class ShutdownNotice(NamedTuple):
    """A rank shuts down: because of `cause` at `step`, as far as these are known."""

    step: int | None
    cause: str | None
    is_timeout: bool = False


class RankStatus(NamedTuple):
    """Where one rank stands. Steps count from 1 over all epochs."""

    number: int = 0  # Its pass: 1 for the first that it began.
    origin: tuple[int, int] = (0, 0)  # The step and the epoch at which that pass began.
    ready: int = 0  # The last step for which it has fetched a batch.
    exhausted: bool = False  # There is none after that.
    error: str | None = None  # Why not, if the source raised.
    left: bool = False  # It broke out of the pass.
    asked: bool = False  # Its source has been asked for the next batch.
    step: int = 0  # The last step trained.
    waiting: int = 0  # The step that it is waiting for, or 0.
    exchanges: int = 0  # How many exchanges its training thread has entered.
    topic: str | None = None  # That of the exchange in which it waits.
    paused: bool = False
    paused_share: float = 0.0  # Of the time since its last status.
    notice: ShutdownNotice | None = None


class Decision(NamedTuple):
    """What the leader tells all ranks at the end of a round."""

    number: int  # The pass that the next three are about.
    agreed: int  # The last step for which all ranks have a batch.
    exhausted: list[int] | None = None  # The ranks whose data ends there, once that is agreed.
    source_fault: Fault | None = None  # What ends the pass there instead.
    fault: Fault | None = None  # What ends the stage.
    warning: str | None = None
    paused: bool = False


@dataclass
class _Clock:
    """The time spent waiting for one step. It is stopped, but never reset."""

    running: float = 0.0
    stopped: float = 0.0
    stopped_by: Counter[int] = field(default_factory=Counter)  # In milliseconds.
    warned: bool = False


class SyncPolicy:
    """Decides each round from the ranks' statuses and the time. It neither waits nor talks."""

    def __init__(self, ranks: Sequence[int], timeout: float, pause_timeout: float) -> None:
        self._ranks, self._timeout, self._pause_timeout = ranks, timeout, pause_timeout
        self._number, self._agreed = 0, 0
        self._exhausted: list[int] | None = None
        self._source_fault: Fault | None = None
        self._error_seen: float | None = None
        self._clocks: dict[tuple[int, int], _Clock] = {}
        self._ticking: set[tuple[int, int]] = set()
        self._last_round = 0.0
        self._statuses: dict[int, RankStatus] = {}
        self._warning: str | None = None

    def decide(self, statuses: Sequence[RankStatus], now: float) -> Decision:
        self._statuses, self._warning = dict(zip(self._ranks, statuses, strict=True)), None
        fault = self._open_pass()
        # With a fault there is no pass, or a rank that is behind would be given a batch.
        number = _NO_PASS if fault else self._number
        if not fault:
            self._agree(now)
            fault = self._shutdown() or self._time_waits(now)
        self._last_round = now
        outcome = self._exhausted, self._source_fault, fault, self._warning
        return Decision(number, self._agreed, *outcome, any(s.paused for s in statuses))

    @property
    def _is_over(self) -> bool:
        return self._exhausted is not None or self._source_fault is not None

    def _open_pass(self) -> Fault | None:
        number = min(status.number for status in self._statuses.values())
        if number == self._number:
            return None
        origins = {
            rank: tuple(s.origin) for rank, s in self._statuses.items() if s.number == number
        }
        behind, ahead = min(origins.values()), max(origins.values())
        self._number, self._agreed = number, ahead[0]
        self._exhausted = self._source_fault = self._error_seen = None
        if behind == ahead:
            return None
        culprits = [rank for rank, origin in origins.items() if origin != ahead]
        return self._blame(
            culprits,
            f"began a pass after step {behind[0]:,} in epoch {behind[1]}, and the others after "
            f"step {ahead[0]:,} in epoch {ahead[1]}. All ranks must leave the loop at the same "
            "step, and restore together.",
        )

    def _agree(self, now: float) -> None:
        statuses = self._statuses
        if self._is_over or any(self._is_gone(s, self._number) for s in statuses.values()):
            return
        self._agreed = min(status.ready for status in statuses.values())
        short = {rank: s for rank, s in statuses.items() if s.ready == self._agreed}
        # Every rank must answer first, so that each source is read equally far in every run.
        answered = all(status.exhausted for status in short.values())
        if failed := [rank for rank, status in short.items() if status.error]:
            self._error_seen = self._error_seen or now
            if answered or now - self._error_seen >= _ERROR_GRACE:
                cause = short[failed[0]].error
                text = f"could not read the batch for step {self._agreed + 1:,}: {cause}"
                self._source_fault = self._blame(failed, text)
        elif answered:
            self._exhausted = list(short)

    def _shutdown(self) -> Fault | None:
        leaving = {rank: s.notice for rank, s in self._statuses.items() if s.notice}
        if not leaving:
            return None
        # A rank that fails takes the others with it, so one that gives a cause is the first to go.
        if failed := {rank: notice for rank, notice in leaving.items() if notice.cause}:
            step, cause, is_timeout = next(iter(failed.values()))
            step = self._agreed + 1 if step is None else step
            if is_timeout:
                exchanges = min(self._statuses[rank].exchanges for rank in failed)
                return Fault(True, str(cause), step, sorted(failed), exchanges)
            return self._blame(list(failed), f"failed, so step {step:,} cannot end: {cause}", step)
        return self._early_exit(list(leaving))

    def _early_exit(self, ranks: list[int]) -> Fault:
        return self._blame(
            ranks,
            f"left the loop after step {self._statuses[ranks[0]].step:,}, so step "
            f"{self._agreed + 1:,} cannot happen. All ranks must break out at the same step.",
        )

    def _time_waits(self, now: float) -> Fault | None:
        was_ticking, self._ticking = self._ticking, set()
        for wait, late in self._waits():
            gone = [rank for rank in late if self._is_gone(self._statuses[rank], wait.number)]
            if gone and not wait.left:
                return self._early_exit(gone)
            key = (wait.number, wait.waiting)
            clock = self._clocks.setdefault(key, _Clock())
            if key in was_ticking and key not in self._ticking:
                self._tick(clock, now - self._last_round)
            self._ticking.add(key)
            if fault := self._read_clock(clock, wait, late):
                return fault
        if self._clocks:
            trained = min((status.number, status.step) for status in self._statuses.values())
            self._clocks = {key: clock for key, clock in self._clocks.items() if key > trained}
        return None

    def _waits(self) -> Iterator[tuple[RankStatus, list[int]]]:
        """For each thing that ranks wait for: one of them, and the ranks that hold it up."""
        paused = any(status.paused and status.waiting for status in self._statuses.values())
        waits = {
            (s.number, s.waiting, s.topic, s.exchanges if s.topic else 0, s.left): s
            for s in self._statuses.values()
            if s.waiting and (paused or not self._is_served(s))
        }
        for wait in sorted(waits.values(), key=lambda wait: (wait.number, wait.waiting)):
            late = [rank for rank, status in self._statuses.items() if self._holds_up(status, wait)]
            if late or paused:
                yield wait, late

    def _is_served(self, wait: RankStatus) -> bool:
        """Whether the batch that it waits for is agreed, or that there is none."""
        is_decided = self._is_over or wait.waiting <= self._agreed
        return is_decided and wait.number == self._number and not wait.topic

    def _holds_up(self, status: RankStatus, wait: RankStatus) -> bool:
        if wait.topic:
            return status.exchanges < wait.exchanges
        if self._is_served(wait):
            return False
        if status.number != wait.number or status.left:
            return True
        return status.ready < wait.waiting and not status.exhausted

    @staticmethod
    def _is_gone(status: RankStatus, number: int) -> bool:
        return status.number > number or (status.number == number and status.left)

    def _tick(self, clock: _Clock, elapsed: float) -> None:
        shares = {rank: s.paused_share for rank, s in self._statuses.items() if s.paused_share}
        stopped = elapsed * max(shares.values(), default=0.0)
        clock.running += elapsed - stopped
        clock.stopped += stopped
        clock.stopped_by.update({rank: round(1000 * elapsed * x) for rank, x in shares.items()})

    def _read_clock(self, clock: _Clock, wait: RankStatus, late: list[int]) -> Fault | None:
        if clock.stopped > self._pause_timeout:
            # Every rank runs hooks for a moment; name those that took real time.
            least = max(clock.stopped_by.values()) / 20
            return self._blame(
                [rank for rank, time in clock.stopped_by.items() if time >= least],
                f"stayed paused, in hooks or in a replay for over {self._pause_timeout:g} s before "
                f"step {wait.waiting:,}. Call `resume()`, or raise `pause_timeout`.",
                wait.waiting,
                is_timeout=True,
            )
        if not late:
            return None
        if clock.running > self._timeout:
            text = self._lateness(wait, late, f"{self._timeout:g}")
            is_data = wait.topic is None and not self._is_training(late)
            cure = "data source" if is_data else "training step and its calls"
            text += f" Check that rank's {cure}, or raise `timeout`."
            return self._blame(late, text, wait.waiting, is_timeout=True)
        if not clock.warned and clock.running > min(self._timeout / 3, _LATEST_WARNING):
            clock.warned = True
            text = self._lateness(wait, late, f"{clock.running:.1f}")
            self._warning = f"{name_ranks(late)} {text} The timeout is {self._timeout:g} s."
        return None

    def _is_training(self, late: list[int]) -> bool:
        """Whether the trainers are what is late, and not their sources."""
        return not any(self._statuses[rank].asked for rank in late)

    def _lateness(self, wait: RankStatus, late: list[int], seconds: str) -> str:
        lack = f"had not reached {wait.topic} before" if wait.topic else "had no batch for"
        if not wait.topic and self._is_training(late):
            lack = f"had not got past step {self._statuses[late[0]].step:,}, holding up"
        ready = set(self._ranks).difference(late)
        others = f" ({name_ranks(ready)} {'was' if len(ready) == 1 else 'were'} ready)"
        return f"{lack} step {wait.waiting:,} after {seconds} s{others if ready else ''}."

    def _blame(
        self, ranks: list[int], text: str, step: int | None = None, *, is_timeout: bool = False
    ) -> Fault:
        step = self._agreed + 1 if step is None else step
        exchanges = min(self._statuses[rank].exchanges for rank in ranks)
        return Fault(is_timeout, f"{name_ranks(ranks)} {text}", step, sorted(ranks), exchanges)
