"""What a replay needs in order to draw the random numbers that the source drew."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar

from torchdelta.config import CONFIG
from torchdelta.pipeline.generators import GLOBALS, Generators, States, states_of

T = TypeVar("T")

_CHECKED_CALLS = 8


class DrawRecord(TypedDict):
    """Each of `states` is a call's number, a mark, and a generator's name and state before it.

    `since` is None while none is forgotten. Then it is the first call that is still known in full,
    with its mark.
    """

    states: tuple[tuple[int, int, str, str], ...]
    since: tuple[int, int] | None


class DrawHistory:
    """Records the states from which a source's calls drew, if the trainer had drawn in between.

    A generator that is the source's alone needs none, since a replay comes to the same states. Past
    `CONFIG.rng_states`, only the last few are kept: enough to check that the others did not matter.

    Args:
        record: That of the pass which is resumed.
        start: The states that a replay begins with, if any.
        ahead: How many calls may have been made for batches that are not yet trained.
    """

    def __init__(
        self,
        generators: Generators,
        record: DrawRecord | None = None,
        *,
        start: States | None = None,
        ahead: int = 0,
    ) -> None:
        self.record = record or DrawRecord(states=(), since=None)
        self.has_drawn = False
        self._generators, self._expected = generators, start or {}
        self._kept = _CHECKED_CALLS + ahead

    def watch(self, number: int, call: Callable[[], T], mark: int = 0) -> T:
        """Makes the call. `mark` is a hash of all that the earlier ones gave."""
        generators = GLOBALS | self._generators.followed
        before = states_of(generators)
        try:
            return call()
        finally:
            for name, state in states_of(generators).items():
                if state != before[name]:
                    if before[name] != self._expected.get(name):
                        self._add((number, mark, name, before[name]))
                    self._expected[name] = state
                    self.has_drawn |= name in GLOBALS

    def _add(self, entry: tuple[int, int, str, str]) -> None:
        states: Any = (*self.record["states"], entry)
        since = self.record["since"]
        if since or len(states) > CONFIG.rng_states:
            ages, kept = Counter[str](), []
            for number, mark, name, state in reversed(states):
                ages[name] += 1
                if ages[name] <= self._kept:
                    kept.append((number, mark, name, state))
            # Newest first, so that each name ends with its oldest.
            oldest = {name: (n, mark) for n, mark, name, _ in kept if ages[name] > self._kept}
            states, since = tuple(kept[::-1]), max(oldest.values(), default=since)
        self.record = DrawRecord(states=states, since=since)


def states_by_call(record: DrawRecord) -> dict[int, States]:
    """What a replay must set before each call."""
    found: dict[int, States] = {}
    for number, _, name, state in record["states"]:
        found.setdefault(number, {})[name] = state
    return found
