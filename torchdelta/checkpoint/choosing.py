"""Choosing the version to read, and an older one when that is damaged."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from torchdelta.errors import CheckpointError, Damaged, Unusable
from torchdelta.pipeline.meeting import Meeting
from torchdelta.storage.finite import way_back
from torchdelta.storage.log import VersionLog

logger = logging.getLogger("torchdelta")

T = TypeVar("T")


class _Trouble(NamedTuple):
    text: str
    is_unusable: bool
    is_damaged: bool


def choose(
    meeting: Meeting,
    log: VersionLog,
    step: int | None,
    prepare: Callable[[int], T],
    *,
    fallback: bool | None,
) -> T | None:
    """What `prepare` makes of the number of the newest version, or the newest at `step`.

    All ranks get the same version or the same CheckpointError. `fallback` is None for a caller
    that has no such option.
    """
    candidates = _candidates(log, step)
    damage = None
    while (found := meeting.try_on_hub(lambda: next(candidates, None))) is not None:
        number, found_step = found
        prepared, trouble = _prepare_on_all(meeting, partial(prepare, number))
        if trouble:
            # Only damage starts a search, but one that is under way passes misfits too.
            if not (trouble.is_unusable if damage else trouble.is_damaged):
                raise CheckpointError(trouble.text)
            damage = damage or trouble.text
        elif damage is None:
            return prepared
        elif fallback:
            logger.warning(
                "%s Going back to step %s, the newest that is whole.", damage, found_step
            )
            return prepared
        else:
            cure = "ask for that one" if fallback is None else "pass `fallback=True` to take it"
            raise CheckpointError(
                f"{damage} The newest step that is whole is {found_step}: {cure}."
            )
    if damage:
        raise CheckpointError(f"{damage} No older step is whole. Bring the file back from a copy.")
    return None


def _candidates(log: VersionLog, step: int | None) -> Iterator[tuple[int, int | None]]:
    """The number and step of the version asked for, and then of those to fall back on."""
    others = []
    found = step is None
    if found and (lost := log.lost_newest()):
        yield lost, None
    for number in log.newest_first():
        try:
            its_step = log.manifest(number).step
        except Unusable as error:
            if not found:
                logger.warning("%s It is passed over in the search for step %s.", error, step)
                continue
            its_step = None
        found = found or (its_step == step and not _hides_finite(log, number))
        if not found:
            others.append(its_step)
        elif step is None or its_step is None or its_step <= step:
            step = its_step if step is None else step  # Never forward, into a branch given up.
            yield number, its_step
    if not found:
        steps = sorted({other for other in others if other is not None})
        shown = steps if len(steps) <= 12 else [*steps[:3], "...", *steps[-8:]]
        have = f"Its steps: {', '.join(map(str, shown))}." if steps else "It has none at all."
        raise CheckpointError(f"{log} has no version at step {step}. {have}")


def _hides_finite(log: VersionLog, number: int) -> bool:
    """Whether it has diverged, and the way back is an older version at the same step."""
    manifest = log.manifest(number)
    good = way_back(log, manifest) if manifest.non_finite else None
    return good is not None and good.step == manifest.step and good.number < number


def _prepare_on_all(meeting: Meeting, prepare: Callable[[], T]) -> tuple[T | None, _Trouble | None]:
    """This rank's result, and the trouble of the first rank that had any."""
    prepared, own = None, None
    try:
        prepared = prepare()
    except CheckpointError as error:
        own = _Trouble(str(error), isinstance(error, Unusable), isinstance(error, Damaged))
    first = meeting.agree(own, lambda all: next(filter(None, all), None))
    return prepared, first and _Trouble(*first)
