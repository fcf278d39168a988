"""A stage's steps, epochs and boundaries, as the training loop goes through them."""

from __future__ import annotations

import copy
import logging
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from torchdelta import interrupts
from torchdelta.coordination.coordinator import Coordinator
from torchdelta.errors import PositionError, Preempted, TorchDeltaError, Unwinding
from torchdelta.pipeline import rng
from torchdelta.pipeline.callers import refuse_trainers_that_pull_ahead
from torchdelta.pipeline.hooks import BEFORE_HOOKS, Boundary, Hook, HookProgress, HookRunner
from torchdelta.pipeline.position import Fetched, Phase, Position
from torchdelta.pipeline.runtime import StageRuntime
from torchdelta.pipeline.sources import Source, is_one_shot
from torchdelta.tracking.base import ModelDeltaTracker

logger = logging.getLogger("torchdelta")

WRONG_PROCESS = (
    "FullSync is being copied, or used in a loader's worker or some other process that did not "
    "build it. Put it last, in the training process: `FullSync(DataLoader(...))`, or "
    "`.delta_sync()` at the end of a DataLoader2 graph."
)


class EpochIterator(Iterator[Any]):
    """What a `for` loop holds. Dropping it before the end is how the stage learns of a `break`.

    `before_opening` may raise to refuse that the source is opened.
    """

    def __init__(
        self, controller: Controller, source: Any, before_opening: Callable[[], None]
    ) -> None:
        self.source, self.before_opening, self.ended = source, before_opening, False
        self._controller = controller

    def __next__(self) -> Any:
        if self.ended:
            raise StopIteration
        self.ended, batch = self._controller.next(self)
        if self.ended:
            raise StopIteration
        return batch

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # By then, modules have lost their names.
            self._controller.loop_left(id(self))


class Controller:
    """Hands batches to the training loop, keeps the position, and fires the hooks between steps.

    A trainer may pull batches before it trains on them. Those wait in `_untrained`, so that a
    checkpoint never counts them as done. `rewinds` counts the times that the position was set.
    `is_last_batch` says that some rank has none after the one in hand, if the source reads ahead.
    """

    def __init__(
        self,
        source: Any,
        coordinator: Coordinator,
        tracker: ModelDeltaTracker | None,
        hooks: dict[str, Hook],
        *,
        prefetch: int | None,
        auto_boundary: bool,
        data_id: str | None = None,
    ) -> None:
        self.runtime = StageRuntime(coordinator, prefetch, tracker.prefetch if tracker else None)
        self.runner = HookRunner(hooks, self.runtime)
        self.tracker, self.auto_boundary = tracker, auto_boundary
        self.position, self.rewinds = Position(data_id=data_id), 0
        self.has_moved_on = False  # Whether the last load began new data.
        self._data_id, self._loaded_step = data_id, -1
        self._unfinished: dict[str, Any] | None = None  # A loaded state that it may not leave.
        self._later: dict[str, Any] | None = None  # One that has finished this stage's data.
        self._source, self.is_last_batch = Source.of(source), False
        self._untrained: deque[Position] = deque()
        self._pass_origin = self.position
        self._loop: int | None = None  # The id of the live iterator, which we must not keep alive.
        self._loop_thread: int | None = None
        self._training_threads = {threading.get_ident(), threading.main_thread().ident}
        self._interrupted = False  # An error left the loop, and the next loop goes on from there.
        self._boundary_owed = False  # Whether hooks may be due before the next batch.
        self._is_resuming = self._has_handed_over = False
        self._is_unwinding = Unwinding()
        self._resumed: rng.RngState | None = None
        self._rng_before_fetch: rng.RngState | None = None
        weakref.finalize(self, self.runtime.stop)

    def __reduce__(self) -> NoReturn:
        raise TorchDeltaError(WRONG_PROCESS)

    @property
    def in_loop(self) -> bool:
        return self._loop is not None and not self.runtime.queue.is_shut_down

    @property
    def is_data_finished(self) -> bool:
        return self._later is not None

    @property
    def upcoming_pass(self) -> int:
        """The number, from 0, of the pass that a new loop would read or go on with."""
        front = self._front
        return front.passes - bool(self._goes_on_with(front))

    def begin(
        self, source: Any, before_opening: Callable[[], None] = lambda: None
    ) -> EpochIterator:
        self._check_caller()
        self._refuse_inside_hook("start a pass")
        with interrupts.deferred():
            self.runtime.resume(only_own=True)
            is_open = self.runtime.source and self.runtime.source.given is source
            if not (is_open and (self._interrupted or is_one_shot(source))):
                self.leave_pass()
            batches = EpochIterator(self, source, before_opening)
            self._loop = id(batches)
        return batches

    def next(self, batches: EpochIterator) -> tuple[bool, Any]:
        """Whether the loop is over, and if not, its next batch."""
        if id(batches) != self._loop:
            raise TorchDeltaError("a newer pass has replaced this iterator. Use one at a time.")
        self._check_caller()
        self._refuse_inside_hook("ask for a batch")
        with interrupts.deferred():
            self._interrupted = True
            try:
                return self._next(batches)
            except KeyboardInterrupt:
                self._interrupted = False  # As after a `break`: it may have ended the workers too.
                raise

    def step_done(self) -> None:
        self._check_caller()
        self._refuse_inside_hook("call `step_done()`")
        if self.auto_boundary:
            raise TorchDeltaError("`step_done()` needs a stage built with `auto_boundary=False`.")
        with interrupts.deferred():
            self._finish_boundary()  # These two are left over if a hook raised.
            self._end_epochs()
            if not self._untrained:
                raise TorchDeltaError(
                    "`step_done()` was called more often than batches were handed over. Call it "
                    "once after each training step."
                )
            self._reach_boundary(self._untrained.popleft())
            self._finish_boundary()
            self._end_epochs()

    def use(self, source: Source) -> None:
        """Has the next pass read that one, which a trainer may have opened already."""
        if source is not self._source:
            self.leave_pass()
            self._source = source

    def open_early(self) -> None:
        """Goes to the saved place in the source now, and not when a batch is asked for."""
        is_ahead = bool(self._source.depth(None))
        with self.runtime.coordinator.clock.busy():
            self._source.open_early(self.position, self._resumed, is_ahead=is_ahead)

    def finish_step(self) -> None:
        """Runs the hooks for the batch in hand, as asking for the next would. Collective."""
        with interrupts.deferred():
            self._finish_boundary()

    def end_epoch(self) -> None:
        """Ends the epoch with the batch in hand, for a trainer that asks for no more. Collective.

        That step and the epoch have one boundary between them.
        """
        with interrupts.deferred():
            if self.runtime.source is None:
                return
            self.runtime.close(is_cut=True)
            state = self.position.source_state
            self._pass_origin = self.position
            self._hand_over(Phase.ENDED, source_state=state and state._replace(is_cut=True))
            self._end_epochs()
            self._loop = None
            self._source.pass_ended()

    def loop_left(self, loop: int) -> None:
        if loop == self._loop and self.runtime.is_in_own_process:
            with interrupts.deferred():
                self._loop = None
                if not (self._interrupted or is_one_shot(self._source.given)):
                    self.leave_pass()

    def leave_pass(self) -> None:
        """Gives up the pass under way, if any, and its batches that are pulled but not trained."""
        with interrupts.deferred():
            if self.runtime.source is not None:
                self.runtime.close()
                self._source.pass_ended()
                while self._untrained and self._untrained[-1].phase is Phase.WITHIN:
                    self._untrained.pop()
                # A `break` makes no boundary, but one that has begun is finished.
                self._boundary_owed &= self.runner.progress.last != BEFORE_HOOKS
            if self._interrupted:  # After Ctrl-C it stays, for the `save()` that may follow.
                self._interrupted, self._rng_before_fetch = False, None

    def state_dict(self) -> dict[str, Any]:
        if kept := self._later or self._unfinished:
            return copy.deepcopy(kept)
        position, state = self.position, self._rng_before_fetch
        if self._resumed and position.phase is not Phase.BEFORE:
            state = self._resumed
        is_ahead = (
            state or self._is_resuming or self._untrained or self.runtime.queue.has_read_ahead
        )
        state = state or rng.capture(self._source.generators)
        position = position if is_ahead else position.with_generators(state)
        hooks = {"last": self.runner.progress.last, "votes": dict(self.runner.progress.votes)}
        return {**position.to_state(state, self.runtime.coordinator.group.size), "hooks": hooks}

    def load(self, state: Mapping[str, Any]) -> None:
        """Goes to a saved position. A live loop goes on from there."""
        position, resumed, world_size = Position.from_state(state)
        progress = HookProgress(**copy.deepcopy(state.get("hooks") or {"last": None}))
        with interrupts.deferred():
            self._rewind()
            group = self.runtime.coordinator.group
            if world_size != group.size:
                # A source that shuffles and then takes its share needs ranks that draw alike.
                saved = position.source_state
                has_drawn = saved and (
                    saved.has_drawn or (saved.preparation and saved.preparation["rng"])
                )
                rng.derive(resumed, group.size, None if has_drawn else group.index)
                resumed, position = rng.capture(self._source.generators), position.resized()
            self._later = self._unfinished = None
            self._loaded_step, name = position.step, self._data_id
            self.has_moved_on = name not in (None, position.data_id, *position.finished)
            if name is not None and (self.has_moved_on or name in position.finished):
                if name in position.finished:
                    self._later = copy.deepcopy(dict(state))
                elif position.is_inside_epoch:
                    self._unfinished = copy.deepcopy(dict(state))
                position = position.moved_on(name)._replace(epoch=position.finished.get(name, 0))
                resumed, progress = {**resumed, "generators": {}}, HookProgress(None)
            self._source.load(position, resumed)
            self._resumed = resumed
            self._move_to(position)
            self.runner.go_back_to(progress)
            self._boundary_owed = self._is_resuming = True

    def restart_epoch(self) -> None:
        with interrupts.deferred():
            self._rewind()
            self._source.restart_epoch()
            self._unfinished = None
            if self._resumed and self.position.phase is Phase.WITHIN:
                rng.apply(self._resumed, self._source.generators)
            self._move_to(self.position.epoch_restarted())

    def set_seed(self, seed: int) -> None:
        """Keeps the seed of a source that is seeded for each pass, for a resume to find."""
        self.position = self.position._replace(seed=seed)

    def adopt_thread(self) -> None:
        """Learns that this thread trains, and is about to."""
        self._training_threads.add(threading.get_ident())
        if not (self.position.passes or self.rewinds or self.in_loop):
            self._source.pass_ended()

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """Keeps new fetches from starting and, for another thread, the trainer between steps."""
        queue, coordinator = self.runtime.queue, self.runtime.coordinator
        with queue.held(), coordinator.clock.busy():
            is_elsewhere = self._loop_thread not in (None, threading.get_ident())
            timeout = coordinator.timeout
            if is_elsewhere and not queue.await_trainer(lambda: not self.in_loop, timeout):
                raise TorchDeltaError(
                    f"the training step did not end within {timeout:g} s. Make this call from the "
                    "training thread, or from a hook."
                )
            yield

    def shutdown(self, error: BaseException | None = None) -> None:
        is_trainer = threading.get_ident() == self._loop_thread and not self.runner.running
        try:
            if is_trainer and not (error or self._is_unwinding or self.runner.is_closed):
                self._finish()
        except BaseException as failure:
            error = failure
            raise
        finally:
            # The notice goes first: closing a hook may wait for ranks that wait for this one.
            self.runtime.stop(None if isinstance(error, Preempted) else error)
            self.runner.close(quietly=error is not None)

    def warn_if_unused(self) -> None:
        if self.position.step == self._loaded_step and not self._has_handed_over:
            name = self.position.data_id
            logger.warning(
                "Step %d was restored, and no batch was left to train%s. For new data, give %s.",
                self.position.step,
                "" if name is None else f" of `data_id={name!r}`",
                "its name as `data_id`" if name is None else "another `data_id`",
            )
        if self.runner.hooks and not self.position.passes and not self.rewinds:
            logger.warning(
                "The stage counted no step, so its hooks never ran. Loop over the stage and not "
                "over its source%s.",
                "" if self.auto_boundary else ", and call `step_done()` after each step",
            )

    @property
    def _front(self) -> Position:
        """The position of the batches handed over."""
        if not self._untrained:
            return self.position
        last = self._untrained[-1]
        return last.next_epoch() if last.phase is Phase.ENDED else last

    def _finish(self) -> None:
        if self.runtime.is_live:
            self._move_to(self.position.closed())
            self.runner.finish()
        elif any(hook._has_last_version for hook in self.runner.hooks.values()):
            logger.warning(
                "The stage was over before this rank left it, so its hooks wrote no last version. "
                "Put work of one rank alone in `paused()`, or after the `with` block."
            )

    def _goes_on_with(self, position: Position) -> bool:
        return position.phase is Phase.ENDED or (
            position.phase is Phase.WITHIN and self._resumed is not None
        )

    def _rewind(self) -> None:
        self.leave_pass()
        self._untrained.clear()
        self._rng_before_fetch = None
        self.rewinds += 1

    def _check_caller(self) -> None:
        if not self.runtime.is_in_own_process:
            raise TorchDeltaError(WRONG_PROCESS)
        thread = threading.get_ident()
        if (self.tracker or self.runner.hooks) and thread not in self._training_threads:
            raise TorchDeltaError(
                "FullSync has hooks or a tracker, which need the training thread, but thread "
                f"{threading.current_thread().name!r} iterates it. Put it last, after any "
                "prefetcher; or, if this thread trains, enter its `with` block here."
            )
        self._loop_thread = thread

    def _refuse_inside_hook(self, action: str) -> None:
        if self.runner.running:
            raise TorchDeltaError(f"a hook cannot {action} on the stage that runs it.")

    def _next(self, batches: EpochIterator) -> tuple[bool, Any]:
        self.runtime.refuse_own_pause()
        if self._unfinished:
            then = self._unfinished.get("data_id")
            raise PositionError(
                f"the checkpoint is inside an epoch of `data_id={then!r}`, and this run has "
                f"{self._data_id!r}. Finish that data first or, to drop the rest of it, call "
                "`restart_epoch()` after restoring."
            )
        if has_ended := self.is_data_finished:
            self._move_to(self.position.next_epoch())
        while not has_ended:
            if self._boundary_owed:  # Asked again each time, since a hook may restore.
                self._finish_boundary()
                continue
            if self.runtime.source is None:
                self._open_pass(batches)
            if (fetched := self._peek()) is None:
                has_ended = self._end_pass()
                continue
            self.is_last_batch = self._is_last_anywhere(fetched)
            batch = self._source.hand_over(fetched.batch, is_last=self.is_last_batch)
            if self.tracker:
                self.tracker.observe(batch)  # First, so that a refused batch is not lost.
            interrupts.check()  # The last moment at which the batch does not count as trained.
            self.runtime.take()
            self._hand_over(Phase.WITHIN, step=self._front.step + 1, source_state=fetched.state)
            self._interrupted, self._has_handed_over = False, True
            return False, batch
        self._loop, self._interrupted = None, False
        self._source.pass_ended()
        return True, None

    def _open_pass(self, batches: EpochIterator) -> None:
        batches.before_opening()
        if self.auto_boundary and self.runner.hooks:
            refuse_trainers_that_pull_ahead()
        if batches.source is not self._source.given:  # DataLoader2 iterates a copy.
            self._source = Source.of(batches.source)
        front, source = self._front, self._source
        source.generators.refresh()
        self._pass_origin = front._replace(passes=self.upcoming_pass + 1)
        self._rng_before_fetch = None
        if not self._goes_on_with(front):
            self._pass_origin = self._pass_origin._replace(source_state=None)
            if not self._untrained:
                # Opening the source draws. Until a batch comes of it, a save must not show that.
                self._rng_before_fetch = rng.capture(source.generators)
        source.before_pass(is_resumed=self._goes_on_with(front))
        self.runtime.open(source, front, self._resumed)

    def _is_last_anywhere(self, fetched: Fetched) -> bool:
        is_last, is_alone = fetched.state.is_last, self.runtime.coordinator.group.size == 1
        if is_last is None or is_alone or self._source.is_even:
            return bool(is_last)
        return bool(self.runtime.exchange("the last batch", is_last, any))

    def _peek(self) -> Fetched | None:
        if not (self.runtime.queue.has_read_ahead or self._rng_before_fetch or self._untrained):
            # A fetch may draw too. Until its batch is handed over, a save must not show that.
            self._rng_before_fetch = rng.capture(self._source.generators)
        try:
            return self.runtime.peek()
        except Exception:
            if self.runtime.queue.has_failed and self.runtime.is_live:
                self.runner.source_failed(Boundary(self.position.step, self.position.epoch))
            raise

    def _hand_over(self, phase: Phase, **changes: Any) -> None:
        position = self._pass_origin = self._pass_origin._replace(phase=phase, **changes)
        self._resumed = self._rng_before_fetch = None
        self._is_resuming = False
        if self.auto_boundary and phase is Phase.WITHIN:
            self._reach_boundary(position)
        else:
            self._untrained.append(position)

    def _end_pass(self) -> bool:
        """Whether the loop is over: a hook that restores sends it back instead."""
        self.runtime.close(at_end=True)
        self._source.after_epoch()
        if self.position.phase is Phase.ENDED and not self._untrained:
            self._resumed = self._rng_before_fetch = None  # Its boundary has fired already.
            self._is_resuming = False
            self._move_to(self.position.next_epoch())
            return True
        self._hand_over(Phase.ENDED)
        return self._end_epochs()

    def _end_epochs(self) -> bool:
        while self._untrained and self._untrained[0].phase is Phase.ENDED:
            self._reach_boundary(ended := self._untrained.popleft())
            self._finish_boundary()
            if self.position is not ended:
                return False
            self._move_to(ended.next_epoch())
        return True

    def _reach_boundary(self, position: Position) -> None:
        self._move_to(position)
        self.runner.progress, self._boundary_owed = HookProgress(), True

    def _finish_boundary(self) -> None:
        """Runs the hooks that have not had the position's boundary yet."""
        if not self._boundary_owed:
            return
        position, progress = self.position, self.runner.progress
        boundary = Boundary(position.step, position.epoch, position.phase is Phase.ENDED)
        is_new = progress.last == BEFORE_HOOKS and not self._is_resuming
        if self.tracker and is_new and not boundary.end_of_epoch:
            self.tracker.step()
        if not self.runner.hooks and self._resumed is None:
            progress.last, self._boundary_owed = None, False
            return
        with self._on_resumed_rng():
            self.runner.fire(boundary, catching_up=self._is_resuming and boundary.end_of_epoch)
        self._boundary_owed = self.runner.progress is not progress

    @contextmanager
    def _on_resumed_rng(self) -> Iterator[None]:
        """The block draws from the saved RNG, and the pass goes on from where it leaves that."""
        saved, rewinds = self._resumed, self.rewinds
        if saved is None or self.position.phase is Phase.BEFORE:
            yield
            return
        rng.apply(saved, generators := self._source.generators)
        before = generators.get()
        self._resumed = None
        try:
            yield
        finally:
            if rewinds == self.rewinds:
                self._resumed = now = rng.capture(generators)
                if now["generators"] != before:
                    self.position = self.position.with_generators(now)

    def _move_to(self, position: Position) -> None:
        self.position = position
        self.runtime.set_step(position.step)
