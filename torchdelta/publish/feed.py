"""Following the tables' changes with no model, as for an index or a feature store."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdelta.arguments import optional_step
from torchdelta.arrays import Ints, no_ints
from torchdelta.config import CONFIG
from torchdelta.errors import Unusable
from torchdelta.storage.blocks import blocks_of, in_blocks, patched_rows, read_block, read_rows
from torchdelta.storage.chain import Chain
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest, is_of_model
from torchdelta.storage.owners import Owners, TableTensors
from torchdelta.storage.pins import SERVING, Pins
from torchdelta.storage.read_plan import VersionKey, walk

_CURSOR = re.compile(r"([0-9]{1,10})@(\w+)")


class TableChange(NamedTuple):
    """Some rows of one table, on the CPU. Apply `whole`, then `evicted`, and then the rows.

    Attributes:
        ids: Their numbers in int64, or for a keyed table their raw ids.
        rows: Their values, in the model's own type.
        evicted: The raw ids that no longer have a row.
        whole: Whether to forget all that you have of the table. Its rows follow, from here on.

    Examples:
        >>> td.DeltaPublish("runs/serve", tracker, every=1).publish()
        True
        >>> users = next(td.changes("runs/serve")).tables["users"]
        >>> users.whole, users.rows.shape
        (True, torch.Size([2000, 8]))
    """

    ids: torch.Tensor
    rows: torch.Tensor
    evicted: torch.Tensor
    whole: bool


@dataclass(frozen=True)
class Change:
    """A version's changes to its `tables`, or if those are large, a part of them.

    Attributes:
        step: The version's. A trainer that was restored may publish a step again.
        tables: By name. Tied tables come once.
        cursor: Text to keep, as the `since` of the next call. It is None until a version's last
            part, since whole tables must follow one that was applied only in part.

    Examples:
        >>> td.DeltaPublish("runs/serve", tracker, every=1).publish(7)
        True
        >>> [(each.step, sorted(each.tables)) for each in td.changes("runs/serve")]
        [(7, ['items', 'users'])]
    """

    step: int
    tables: dict[str, TableChange]
    cursor: str | None


def changes(
    path: PathLike, since: int | str | None = None, *, storage_options: StorageOptions = None
) -> Iterator[Change]:
    """What has changed after a cursor, a pin or a step, up to the version that replicas serve now.

    Local, and in bounded memory. With no `since`, or if the versions after it are gone or lead back
    in steps, it gives whole tables. After a step that was published twice, changes may repeat.
    Raises CheckpointError if a file is damaged, or is deleted while it reads.
    """
    origin: VersionKey | int | str | None
    if isinstance(since, str) and (found := _CURSOR.fullmatch(since)):
        origin = int(found[1]), found[2]
    else:
        origin = optional_step(since, "since")
    slots = since.slots if isinstance(since, _Cursor) else _Slots()
    return _changes(VersionLog(path, storage_options), origin, slots)


class _Cursor(str):
    """While it stays in memory, it spares the next call reading all owners again."""

    slots: _Slots

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _Slots:
    """Who has each row of the ZCH tables at version `key`, from which evictions follow."""

    def __init__(self) -> None:
        self.key: VersionKey | None = None
        self.owners: dict[str, Owners] = {}


def _changes(
    log: VersionLog, origin: VersionKey | int | str | None, slots: _Slots
) -> Iterator[Change]:
    pins = Pins(log)
    if isinstance(origin, str):
        origin = pins.version_of(origin, pins.get(origin)).key
    if serving := pins.get(SERVING):
        target = pins.version_of(SERVING, serving)
        origin = None if isinstance(origin, int) and _may_be_later(log, target, origin) else origin
    elif (newest := log.newest()) is not None:
        target = log.manifest(newest)
    else:
        return
    numbers = None if origin is None else _numbers_after(log, target, origin)
    known = set[str]()
    with suppress(Unusable):
        if isinstance(origin, tuple) and numbers != []:
            known = set(_tables_of(log.manifest(origin[0])))
    for version in [target] if numbers is None else map(log.manifest, numbers):
        dropped, known = known - _tables_of(version).keys(), set(_tables_of(version))
        none = torch.from_numpy(no_ints())
        tables = dict.fromkeys(dropped, TableChange(none, none.float()[:, None], none, whole=True))
        for name, part in _parts(log, version, slots, is_delta=numbers is not None):
            if name in tables or sum(t.rows.nbytes for t in tables.values()) >= CONFIG.block_bytes:
                yield Change(version.step, tables, None)
                tables = {}
            tables[name] = part
        cursor = _Cursor(f"{version.number}@{version.id}")
        cursor.slots = slots
        yield Change(version.step, tables, cursor)


def _may_be_later(log: VersionLog, pinned: Manifest, step: int) -> bool:
    """Whether that step may be of a run that has gone back since, and so be no ancestor."""
    later = (each for each in log.manifests() if each.number > pinned.number)
    return step != pinned.step or any(each.step == step for each in later)


def _numbers_after(log: VersionLog, target: Manifest, origin: VersionKey | int) -> list[int] | None:
    """Oldest first, or None if no chain of deltas is known to lead from there."""
    numbers, later = list[int](), target
    if isinstance(origin, int) and target.step < origin:
        return None
    with suppress(Unusable):
        for version in walk(target, log.manifest, past_bases=True):
            if version.step > later.step:
                break
            if isinstance(origin, int):
                is_first = version.highest_step is None or version.highest_step < origin
                if version.step <= origin and is_first:
                    return numbers[::-1]
            elif version.number <= origin[0]:
                return numbers[::-1] if version.key == origin else None
            numbers.append((later := version).number)
    return None


def _parts(
    log: VersionLog, version: Manifest, slots: _Slots, *, is_delta: bool
) -> Iterator[tuple[str, TableChange]]:
    tables, since = _tables_of(version), version.parent if is_delta else None
    wanted = {name for names in tables.values() for name in names}
    chain = Chain(log, version, wanted=wanted.__contains__, since=since, pinned=False)
    is_known, slots.key = since is not None and slots.key == since, None
    slots.owners = slots.owners if is_known else {}
    for table, names in tables.items():
        if chain.plan.replaced.isdisjoint(names):
            assert since is not None
            if names.ids and table not in slots.owners:
                slots.owners[table] = _all_owners(log, log.manifest(since[0]), names)
            parts = _patched(chain, names, slots.owners.get(table))
        else:
            slots.owners.pop(table, None)
            is_enough = chain.plan.replaced.issuperset(filter(None, names))
            parts = _whole(chain if is_enough else _chain(log, version, names), names)
        width = _width(chain, table) if names.rows in version.keyed else None
        yield from ((table, part._replace(rows=part.rows[..., :width])) for part in parts)
    slots.key = version.key


def _tables_of(version: Manifest) -> dict[str, TableTensors]:
    members: dict[str, list[str]] = {}
    for name, tensor in version.tensors.items():
        if tensor.table is not None and is_of_model(name):
            members.setdefault(tensor.table, []).append(name)
    return {
        table: found for table, names in members.items() if (found := TableTensors.among(names))
    }


def _chain(log: VersionLog, version: Manifest, names: tuple[Any, ...]) -> Chain:
    return Chain(log, version, wanted=names.__contains__, pinned=False)


def _width(chain: Chain, table: str) -> int | None:
    """In a checkpoint, a KV table's records go on with their optimizer's state."""
    with chain.distrusted():
        settings = chain.state({}, "tables")["tables"].get(table, {})
        return int(settings["embedding_dim"]) if "embedding_dim" in settings else None


def _all_owners(log: VersionLog, version: Manifest, names: TableTensors) -> Owners:
    chain = _chain(log, version, (names.ids, names.scores))
    return names.owners(lambda name: read_block(chain, name, 0, chain.specs[name].shape[0])[1])


def _whole(chain: Chain, names: TableTensors) -> Iterator[TableChange]:
    for number, block in enumerate(list(blocks_of(chain, names.rows)) or [(0, 0)]):
        ids, rows = read_block(chain, names.rows, *block)
        if names.ids:
            raw, held = names.owners(lambda name: read_block(chain, name, *block)[1])  # noqa: B023
            ids, rows = torch.from_numpy(raw[held]), rows[torch.from_numpy(held)]
        yield TableChange(ids, rows, torch.from_numpy(no_ints()), number == 0)


def _patched(chain: Chain, names: TableTensors, owners: Owners | None) -> Iterator[TableChange]:
    slots, evicted = patched_rows(chain, names.rows), no_ints()
    ids: Ints = slots
    if owners is not None:
        raw, held = names.owners(lambda name: read_rows(chain, name, slots))
        evicted = np.setdiff1d(owners[0][slots][owners[1][slots]], raw[held])
        owners[0][slots], owners[1][slots] = raw, held
        ids, slots = raw[held], slots[held]
    places = in_blocks(chain.specs[names.rows], np.arange(len(slots)))
    for some in places or ([no_ints()] if len(evicted) else []):
        rows = read_rows(chain, names.rows, slots[some])
        yield TableChange(torch.from_numpy(ids[some]), rows, torch.from_numpy(evicted), False)
        evicted = no_ints()
