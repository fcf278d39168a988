"""What runs between steps, with one outcome on all ranks."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torchdelta import interrupts
from torchdelta.config import CONFIG
from torchdelta.errors import Preempted, RankError, describe
from torchdelta.pipeline.runtime import StageRuntime

logger = logging.getLogger("torchdelta")

BEFORE_HOOKS = ""


@dataclass(frozen=True)
class Boundary:
    """The moment between two steps, at which hooks run.

    Attributes:
        step: The step that has ended, counted from 1 over all epochs.
        epoch: The epochs that have ended before it.
        end_of_epoch: Whether the data has ended too. That step then has had one boundary already.

    Examples:
        >>> list(td.FullSync(["only batch"], hooks=[print]))
        Boundary(step=1, epoch=0, end_of_epoch=False)
        Boundary(step=1, epoch=0, end_of_epoch=True)
        ['only batch']
    """

    step: int
    epoch: int
    end_of_epoch: bool = False


class Hook(ABC):
    """Work at boundaries. It runs on the training thread of every rank, with the clocks stopped.

    If it raises on one rank, the others get PeerFailedError before any goes on.

    Examples:
        >>> class Evaluate(td.Hook):
        ...     def due(self, boundary):
        ...         return boundary.end_of_epoch
        ...
        ...     def __call__(self, boundary):
        ...         print("evaluating after step", boundary.step)
        >>> with td.FullSync(loader, hooks=[Evaluate()]) as batches:
        ...     for batch in batches:
        ...         train_step(batch)
        evaluating after step 4
    """

    predictable = False
    """Whether `due` answers alike on all ranks. If not, they vote at each boundary."""

    catches_up = False
    """Whether a run that resumes from an epoch's end offers it that boundary, even if it had it."""

    # If so, a call begins and ends with an exchange, and needs none of ours.
    _is_collective = False

    def attach(self, stage: Any) -> None:  # noqa: B027
        """Called once, when the stage is built."""

    def due(self, boundary: Boundary) -> bool:
        """Whether to run. If any rank says yes, the hook runs on all."""
        return True

    @abstractmethod
    def __call__(self, boundary: Boundary) -> None:
        """Does the work."""

    def source_failed(self, boundary: Boundary) -> None:  # noqa: B027
        """Called on all ranks when one's source has raised, before the loop gets the error."""

    def close(self) -> None:  # noqa: B027
        """Called once, when the stage shuts down."""

    @property
    def _has_last_version(self) -> bool:
        """Whether `_finish` may write one."""
        return False

    def _finish(self) -> None:  # noqa: B027
        """Comes before that if training ended well, while the ranks are still connected."""


class _Adapted(Hook):
    """A plain callable, or an object that has some of a hook's methods."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self.predictable = getattr(target, "predictable", not hasattr(target, "due"))
        for member in ("catches_up", "attach", "due", "source_failed", "close"):
            if hasattr(target, member):
                setattr(self, member, getattr(target, member))

    def __call__(self, boundary: Boundary) -> None:
        self._target(boundary)


def named_hooks(hooks: Any) -> dict[str, Hook]:
    """The hooks in order, under the names that errors and `stats()` use."""
    if callable(hooks) or not hasattr(hooks, "__iter__"):
        raise TypeError("`hooks` must be a list, such as `hooks=[checkpoints]`.")
    named: dict[str, Hook] = {}
    for hook in hooks:
        if not callable(hook) or isinstance(hook, type):
            raise TypeError(f"A hook must be a Hook or a function of a Boundary, not {hook!r}.")
        name = getattr(hook, "__name__", type(hook).__name__)
        name = f"{name}#{len(named)}" if name in named else name
        named[name] = hook if isinstance(hook, Hook) else _Adapted(hook)
    return named


@dataclass
class HookProgress:
    """How far one boundary has got through the hooks. A checkpoint stores it, for a resume.

    `last` names the hook that had the boundary last. It is BEFORE_HOOKS until the first has, and
    None once all have. `votes` says whether each hook is due, once the ranks have agreed on that.
    """

    last: str | None = BEFORE_HOOKS
    votes: dict[str, bool] = field(default_factory=dict)


class HookRunner:
    """Takes a boundary through the hooks. Putting another `progress` in place ends that one."""

    def __init__(self, hooks: dict[str, Hook], runtime: StageRuntime) -> None:
        self.hooks = hooks
        self.seconds = dict.fromkeys(hooks, 0.0)
        self.running = False
        self.progress = HookProgress(None)
        self._runtime, self._coordinator = runtime, runtime.coordinator
        self._patience = min(runtime.coordinator.timeout, CONFIG.hook_patience)
        self.is_closed = False

    def go_back_to(self, progress: HookProgress) -> None:
        """For a restore. A hook that makes it would only see the same cause, and restore again."""
        if self.running and self.progress.last:
            progress.votes[self.progress.last] = False
        self.progress = progress

    def fire(self, boundary: Boundary, *, catching_up: bool = False) -> None:
        """Runs the hooks that have not had the boundary. If one raises, those after it remain."""
        progress, preempted, names = self.progress, None, [BEFORE_HOOKS, *self.hooks]
        later = names[names.index(progress.last) + 1 :] if progress.last in names else []
        again = [name for name, hook in self.hooks.items() if catching_up and hook.catches_up]
        offered = [name for name in self.hooks if name in later or name in again]
        with self._running(boundary) if offered else nullcontext():
            for name in self._vote(offered, again, boundary):
                interrupts.check()
                progress.last = name if name in later else progress.last
                hook = self.hooks[name]
                block = self._runtime.together(
                    f"hook {name}", self._patience, confirm=not hook._is_collective
                )
                with self._timed(name), block:
                    try:
                        with interrupts.allowed():
                            hook(boundary)
                    except Preempted as stop:
                        preempted = stop  # The later hooks still get this boundary.
                if self.progress is not progress:
                    break
        progress.last = None
        if preempted:
            raise preempted

    def source_failed(self, boundary: Boundary) -> None:
        with self._running(boundary), interrupts.allowed():
            for hook in self.hooks.values():
                hook.source_failed(boundary)

    def finish(self) -> None:
        # A last checkpoint leaves no boundary at which the others could catch up.
        ordered = sorted(self.hooks.values(), key=lambda hook: not hook.catches_up)
        for hook in ordered:
            hook._finish()

    def close(self, *, quietly: bool) -> None:
        """Closes every hook, once, and then raises the first error unless told to log it."""
        closing, self.is_closed = {} if self.is_closed else self.hooks, True
        first: Exception | None = None
        for name, hook in closing.items():
            try:
                hook.close()
            except Exception as error:
                if quietly or first:
                    logger.error("Hook %s failed to close: %s", name, describe(error))
                first = first or error
        if first and not quietly:
            raise first

    def _vote(self, offered: list[str], again: list[str], boundary: Boundary) -> list[str]:
        """The hooks that are due on any rank. The vote also shows that every rank is here.

        A hook is asked once for each boundary, but for those that get it `again`.
        """
        progress, last = self.progress, self.progress.last
        asked = {n: self.hooks[n] for n in offered if n in again or n not in progress.votes}
        progress.last = None  # If the vote fails, the next loop must not raise the same.
        due, errors = [], []
        for name in offered:  # All of them, since a hook may count the boundaries that it is asked.
            try:
                if asked[name].due(boundary) if name in asked else progress.votes[name]:
                    due.append(name)
            except Exception as error:
                errors.append(error)
        if errors:
            with self._runtime.together("the hooks", self._patience):
                raise errors[0]
        is_known = all(hook.predictable for hook in asked.values())
        if not is_known or (due and not self.hooks[due[0]]._is_collective):
            due = self._runtime.exchange("the hooks", due, lambda all: list(set().union(*all)))
        progress.last, progress.votes = last, {name: name in due for name in offered}
        return [name for name in offered if name in due]

    @contextmanager
    def _running(self, boundary: Boundary) -> Iterator[None]:
        self.running = True
        try:
            with self._coordinator.clock.busy():
                yield
        except Exception as error:
            if not (isinstance(error, RankError | Preempted) or self._runtime.is_live):
                self._runtime.stop(error, boundary.step)  # The one way left to tell the others.
            raise
        finally:
            self.running = False

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        """Time spent waiting for other ranks is left out, or all would look equally slow."""
        began = time.monotonic() - self._coordinator.wait_seconds
        try:
            yield
        finally:
            self.seconds[name] += time.monotonic() - self._coordinator.wait_seconds - began
