"""Finding the tensors and the dirty rows that the ranks have in common, to write them once."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from torchdelta.arrays import Ints, no_ints, sorted_unique
from torchdelta.coordination.coordinator import Peers
from torchdelta.coordination.rendezvous import Group
from torchdelta.errors import CheckpointError
from torchdelta.snapshot.capture import Capture
from torchdelta.snapshot.state import FlatState, TensorEntry
from torchdelta.storage.tensors import raw_bytes
from torchdelta.tables.torch_nn import lookup_writes
from torchdelta.tracking.row_hashes import hashes_in_parts

_HASHED_AT_ONCE = 1 << 20  # Bytes.

Rows = dict[str, Ints]
"""Dirty rows, by dirty set or by tensor. One that is left out may have changed all over."""


class Replicas:
    """Remembers the tensors that should be the same on all ranks, and turned out to be `unequal`.

    Such a tensor goes in each rank's own state or, if only the leader's is stored, is the leader's.
    """

    def __init__(self, *, leader_only: bool) -> None:
        self.unequal: set[str] = set()
        self._leader_only = leader_only

    def common(self, live: Capture, group: Group) -> dict[str, TensorEntry]:
        """The entries to store once."""
        entries = {n: e._replace(shards=()) if e.spare else e for n, e in live.entries.items()}
        if group.size > 1:
            rewritten = {name for name, table in live.tables.items() if lookup_writes(table)}
            self.unequal |= {
                name
                for name, entry in entries.items()
                if entry.replicated and rewritten.intersection(entry.tables)
            }
        common = {name: entry for name, entry in entries.items() if name not in self.unequal}
        if self._leader_only and group.is_leader:
            for name in self.unequal & entries.keys():
                common[name] = entries[name]._replace(replicated=False)
        return common

    def digest(self, live: Capture, dirty: Rows, patches: Rows) -> str:
        """Equal on all ranks if there is nothing to reconcile, as after a step under DDP.

        Args:
            dirty: By table.
            patches: By tensor, for those whose other rows are known to be stored.
        """
        shared = self._shared_rows(live, dirty)
        return _summary([_hash_ids(shared), self._hash_values(live, patches)])

    def unite(self, peers: Peers, live: Capture, dirty: Rows) -> Rows:
        """`dirty`, with all ranks' rows of each replicated table. Collective."""
        shared = self._shared_rows(live, dirty)
        united = dirty_on_any_rank(peers, shared)
        own = {table: ids for table, ids in dirty.items() if table in united or table not in shared}
        return own | {table: ids for table, ids in united.items() if len(ids)}

    def find_unequal(self, peers: Peers, live: Capture, patches: Rows) -> None:
        """Compares the rows of `patches`, and all of the other tensors. Collective."""
        self.unequal |= _differing_names(peers, self._hash_values(live, patches))

    def _shared_rows(self, live: Capture, dirty: Rows) -> Rows:
        """A shard's rows are its own rank's affair: others only learn whether they are known."""
        shared: Rows = {}
        for name, entry in live.entries.items():
            for table in () if name in self.unequal else entry.dirty_sets:
                if table in dirty and (entry.replicated or table not in shared):
                    shared[table] = dirty[table] if entry.replicated else no_ints()
        return shared

    def _hash_values(self, live: Capture, patches: Rows) -> dict[str, str]:
        hashes = {}
        for name, entry in live.entries.items():
            if entry.replicated and not (entry.constant or name in self.unequal):
                digest = xxhash.xxh3_64(str(entry.spec).encode())
                for rows in _in_blocks(entry.shards[0].tensor, patches.get(name)):
                    digest.update(raw_bytes(rows))
                hashes[name] = digest.hexdigest()
        return hashes


def rows_by_tensor(live: Capture, dirty: Rows) -> Rows:
    rows = {}
    for name, entry in live.entries.items():
        if entry.constant:
            rows[name] = no_ints()
        elif entry.dirty_sets and all(each in dirty for each in entry.dirty_sets):
            parts = [dirty[each] for each in entry.dirty_sets]
            rows[name] = parts[0] if len(parts) == 1 else sorted_unique(parts)
    return rows


def dirty_on_any_rank(peers: Peers, dirty: Rows) -> Rows:
    """Each name's union of rows. One that some rank leaves out is left out. Collective."""
    differing = _differing_names(peers, _hash_ids(dirty))
    united = {name: ids for name, ids in dirty.items() if name not in differing}
    if differing:
        own = {name: dirty[name].astype("<i8").tobytes() for name in differing & dirty.keys()}
        for name, packed in peers.exchange(own, _unite).items():
            united[name] = np.frombuffer(packed, "<i8").astype(np.int64)
    return united


def _unite(reports: list[dict[str, bytes]]) -> dict[str, bytes]:
    united = {}
    for name in set(reports[0]).intersection(*reports):
        parts: list[Any] = [np.frombuffer(report[name], "<i8") for report in reports]
        united[name] = sorted_unique(parts).astype("<i8").tobytes()
    return united


def _differing_names(peers: Peers, hashes: dict[str, str]) -> set[str]:
    """Those whose hash is not the same on all ranks."""

    def compare(reports: list[dict[str, str]]) -> list[str]:
        others = (report for report in reports if report != reports[0])
        return list({name for other in others for name, _ in other.items() ^ reports[0].items()})

    return set(peers.exchange(hashes, compare))


def _hash_ids(dirty: Rows) -> dict[str, str]:
    return {name: xxhash.xxh3_64_hexdigest(ids.tobytes()) for name, ids in dirty.items()}


def _summary(hashes: list[Mapping[str, str]]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(hashes, sort_keys=True).encode())


def _in_blocks(tensor: torch.Tensor, ids: Ints | None) -> Iterable[torch.Tensor]:
    """Those rows, or all, in parts that bound the copy. From a device, only their hashes."""
    if not (tensor.dim() and tensor.numel()):
        return [tensor]
    ids = None if ids is None else ids[ids < len(tensor)]
    if not tensor.is_cpu:
        return hashes_in_parts(tensor, ids)
    rows = max(1, _HASHED_AT_ONCE * len(tensor) // tensor.nbytes)
    if ids is None:
        return tensor.split(rows)
    return (tensor.index_select(0, some) for some in torch.from_numpy(ids).split(rows))


def refuse_misplaced_tables(live: FlatState, group: Group) -> None:
    for name, table in live.tables.items():
        if table.share and table.share[1] != group.size:
            raise CheckpointError(
                f"table {name!r} is sharded over {table.share[1]} ranks, and {group.size} are "
                "saving it. Give FullSync the `group` that `shard` got, and each group a directory."
            )
    for entry in live.entries.values() if group.size > 1 else ():
        if entry.records and not entry.records.share:
            raise CheckpointError(
                f"table {entry.tables[0]!r} is keyed by raw id and not sharded, so the ranks' rows "
                "cannot be told apart. Call td.shard(model) first."
            )
