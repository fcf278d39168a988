"""What goes into the next version, and into which files."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from torchdelta.arrays import Ints
from torchdelta.comm import Team
from torchdelta.snapshot import shares
from torchdelta.snapshot.drafts import WriteRequest
from torchdelta.snapshot.gather import gather
from torchdelta.snapshot.growth import Sizes
from torchdelta.snapshot.records import gather_records, record_bytes
from torchdelta.snapshot.shares import WriteItem, share_of, split_into_files, total_bytes
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.tensors import Shard

# Each kind goes to files of its own, so that a restore can skip those that are superseded:
# patches; whole tables whose rows are tracked; tables that change all over; and the rest.
ROWS, TABLES, MOVING, DENSE = "rows", "tables", "moving", "dense"


class Contents:
    """This rank's share of a version. `rows` has the dirty rows of the tensors in `patchable`."""

    def __init__(
        self,
        entries: Mapping[str, TensorEntry],
        rows: Mapping[str, Ints],
        patchable: set[str],
        team: Team,
    ) -> None:
        self.whole: set[str] = set()
        self._units: dict[str, list[WriteItem]] = {ROWS: [], TABLES: [], MOVING: [], DENSE: []}
        self._patched: list[WriteItem] = []
        # For each keyed table: the ids to patch, or None to write it whole.
        self._keyed: list[tuple[str, TensorEntry, Ints | None]] = []
        groups: dict[tuple[object, ...], dict[str, Shard]] = {}
        for name, entry in sorted(entries.items()):
            if entry.records:
                self._keyed.append((name, entry, rows[name] if name in patchable else None))
            if name not in patchable:
                self._add_whole(name, entry, TABLES if name in rows else MOVING)
                continue
            for index, shard in enumerate(entry.shards):
                place = (entry.tables, index, shard.corner[0], len(shard.tensor))
                groups.setdefault(place, {})[name] = shard
        for group in groups.values():
            replicated, ids = entries[first := next(iter(group))].replicated, rows[first]
            patch, whole = (
                WriteItem.of(group, which, replicated=replicated) for which in (ids, None)
            )
            if replicated and patch.nbytes >= whole.nbytes:
                for name in group:
                    self._add_whole(name, entries[name], MOVING)
            else:
                self._units[ROWS].append(patch)
                self._patched.append(whole)
        self._units = {kind: share_of(units, team) for kind, units in self._units.items()}
        self._patched = share_of(self._patched, team)

    @property
    def sizes(self) -> Sizes:
        whole = sum(total_bytes(self._units[kind]) for kind in (TABLES, MOVING, DENSE))
        parts = [Sizes(self.patch_bytes, whole, total_bytes(self._patched))]
        for _, entry, ids in self._keyed:
            assert entry.records is not None
            size = max(1, entry.records.approximate_rows) * record_bytes(entry)
            parts.append(
                Sizes(0, size, 0) if ids is None else Sizes(len(ids) * record_bytes(entry), 0, size)
            )
        return Sizes.total(parts)

    @property
    def patch_bytes(self) -> int:
        return total_bytes(self._units[ROWS])

    @property
    def borrows(self) -> bool:
        """Whether the whole tables are too large to copy, so that training must wait for them."""
        return total_bytes(self._units[TABLES] + self._units[MOVING]) > shares.FILE_BYTES

    def gather(self, buffer: StagingBuffer) -> Iterator[WriteRequest]:
        """Takes all that it needs now, except for what it `borrows`."""
        borrowed = (TABLES, MOVING) if self.borrows else ()
        files = [
            (f"{kind}{number}", units, None if kind in borrowed else buffer)
            for kind, all_units in self._units.items()
            for number, units in enumerate(split_into_files(all_units))
        ]
        copied = [unit for _, units, into in files if into for unit in units]
        buffer.reset(total_bytes(copied), sum(len(unit.shards) for unit in copied))
        drafts = [gather(*file) for file in files]
        keyed = [gather_records(f"keyed{index}", *table) for index, table in enumerate(self._keyed)]
        return itertools.chain(drafts, *keyed)

    def copy_patched(self, label: str) -> Iterator[WriteRequest]:
        """The patched tensors in full, as views of the live ones. Keyed ones are left out."""
        files = enumerate(split_into_files(self._patched))
        return (gather(f"{label}{number}", units, None) for number, units in files)

    def copy_keyed(self, label: str) -> Iterator[WriteRequest]:
        """The patched keyed tables in full, as they are now."""
        snapshots = [
            gather_records(f"{label}_keyed{index}", name, entry, None)
            for index, (name, entry, ids) in enumerate(self._keyed)
            if ids is not None
        ]
        return itertools.chain(*snapshots)

    def _add_whole(self, name: str, entry: TensorEntry, kind: str) -> None:
        self.whole.add(name)
        self._units[kind if entry.tables else DENSE] += [
            WriteItem.of({name: shard}, None, replicated=entry.replicated) for shard in entry.shards
        ]
