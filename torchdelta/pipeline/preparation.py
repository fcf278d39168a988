"""What the program does to its source between two passes, such as drawing the epoch's negatives.

A resumed run does that again for its first pass. So it gets the RNG under which it was done, and
the outcome is checked, since a loader that skips by indices would not notice other data.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

from torch.utils.data import Subset, TensorDataset

from torchdelta.errors import PositionError
from torchdelta.pipeline.fingerprint import sample_of
from torchdelta.pipeline.generators import GLOBALS, Generators, States, states_of
from torchdelta.pipeline.reachable import fields_of, reachable

_IN_WORKERS = (".dataset.", ".collate_fn.")


class PreparationRecord(TypedDict):
    """By path from the source, as a pass began. It leaves out all that a pass itself has changed.

    Attributes:
        numbers: Attributes that the program has set between passes, such as an epoch.
        forked: The same, as they were when the first pass began.
        samples: Of the containers that it has changed there, and of those that define the data.
        rng: If it has changed any: the generators that were drawn from, as the last pass ended.
    """

    numbers: dict[str, Any]
    forked: dict[str, Any]
    samples: dict[str, tuple[int, int]]
    rng: States


class Preparation:
    """Compares the source at each pass's start with what it was at the last one's end."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._prepared: set[str] = set()
        self._volatile: set[str] = set()
        self._at_first: dict[str, Any] | None = None
        self._at_start: dict[str, Any] | None = None
        self._at_end: dict[str, Any] = {}
        self._rng: States = {}

    def pass_ended(self, generators: Generators) -> None:
        """Call it too before the first, when the program's loop is about to begin."""
        self._at_end, _ = self._survey()
        self._rng = states_of(GLOBALS | generators.found)
        if self._at_start is not None:
            self._volatile |= _differing(self._at_start, self._at_end)
            self._at_start = None

    def pass_begins(self, generators: Generators) -> PreparationRecord:
        now, defining = self._survey()
        self._at_start, self._at_first = now, self._at_first or now
        self._prepared |= _differing(self._at_end, now)
        own = {path: now[path] for path in (self._prepared - self._volatile) & now.keys()}
        numbers = {path: value for path, value in own.items() if type(value) is not tuple}
        drawn = states_of(GLOBALS | generators.found).items()
        rng = {
            name: self._rng[name] for name, state in drawn if self._rng.get(name, state) != state
        }
        forked = (path for path in numbers.keys() & self._at_first if path.startswith(_IN_WORKERS))
        return PreparationRecord(
            numbers=numbers,
            forked={path: self._at_first[path] for path in forked},
            samples={path: now[path] for path in own.keys() - numbers | defining - self._volatile},
            rng=rng if len(own) > len(numbers) else {},
        )

    def go_on_from(self, record: PreparationRecord, *, is_checked: bool) -> None:
        """Sets its numbers. If it `is_checked`, raises PositionError for data that differs."""
        now, defining = self._survey()
        for path, (length, digest) in sorted(record["samples"].items()) if is_checked else ():
            found = now.get(path, (length, digest))
            has_grown = path in defining and found[0] > length  # The order will tell.
            if found != (length, digest) and not has_grown:
                raise PositionError(
                    f"the data in `loader{path}` differs from the saved run's. Use the same data, "
                    "and prepare each epoch from a seed of its own, such as its number. To go on "
                    "from the epoch's start instead, call `restart_epoch()` on the stage after "
                    "restoring."
                )
        self._set(record["numbers"])
        self._prepared |= record["numbers"].keys() | record["samples"].keys() - defining
        self._at_start, self._at_first = now | record["numbers"], now | record["forked"]

    @contextmanager
    def as_at_first(self, record: PreparationRecord | None) -> Iterator[None]:
        """For starting persistent workers, which never see what the program sets later."""
        now, forked = self._survey()[0], record["forked"] if record else {}
        self._set(forked)
        try:
            yield
        finally:
            self._set({path: now[path] for path in forked.keys() & now})

    def _survey(self) -> tuple[dict[str, Any], set[str]]:
        """Each number, a sample of each container, and the paths of those that define the data."""
        found: dict[str, Any] = {}
        data = [fields_of(self._source).get("dataset")]
        defining = set()
        for path, part in reachable(self._source):
            fields = list(fields_of(part).items())
            found |= {f"{path}.{name}": n for name, n in fields if type(n) in (bool, int, float)}
            if type(part) in (Subset, TensorDataset):
                data += [part.indices] if type(part) is Subset else part.tensors
            if sample := sample_of(part):
                found[path] = sample
                defining |= {path} if any(part is each for each in data) else set()
        return found, defining

    def _set(self, numbers: dict[str, Any]) -> None:
        owners = dict(reachable(self._source)) if numbers else {}
        for path, number in numbers.items():
            owner, _, name = path.rpartition(".")
            if name in fields_of(owners.get(owner)):
                fields_of(owners[owner])[name] = number


def _differing(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    return {path for path, value in new.items() if old.get(path) != value}
