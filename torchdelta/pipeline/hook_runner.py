"""Running the hooks at a boundary, with one outcome on all ranks."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torchdelta.errors import Preempted, RankError, describe
from torchdelta.pipeline.crew import Crew
from torchdelta.pipeline.hooks import Boundary, Hook

logger = logging.getLogger("torchdelta")

# How long a rank whose hook failed waits for the others. They may be stuck in a collective
# of that hook, which only this rank's exit can end.
_PATIENCE = 5.0


class HookRunner:
    def __init__(self, hooks: dict[str, Hook], crew: Crew) -> None:
        self.hooks = hooks
        self.seconds = dict.fromkeys(hooks, 0.0)
        self.running = False
        self._crew = crew
        self._patience = min(crew.timeout, _PATIENCE)
        self._closed = False

    def fire(self, boundary: Boundary, *, again: bool = False) -> None:
        hooks = {name: hook for name, hook in self.hooks.items() if hook.catches_up or not again}
        if not hooks:
            return
        preempted = None
        with self._running(boundary):
            for name in self._vote(hooks, boundary):
                with self._timed(name), self._crew.meeting(f"hook {name}", self._patience):
                    try:
                        hooks[name](boundary)
                    except Preempted as stop:
                        preempted = stop  # The later hooks still get this boundary.
        if preempted:
            raise preempted

    def source_failed(self, boundary: Boundary) -> None:
        with self._running(boundary):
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
        try:
            due = [name for name, hook in hooks.items() if hook.due(boundary)]
        except Exception:
            with self._crew.meeting("the hooks", self._patience):
                raise
        if not due and all(hook.predictable for hook in hooks.values()):
            return []
        votes = self._crew.meeting("the hooks").agree(due, lambda all: list(set().union(*all)))
        return [name for name in self.hooks if name in votes]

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
