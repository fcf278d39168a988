"""Which rows a rank writes, and into which files. All ranks compute the same partition, unasked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torchdelta.arrays import Ints
from torchdelta.config import CONFIG
from torchdelta.coordination.rendezvous import Group
from torchdelta.snapshot.planner import Sizes
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.tensors import Shard

# Each kind goes to files of its own, so that a restore can skip those that are superseded:
# patches; whole tables whose rows are tracked; tables that change all over; and the rest.
ROWS, TABLES, MOVING, DENSE = "rows", "tables", "moving", "dense"


class WriteItem(NamedTuple):
    """Shards whose rows go together: entries `start` to `stop` of `ids`, or else of all rows."""

    shards: dict[str, Shard]
    ids: Ints | None
    start: int
    stop: int
    replicated: bool
    row_bytes: int

    @classmethod
    def of(cls, shards: dict[str, Shard], ids: Ints | None, *, replicated: bool) -> WriteItem:
        """`ids` are global, and those outside the shards are left out."""
        tensor, corner = next(iter(shards.values()))
        rows = len(tensor) if tensor.dim() else 1
        values = sum(t.shape[1:].numel() * t.itemsize for t, _ in shards.values())
        if ids is None:
            return cls(shards, None, 0, rows, replicated, values)
        ids = ids[slice(*ids.searchsorted([corner[0], corner[0] + rows]))]
        return cls(shards, ids, 0, len(ids), replicated, values + ids.itemsize)

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.row_bytes


class SavePlan:
    """One rank's share of a version.

    Args:
        rows: The dirty rows, of the tensors for which they are known.
        patchable: The tensors of which those rows are enough. All others are written whole.

    Attributes:
        items: What it writes, by the kind of file.
        keyed: For each keyed table: its name, its entry, and the ids to patch or None for all.
        whole: The tensors that the version has whole.
        patched: Its share of the others in full, which is what it copies for a new base.
    """

    def __init__(
        self,
        entries: Mapping[str, TensorEntry],
        rows: Mapping[str, Ints],
        patchable: set[str],
        group: Group,
    ) -> None:
        self.entries, self.rows, self._group = entries, rows, group
        self.items: dict[str, list[WriteItem]] = {ROWS: [], TABLES: [], MOVING: [], DENSE: []}
        self.keyed: list[tuple[str, TensorEntry, Ints | None]] = []
        self.whole: set[str] = set()
        self.patched: list[WriteItem] = []
        together: dict[tuple[object, ...], dict[str, Shard]] = {}
        for name, entry in sorted(entries.items()):
            if entry.records:
                self.keyed.append((name, entry, rows[name] if name in patchable else None))
            if name not in patchable:
                self._add_whole(name, TABLES if name in rows else MOVING)
                continue
            for index, shard in enumerate(entry.shards):
                sets, extent = entry.dirty_sets or name, (shard.corner[0], len(shard.tensor))
                place = (sets, entry.replicated, index, extent)
                together.setdefault(place, {})[name] = shard
        for shards in together.values():
            self._add_patch(shards)
        self.items = {kind: _share_of(items, group) for kind, items in self.items.items()}
        self.patched = _share_of(self.patched, group)

    @property
    def sizes(self) -> Sizes:
        whole = sum(total_bytes(self.items[kind]) for kind in (TABLES, MOVING, DENSE))
        parts = [Sizes(total_bytes(self.items[ROWS]), whole, total_bytes(self.patched))]
        for _, entry, ids in self.keyed:
            assert entry.records is not None
            size = max(1, entry.records.approximate_rows) * record_bytes(entry)
            patch = (
                Sizes(0, size, 0) if ids is None else Sizes(len(ids) * record_bytes(entry), 0, size)
            )
            parts.append(patch)
        return Sizes.total(parts)

    def as_base(self) -> SavePlan:
        is_base = len(self.whole) == len(self.entries)
        return self if is_base else SavePlan(self.entries, self.rows, set(), self._group)

    def expected_patch_bytes(self) -> int:
        """What a delta with as many dirty rows would have."""
        known = self.rows.keys() & self.entries.keys()
        return total_bytes(SavePlan(self.entries, self.rows, known, self._group).items[ROWS])

    def _add_patch(self, shards: dict[str, Shard]) -> None:
        first = next(iter(shards))
        replicated = self.entries[first].replicated
        patch = WriteItem.of(shards, self.rows[first], replicated=replicated)
        whole = WriteItem.of(shards, None, replicated=replicated)
        if replicated and patch.nbytes >= whole.nbytes:
            for name in shards:
                self._add_whole(name, MOVING)
        else:
            self.items[ROWS].append(patch)
            self.patched.append(whole)

    def _add_whole(self, name: str, kind: str) -> None:
        entry = self.entries[name]
        self.whole.add(name)
        self.items[kind if entry.tables else DENSE] += [
            WriteItem.of({name: shard}, None, replicated=entry.replicated) for shard in entry.shards
        ]


def split_into_files(items: Sequence[WriteItem], nbytes: int) -> Iterator[list[WriteItem]]:
    for start in range(0, total_bytes(items), nbytes):
        if parts := list(_starting_in(items, start, start + nbytes)):
            yield parts


def total_bytes(items: Sequence[WriteItem]) -> int:
    return sum(item.nbytes for item in items)


def record_bytes(entry: TensorEntry) -> int:
    return 8 + entry.spec.shape[1] * entry.spec.dtype.itemsize


def _share_of(items: Sequence[WriteItem], group: Group) -> list[WriteItem]:
    """This rank's own items, and its stretch of the replicated ones laid end to end."""
    replicated = [item for item in items if item.replicated]
    total = total_bytes(replicated)
    # Every reader needs all of these, so they are not cut into more files than pays.
    writers = max(1, min(group.size, total // CONFIG.share_bytes))
    stretch = total * group.index // writers, total * (group.index + 1) // writers
    return [*_starting_in(replicated, *stretch), *(item for item in items if not item.replicated)]


def _starting_in(items: Sequence[WriteItem], begin: int, end: int) -> Iterator[WriteItem]:
    """The rows whose first byte is in that range."""
    offset = 0
    for item in items:
        if width := item.row_bytes:
            start = item.start + max(0, -((offset - begin) // width))
            stop = min(item.stop, item.start - (offset - end) // width)
            if start < stop:
                yield item._replace(start=start, stop=stop)
            offset += item.nbytes
