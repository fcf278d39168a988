"""Which tensors the ranks have in common, and which of their rows are dirty."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torchdelta.arrays import Ints, no_ints, sorted_unique
from torchdelta.capture.inventory import Entry, Inventory
from torchdelta.capture.replicas import dirty_on_any_rank, unequal_tensors
from torchdelta.comm import Team
from torchdelta.errors import CheckpointError
from torchdelta.pipeline.meeting import Meeting
from torchdelta.tracking import Delta

_NO_ROWS = no_ints()


def dirty_rows(meeting: Meeting, inventory: Inventory, delta: Delta) -> dict[str, Ints]:
    """By tensor, for those that are dirty all over on no rank."""
    own = {table: ids.cpu().numpy() for table, ids in delta.ids.items() if ids is not None}
    # A shard's rows are its own rank's affair: the others only learn whether they are known.
    sharded = {name for name, table in inventory.tables.items() if table.is_sharded}
    dirty = dirty_on_any_rank(meeting, {t: _NO_ROWS if t in sharded else own[t] for t in own})
    dirty.update({table: own[table] for table in sharded & dirty.keys()})
    constant = {name: _NO_ROWS for name, entry in inventory.entries.items() if entry.constant}
    return constant | {
        name: dirty[tables[0]] if len(tables) == 1 else sorted_unique([dirty[t] for t in tables])
        for name, entry in inventory.entries.items()
        if (tables := entry.tables) and all(table in dirty for table in tables)
    }


class Replication:
    """Remembers the tensors that should be the same on all ranks, and turned out not to be."""

    def __init__(self, *, hub_only: bool) -> None:
        self._hub_only = hub_only
        self._unequal: set[str] = set()

    def common(
        self, meeting: Meeting, inventory: Inventory, patches: Mapping[str, Ints]
    ) -> dict[str, Entry]:
        """The entries to store once. An unequal one goes in each rank's state, or is the hub's."""
        entries = {n: replace(e, shards=()) if e.spare else e for n, e in inventory.entries.items()}
        _refuse_other_groups(inventory, meeting.team)
        if meeting.team.size > 1:
            _refuse_unsharded_records(entries)
            rewritten = {name for name, table in inventory.tables.items() if table.lookup_writes}
            replicated = {name: entry for name, entry in entries.items() if entry.replicated}
            self._unequal |= {
                name for name, entry in replicated.items() if rewritten.intersection(entry.tables)
            }
            trusted = {
                n: entry.handle
                for n, entry in replicated.items()
                if not (n in self._unequal or entry.constant)
            }
            self._unequal |= unequal_tensors(meeting, trusted, patches)
        common = {name: entry for name, entry in entries.items() if name not in self._unequal}
        if self._hub_only and meeting.team.is_hub:
            for name in self._unequal & entries.keys():
                common[name] = replace(entries[name], replicated=False)
        return common


def _refuse_other_groups(inventory: Inventory, team: Team) -> None:
    for name, table in inventory.tables.items():
        if table.share and table.share[1] != team.size:
            raise CheckpointError(
                f"table {name!r} is sharded over {table.share[1]} ranks, and {team.size} are "
                "saving it. Give FullSync the `group` that `shard` got, and each group a directory."
            )


def _refuse_unsharded_records(entries: Mapping[str, Entry]) -> None:
    for entry in entries.values():
        if entry.records and not entry.records.is_sharded:
            raise CheckpointError(
                f"table {entry.tables[0]!r} is keyed by raw id and not sharded, so the ranks' rows "
                "cannot be told apart. Call td.shard(model) first."
            )
