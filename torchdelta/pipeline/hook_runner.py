"""Running the hooks at a boundary, with one outcome on all ranks."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from torchdelta import interrupts
from torchdelta.errors import Preempted, RankError, describe
from torchdelta.pipeline.crew import Crew
from torchdelta.pipeline.hooks import Boundary, Hook

logger = logging.getLogger("torchdelta")

# How long a rank whose hook failed waits for the others. They may be stuck in a collective
# of that hook, which only this rank's exit can end.
_PATIENCE = 5.0

BEFORE_HOOKS = ""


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

    def __init__(self, hooks: dict[str, Hook], crew: Crew) -> None:
        self.hooks = hooks
        self.seconds = dict.fromkeys(hooks, 0.0)
        self.running = False
        self.progress = HookProgress(None)
        self._crew = crew
        self._patience = min(crew.timeout, _PATIENCE)
        self._closed = False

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
                with self._timed(name), self._crew.meeting(f"hook {name}", self._patience):
                    try:
                        with interrupts.allowed():
                            self.hooks[name](boundary)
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

    def _vote(self, offered: list[str], again: list[str], boundary: Boundary) -> list[str]:
        """The hooks that are due on any rank. The vote also shows that every rank is here.

        A hook is asked once for each boundary, but for those that get it `again`.
        """
        progress, last = self.progress, self.progress.last
        asked = {n: self.hooks[n] for n in offered if n in again or n not in progress.votes}
        progress.last = None  # If the vote fails, the next loop must not raise the same.
        try:
            due = [
                n for n in offered if (asked[n].due(boundary) if n in asked else progress.votes[n])
            ]
        except Exception:
            with self._crew.meeting("the hooks", self._patience):
                raise
        if due or not all(hook.predictable for hook in asked.values()):
            due = self._crew.meeting("the hooks").agree(due, lambda all: list(set().union(*all)))
        progress.last, progress.votes = last, {name: name in due for name in offered}
        return [name for name in offered if name in due]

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
