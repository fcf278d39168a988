"""Choosing the version to read, and reading a model out of it with no trainer."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch

from torchdelta.arguments import optional_step
from torchdelta.coordination.coordinator import Coordinator
from torchdelta.coordination.rendezvous import Group
from torchdelta.errors import CheckpointError, Damaged, Misfit, Unusable, as_text
from torchdelta.snapshot.stored import StoredModel
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.finite import way_back
from torchdelta.storage.log import SearchedLog, VersionLog, first_usable
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.pins import Pins
from torchdelta.storage.tensors import Spec, blank

logger = logging.getLogger("torchdelta")

T = TypeVar("T")

_KINDS = (Damaged, Misfit, CheckpointError)


def load_state_dict(
    path: PathLike, step: int | str | None = None, *, storage_options: StorageOptions = None
) -> dict[str, Any]:
    """The model's plain state dict at a step or a pin, or the newest, with rank 0's buffers.

    Local, and on the CPU. It reads published versions too. A KV table's rows come as
    its `ids` and `records`. Raises CheckpointError if there is no such step or it is damaged.
    """
    stored = open_version(
        VersionLog(path, storage_options), step, partial(StoredModel, pinned=True)
    )
    state, first_keys = dict(stored.state), dict[object, str]()
    for key, (spec, blocks) in stored.tensors().items():
        first = first_keys.setdefault(id(stored.state[key]) if key in stored.state else key, key)
        state[key] = _joined(spec, blocks) if first == key else state[first]  # Tied, as they were.
    return state


def open_version(
    log: VersionLog, step: int | str | None, read: Callable[[VersionLog, int], T]
) -> T:
    """What `read` makes of the number of the newest version, or of the newest at `step`."""
    step, log = optional_step(step), SearchedLog(log)
    alone = Coordinator(Group(), "a reader")
    with alone.together("reading", 0):
        opened = choose(alone, log, step, partial(read, log), fallback=None)
    if opened is None:
        raise CheckpointError(f"{log} has no versions. Check the path.")
    return opened


def open_manifest(log: VersionLog, step: int | str | None) -> Manifest:
    return open_version(log, step, lambda searched, number: searched.manifest(number))


def choose(
    coordinator: Coordinator,
    log: VersionLog,
    step: int | str | None,
    prepare: Callable[[int], T],
    *,
    fallback: bool | None,
) -> T | None:
    """What `prepare` makes of the number of the newest version, or the newest at `step`.

    All ranks get the same version or the same CheckpointError. `fallback` is None for a caller
    that has no such option.
    """
    on_leader = _candidates(log, step)
    candidates = iter(partial(coordinator.on_leader, partial(next, on_leader, None)), None)

    def prepare_on_all(candidate: tuple[int, int | None]) -> tuple[T | None, int | None]:
        prepared, own = None, None
        try:
            prepared = prepare(candidate[0])
        except CheckpointError as error:
            own = [isinstance(error, kind) for kind in _KINDS].index(True), as_text(error)
        if first := coordinator.exchange(own, lambda all: next(filter(None, all), None)):
            raise _KINDS[first[0]](first[1])
        return prepared, candidate[1]

    found, damage = first_usable(candidates, prepare_on_all)
    if damage is None:
        return found[0] if found else None
    if found is None:
        raise CheckpointError(f"{damage} No older step is whole. Bring the file back from a copy.")
    if not fallback:
        cure = "ask for that one" if fallback is None else "pass `fallback=True` to take it"
        raise CheckpointError(f"{damage} The newest step that is whole is {found[1]}: {cure}.")
    logger.warning("%s Going back to step %s, the newest that is whole.", damage, found[1])
    return found[0]


def _candidates(log: VersionLog, wanted: int | str | None) -> Iterator[tuple[int, int | None]]:
    """The number and step of the version asked for, and then of those to fall back on."""
    others, pins, pinned = [], Pins(log), None
    if isinstance(wanted, str):
        pinned = pins.version_of(wanted, pins.get(wanted))
        yield pinned.number, (wanted := pinned.step)
    step, found = wanted, wanted is None or pinned is not None
    if step is None and (lost := log.lost_newest()):
        yield lost, None
    for number in (n for n in log.newest_first() if not pinned or n < pinned.number):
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


def _joined(spec: Spec, blocks: Iterable[torch.Tensor]) -> torch.Tensor:
    """As `torch.cat`, but with only one block in memory at a time."""
    whole, filled = blank(spec), 0
    for block in blocks:
        whole.view(-1)[filled : filled + block.numel()] = block.flatten()
        filled += block.numel()
    return whole
