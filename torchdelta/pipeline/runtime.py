"""A stage's helper threads and connections, as the training thread uses them."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from torchdelta import interrupts
from torchdelta.coordination.coordinator import Coordinator
from torchdelta.errors import (
    Fault,
    RankError,
    SyncTimeoutError,
    TorchDeltaError,
    describe,
    name_ranks,
)
from torchdelta.pipeline import rng
from torchdelta.pipeline.policy import ShutdownNotice
from torchdelta.pipeline.position import Fetched, Phase, Position, SourceState
from torchdelta.pipeline.prefetcher import Prefetcher
from torchdelta.pipeline.queue import PrefetchQueue
from torchdelta.pipeline.rounds import Rounds
from torchdelta.pipeline.sources import Source

logger = logging.getLogger("torchdelta")

_LINGER = 0.05


class StageRuntime:
    """Gets the batches on which all ranks agree, pauses, and tells the others of a shutdown.

    It holds no reference to the stage, so that a stage that is dropped can stop its threads.

    Args:
        prefetch: As for FullSync.
        warm: Sees each batch that is fetched ahead, on the prefetcher's thread.
    """

    def __init__(
        self, coordinator: Coordinator, prefetch: int | None, warm: Callable[[Any], None] | None
    ) -> None:
        self.coordinator, self.queue = coordinator, PrefetchQueue(coordinator.clock)
        self.data_wait = self.peer_wait = 0.0
        self.dropped = 0
        self.source: Source | None = None  # That of the pass under way.
        self._prefetch, self._warm, self._depth = prefetch, warm, 0
        self._probe = rng.RaceProbe(enabled=bool(prefetch))  # The default never races.
        self._pid, self._step = os.getpid(), 0
        self._threads: tuple[Rounds, Prefetcher] | None = None
        self._has_started = self._has_taken = False
        self._last_state: SourceState | None = None  # After the last batch that was handed over.
        self._epoch_begun: int | None = None  # If the pass under way began at an epoch's start.
        self._switch = threading.RLock()
        self._switched_by: int | None = None

    @property
    def is_in_own_process(self) -> bool:
        return os.getpid() == self._pid

    @property
    def is_live(self) -> bool:
        """Whether the ranks can still exchange here."""
        return self.coordinator.is_usable and not self.queue.is_shut_down

    def start(self) -> None:
        """Connects the ranks, once. Collective. A failure is raised by the next wait."""
        if self._has_started or self.queue.is_shut_down:
            return
        with interrupts.deferred():
            try:
                self.coordinator.connect(self._step + 1)
            except RankError as error:
                is_timeout = isinstance(error, SyncTimeoutError)
                fault = Fault(is_timeout, str(error), error.step, error.ranks)
                self.coordinator.fail(fault)
                self.queue.fail(fault)
            else:
                rounds = Rounds(self.queue, self.coordinator, lambda: self._step)
                self._threads = rounds, Prefetcher(self.queue, self.coordinator.clock)
            self._has_started = True

    def stop(self, error: BaseException | None = None, step: int | None = None) -> None:
        """Tells the other ranks, and ends the threads. A hung fetch delays it by a second."""
        if not self.is_in_own_process:
            return
        notice = ShutdownNotice(step, None if error is None else describe(error))
        if isinstance(error, SyncTimeoutError) and error.ranks == [self.coordinator.group.rank]:
            notice = ShutdownNotice(error.step, str(error), is_timeout=True)
        with interrupts.deferred():
            if not self.queue.shut_down(notice):
                return
        # The collector can bring any thread here, and none can wait for itself.
        is_helper = threading.current_thread().name.startswith("torchdelta-")
        rounds, prefetcher = self._threads if self._threads and not is_helper else (None, None)
        if rounds:
            rounds.join()
        self.coordinator.close()
        if prefetcher:
            prefetcher.join()

    def set_step(self, step: int) -> None:
        """Learns the last step trained, which the other ranks are told."""
        self._step = step

    def together(
        self, topic: str, patience: float | None = None, *, confirm: bool = True
    ) -> AbstractContextManager[None]:
        """The coordinator's block of that name, at the present step."""
        self.start()
        return self.coordinator.together(topic, self._step, patience=patience, confirm=confirm)

    def exchange(self, topic: str, report: Any = None, decide: Any = list) -> Any:
        """One exchange by itself, at the present step."""
        with self.together(topic, confirm=False):
            return self.coordinator.exchange(report, decide)

    def open(self, source: Source, position: Position, resumed: rng.RngState | None) -> None:
        """Begins the pass that follows `position`. `resumed` is the saved RNG, if it was loaded."""
        self.start()
        self._depth = source.depth(self._prefetch)
        warm = self._warm if self._depth else None
        reader = source.read(position, resumed, is_ahead=bool(self._depth), warm=warm)
        is_mid_pass = bool(resumed) and position.phase is Phase.WITHIN
        is_at_start = not is_mid_pass and position.phase is not Phase.ENDED
        self._epoch_begun = position.epoch if is_at_start else None
        self._last_state = position.source_state if is_mid_pass else None
        self.source, self._has_taken = source, False
        self.queue.open(reader, position.step, position.epoch)

    def peek(self) -> Fetched | None:
        """Waits for the next batch, or for the agreed end, which is None."""
        if self.queue.must_wait:
            self._wait()
        outcome = self.queue.peek(self.coordinator.group.rank)
        if isinstance(outcome, BaseException):
            self.close()
            raise outcome
        return outcome

    def take(self) -> None:
        """Counts the batch that `peek` gave as handed over, and lets the prefetch move on."""
        self._last_state, self._has_taken = self.queue.pop().state, True
        if self._probe.is_untried:
            # A fast source never makes the trainer wait again, so this is the one chance.
            with self._probe.watching():
                self.queue.fetch_ahead(1, _LINGER)
        if self._depth:
            self.queue.fetch_ahead(self._depth)

    def close(self, *, at_end: bool = False, is_cut: bool = False) -> None:
        """Ends the pass. Unless its end is agreed, the other ranks learn that this one left.

        It `is_cut` if no batch was asked for since the last was handed over.
        """
        source, self.source = self.source, None
        if source is None:
            return
        # Or the next pass would depend on how far the prefetch happened to get.
        has_ended = at_end and self.coordinator.group.rank in self.queue.exhausted_ranks
        is_level = has_ended or (is_cut and not self._depth)
        states = self._last_state.generators if self._last_state and not is_level else ()
        rewind = partial(source.generators.set, states, only_followed=True) if states else None
        # On demand, a source's `finally` is its own code too, and must not run beside the loop.
        leftover = self.queue.close(rewind, waits=not self._depth)
        if at_end:
            self._count_dropped(source, leftover)

    def pause(self) -> None:
        """Turns the one switch on, beside which there may be any number of `paused` blocks."""
        with interrupts.deferred():
            thread = self._enter_pause()
            with self._switch:
                if self._switched_by is None:
                    self._switched_by = thread
                else:
                    self.queue.resume(thread)

    def resume(self, *, only_own: bool = False) -> None:
        with interrupts.deferred(), self._switch:
            thread = self._switched_by
            if thread is not None and (thread == threading.get_ident() or not only_own):
                self._switched_by = None
                self.queue.resume(thread)

    @contextmanager
    def paused(self) -> Iterator[None]:
        threads: list[int] = []

        def leave() -> None:
            with interrupts.deferred():
                while threads:
                    self.queue.resume(threads.pop())

        try:
            try:
                with interrupts.deferred():
                    threads.append(self._enter_pause())
                yield
            finally:
                leave()
        finally:
            leave()  # Ctrl-C may have cut the first off before it could be deferred.

    def refuse_own_pause(self) -> None:
        if self.queue.is_paused_by(threading.get_ident()):
            raise TorchDeltaError(
                "this thread paused the stage, so it would wait for itself. Call `resume()`, or "
                "leave the `paused()` block, before asking for the next batch."
            )

    def _enter_pause(self) -> int:
        thread, timeout = threading.get_ident(), self.coordinator.timeout
        if not self.queue.pause(thread, timeout):
            rank, step = self.coordinator.group.rank, self.queue.next_fetch
            raise SyncTimeoutError(
                f"rank {rank} cannot pause: its fetch for step {step:,} has not returned after "
                f"{timeout:g} s. Check that rank's data source, or raise `timeout`.",
                step,
                [rank],
            )
        return thread

    def _wait(self) -> None:
        clock, began = self.coordinator.clock, time.monotonic()
        stopped_before = clock.seconds(began)
        try:
            # The first fetch may draw: the trainer waits through it for that very reason.
            with self._probe.watching() if self._has_taken else nullcontext():
                can_go_on = self.queue.wait(self.coordinator.pause_timeout)
        finally:
            now = time.monotonic()
            began += clock.seconds(now) - stopped_before
            answered = self.queue.answered_at() or now
            self.data_wait += max(0.0, answered - began)
            self.peer_wait += max(0.0, now - max(answered, began))
        if not can_go_on:
            raise self.coordinator.error(is_shut_down=self.queue.is_shut_down)

    def _count_dropped(self, source: Source, leftover: list[Fetched]) -> None:
        dropped = len(leftover)
        if leftover and not self.queue.is_exhausted:
            with suppress(TypeError, NotImplementedError):
                length = leftover[0].state.length or len(source.iterable)
                dropped = max(dropped, length - leftover[0].state.offset + 1)
        self.dropped += dropped
        if self._epoch_begun is not None and not self._has_taken:
            logger.warning(
                "Epoch %d is empty on all ranks, because %s had no batch. Check the sharding, and "
                "that the source can be iterated more than once.",
                self._epoch_begun,
                name_ranks(self.queue.exhausted_ranks),
            )
