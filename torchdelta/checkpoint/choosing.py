"""Choosing the version to read, and an older one when that is damaged."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torchdelta.errors import CheckpointError, Misfit, Unreachable
from torchdelta.pipeline.meeting import Meeting
from torchdelta.storage.log import VersionLog

logger = logging.getLogger("torchdelta")

T = TypeVar("T")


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
    while (found := _on_hub(meeting, lambda: next(candidates, None))) is not None:
        number, found_step = found
        prepared, trouble, kind = _prepare_on_all(meeting, lambda: prepare(number))  # noqa: B023
        if kind == Unreachable.__name__ or (kind == Misfit.__name__ and not damage):
            raise CheckpointError(trouble)
        if trouble:
            damage = damage or trouble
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
        except Unreachable:
            raise
        except CheckpointError as error:
            if not found:
                logger.warning("%s It is passed over in the search for step %s.", error, step)
                continue
            its_step = None
        found = found or its_step == step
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


def _on_hub(meeting: Meeting, work: Callable[[], Any]) -> Any:
    def attempt() -> tuple[Any, str | None]:
        try:
            return work(), None
        except CheckpointError as error:
            return None, str(error)

    result, trouble = meeting.on_hub(attempt)
    if trouble:
        raise CheckpointError(trouble)
    return result


def _prepare_on_all(meeting: Meeting, prepare: Callable[[], T]) -> tuple[T | None, str, str]:
    prepared, report = None, None
    try:
        prepared = prepare()
    except CheckpointError as error:
        report = [str(error), type(error).__name__]
    trouble, kind = meeting.agree(report, lambda all: next(filter(None, all), ["", ""]))
    return prepared, trouble, kind
