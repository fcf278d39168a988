"""Running the hooks at a boundary, with one outcome on all ranks."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torchdelta import interrupts
from torchdelta.errors import Preempted, RankError, describe
from torchdelta.pipeline.crew import Crew
from torchdelta.pipeline.hooks import Boundary, Hook

logger = logging.getLogger("torchdelta")

# How long a rank whose hook failed waits for the others. They may be stuck in a collective
# of that hook, which only this rank's exit can end.
_PATIENCE = 5.0

BEFORE_HOOKS = ""


class HookRunner:
    """Takes a boundary through the hooks, and knows how far it has got.

    `last` names the hook that had the latest boundary last. It is BEFORE_HOOKS until the first has,
    and None once all have. A checkpoint stores it, so that a resumed run can finish the boundary.
    """

    def __init__(self, hooks: dict[str, Hook], crew: Crew) -> None:
        self.hooks = hooks
        self.seconds = dict.fromkeys(hooks, 0.0)
        self.running = False
        self.last: str | None = None
        self._crew = crew
        self._patience = min(crew.timeout, _PATIENCE)
        self._closed = self.has_moved = False

    def go_to(self, last: str | None) -> None:
        """Moves to another boundary. The hooks that are running, if any, stop with the old one."""
        self.last, self.has_moved = last, True

    def remaining(self, *, catching_up: bool) -> dict[str, Hook]:
        names = [BEFORE_HOOKS, *self.hooks]
        later = names[names.index(self.last) + 1 :] if self.last in names else []
        return {
            name: hook
            for name, hook in self.hooks.items()
            if name in later or (catching_up and hook.catches_up)
        }

    def fire(self, boundary: Boundary, *, catching_up: bool = False) -> None:
        """Runs the `remaining` hooks that are due. If one raises, those after it remain."""
        hooks, preempted, self.has_moved = self.remaining(catching_up=catching_up), None, False
        later = self.remaining(catching_up=False) if catching_up else hooks
        with self._running(boundary) if hooks else nullcontext():
            for name in self._vote(hooks, boundary):
                interrupts.check()
                self.last = name if name in later else self.last
                with self._timed(name), self._crew.meeting(f"hook {name}", self._patience):
                    try:
                        with interrupts.allowed():
                            hooks[name](boundary)
                    except Preempted as stop:
                        preempted = stop  # The later hooks still get this boundary.
                if self.has_moved:
                    break
        if not self.has_moved:
            self.last = None
        if preempted:
            raise preempted

    def source_failed(self, boundary: Boundary) -> None:
        with self._running(boundary), interrupts.allowed():
            for hook in self.hooks.values():
                hook.source_failed(boundary)

    def close(self, *, quietly: bool) -> None:
        """Closes every hook, once, and then raises the first error unless told to log it."""
        closing, self._closed = {} if self._closed else self.hooks, True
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

    def _vote(self, hooks: dict[str, Hook], boundary: Boundary) -> list[str]:
        """The hooks that are due on any rank. The vote also shows that every rank is here."""
        last, self.last = self.last, None  # If it fails, the next loop must not raise the same.
        try:
            due = [name for name, hook in hooks.items() if hook.due(boundary)]
        except Exception:
            with self._crew.meeting("the hooks", self._patience):
                raise
        if due or not all(hook.predictable for hook in hooks.values()):
            due = self._crew.meeting("the hooks").agree(due, lambda all: list(set().union(*all)))
        self.last = last
        return [name for name in hooks if name in due]

    @contextmanager
    def _running(self, boundary: Boundary) -> Iterator[None]:
        self.running = True
        try:
            with self._crew.board.clocks_stopped():
                yield
        except Exception as error:
            if not (isinstance(error, RankError | Preempted) or self._crew.is_live):
                self._crew.stop(error, boundary.step)  # The one way left to tell the others.
            raise
        finally:
            self.running = False

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        """Time spent waiting for other ranks is left out, or all would look equally slow."""
        began = time.monotonic() - self._crew.meeting_wait
        try:
            yield
        finally:
            self.seconds[name] += time.monotonic() - self._crew.meeting_wait - began
