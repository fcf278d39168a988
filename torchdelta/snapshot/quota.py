"""Sending only the rows that have moved most since they were last sent.

A row's distance is estimated from a few random projections of its last sent value.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import numpy as np
import torch

from torchdelta.arrays import Floats, Ints, no_ints, sorted_unique
from torchdelta.snapshot.partition import SavePlan
from torchdelta.snapshot.replicas import Rows
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.owners import Owners, TableTensors
from torchdelta.tracking.listeners import WeakHook

_PROJECTIONS = 4
_OLDEST_EIGHTHS = 1  # Of the quota, which go by age, so that no row waits for ever.
_BLOCK_ROWS = 1 << 16
_LEAST_MERGE = 1 << 16

Entries = Mapping[str, TensorEntry]


class RowQuota:
    """Holds each table's delta to `share` of its rows, and keeps the others waiting.

    Attributes:
        is_lifted: Whether the next version is to have all rows that wait.
    """

    def __init__(self, share: float) -> None:
        self.is_lifted, self._share = False, share
        self._tables: dict[tuple[str, ...], _Table] = {}
        self._last_id = ""

    @property
    def has_waiting_rows(self) -> bool:
        return any(len(table.waiting) for table in self._tables.values())

    def limit(
        self, dirty: Rows, entries: Entries, head: Manifest | None, *, is_lifted: bool
    ) -> set[str]:
        """Puts the rows to send in place of the dirty ones. Returns the dirty sets that it cut."""
        limited = set[str]()
        for sets, names in _tables_in(entries):
            if (table := self._tables.get(sets)) is None:
                continue
            if not (head and head.id == self._last_id):
                table.send_again()
            if all(each in dirty for each in sets):
                table.add(sorted_unique([dirty[each] for each in sets]))
                is_cut = not (is_lifted or self.is_lifted) and table.fits(entries[names.rows])
                ids = table.chosen(entries, names, self._share) if is_cut else table.waiting
                dirty.update(dict.fromkeys(sets, ids))
                limited.update(sets if is_cut else ())
        return limited

    def settle(self, id: str, share: SavePlan) -> None:
        """Learns what the version with that id is to have."""
        earlier, self._tables, self._last_id = self._tables, {}, id
        for sets, names in _tables_in(share.entries):
            table, entry = earlier.get(sets), share.entries[names.rows]
            if table is None or not table.fits(entry):
                table, sent = _Table(entry), None
            else:
                sent = None if names.rows in share.whole else share.rows[names.rows]
            table.sent(share.entries, names, sent)
            self._tables[sets] = table


class _Table:
    """One rank's rows of a table. Those `waiting` have an age and a score each.

    A score of infinity must go. A KV table reports how far its rows move. One that is cut by
    columns counts how often, so that the ranks of a row choose alike.
    """

    def __init__(self, entry: TensorEntry) -> None:
        self.waiting, self._ages, self._scores = no_ints(), no_ints(), np.empty(0, np.float32)
        self._unconfirmed, self._kind = no_ints(), _kind(entry)
        self._moves: list[tuple[Ints, Floats]] = []
        self._moved = self._owed = 0
        self._sketches: torch.Tensor | None = None
        self._owners: Owners | None = None
        if entry.records:
            weakref.finalize(self, (undo := ExitStack()).close)
            entry.records.on_move(WeakHook(self._on_move), undo)

    def fits(self, entry: TensorEntry) -> bool:
        return self._kind == _kind(entry)

    def add(self, ids: Ints, score: float = 1e-30) -> None:
        self._moves.append((ids, np.full(len(ids), score, np.float32)))
        self._merge()

    def send_again(self) -> None:
        """Learns that the last version was not committed."""
        self.add(self._unconfirmed, math.inf)

    def chosen(self, entries: Entries, names: TableTensors, share: float) -> Ints:
        entry, scores = entries[names.rows], self._scores.copy()
        if not (entry.shards or entry.records):
            return self.waiting
        rows = entry.records.approximate_rows if entry.records else len(entry.shards[0].tensor)
        local = self.waiting - (entry.shards[0].corner[0] if entry.shards else 0)
        if self._sketches is not None:
            moved = _sketch(entry, local) - self._sketches[torch.from_numpy(local)]
            distances = moved.square().sum(1).nan_to_num(math.inf, math.inf).numpy()
            scores = np.where(np.isinf(scores), scores, distances)
        if self._owners is not None:
            ids, held = _owners(entries, names, local)
            scores[(ids != self._owners[0][local]) | (held != self._owners[1][local])] = math.inf
        is_chosen, quota = np.isinf(scores), max(1, int(share * rows))
        others = np.flatnonzero(~is_chosen)
        if len(others) <= quota:
            return self.waiting
        oldest, self._owed = divmod(self._owed + quota * _OLDEST_EIGHTHS, 8)
        for count, keys in [(oldest, self._ages.astype(np.float32)), (quota - oldest, scores)]:
            others = np.flatnonzero(~is_chosen)
            is_chosen[others[np.argpartition(-keys[others], count)[:count]]] = True
        return self.waiting[is_chosen]

    def sent(self, entries: Entries, names: TableTensors, ids: Ints | None) -> None:
        """None stands for all rows."""
        self._merge()
        entry = entries[names.rows]
        stays = (
            np.zeros(len(self.waiting), np.bool_) if ids is None else ~np.isin(self.waiting, ids)
        )
        self._unconfirmed, self.waiting = self.waiting[~stays], self.waiting[stays]
        self._ages, self._scores = self._ages[stays] + 1, self._scores[stays]
        if not entry.shards:
            return
        tensor, corner = entry.shards[0]
        local = np.arange(len(tensor)) if ids is None else ids - corner[0]
        if ids is None:
            has_whole_rows = tuple(tensor.shape[1:]) == entry.spec.shape[1:]
            self._sketches = _sketch(entry, local) if has_whole_rows else None
            self._owners = _owners(entries, names, local) if names.ids else None
            return
        if self._sketches is not None:
            self._sketches.numpy()[local] = _sketch(entry, local).numpy()
        if self._owners is not None:
            self._owners[0][local], self._owners[1][local] = _owners(entries, names, local)

    def _on_move(self, ids: Ints, distances: Floats) -> None:
        self._moves.append((ids, distances))
        self._moved += len(ids)
        if self._moved > len(self.waiting) + _LEAST_MERGE:
            self._merge()

    def _merge(self) -> None:
        moves, self._moves, self._moved = [(self.waiting, self._scores), *self._moves], [], 0
        ids, places = np.unique(np.concatenate([ids for ids, _ in moves]), return_inverse=True)
        ages = np.zeros(len(ids), np.int64)
        ages[places[: len(self.waiting)]] = self._ages
        scores = np.bincount(places, np.concatenate([each for _, each in moves]), len(ids))
        self.waiting, self._ages, self._scores = ids, ages, scores.astype(np.float32)


def _tables_in(entries: Entries) -> Iterator[tuple[tuple[str, ...], TableTensors]]:
    members: dict[tuple[str, ...], list[str]] = {}
    for name, entry in entries.items():
        if entry.tables:
            members.setdefault(entry.dirty_sets, []).append(name)
    found = ((sets, TableTensors.among(names)) for sets, names in members.items())
    return ((sets, names) for sets, names in found if names)


def _kind(entry: TensorEntry) -> object:
    places = [(corner, tensor.shape) for tensor, corner in entry.shards]
    return entry.spec, places, entry.records and id(entry.records.module)


def _select(entry: TensorEntry, local: Ints) -> torch.Tensor:
    tensor = entry.shards[0].tensor
    return tensor.index_select(0, torch.from_numpy(local).to(tensor.device))


def _owners(entries: Entries, names: TableTensors, local: Ints) -> Owners:
    return names.owners(lambda name: _select(entries[name], local))


@torch.no_grad()
def _sketch(entry: TensorEntry, local: Ints) -> torch.Tensor:
    tensor = entry.shards[0].tensor
    draws = np.random.default_rng(0).standard_normal((tensor.shape[1:].numel(), _PROJECTIONS))
    directions = torch.from_numpy(np.linalg.qr(draws)[0]).float().to(tensor.device)
    blocks = np.split(local, range(_BLOCK_ROWS, len(local), _BLOCK_ROWS))
    with torch.autocast(tensor.device.type, enabled=False):
        return torch.cat(
            [(_select(entry, b).flatten(1).float() @ directions).cpu() for b in blocks]
        )
