"""Copying the tables from a run's first steps on, so that its first version only patches them."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Mapping
from functools import partial

import xxhash
from msgspec.structs import replace
from torch import nn

from torchdelta import interrupts
from torchdelta.arrays import no_ints
from torchdelta.config import CONFIG
from torchdelta.coordination.rendezvous import Group
from torchdelta.devices import devices_of, helper_thread
from torchdelta.snapshot.local_plan import Policy
from torchdelta.snapshot.partition import SavePlan
from torchdelta.snapshot.planner import DONE, Growth
from torchdelta.snapshot.rebase import Rebase, from_tables
from torchdelta.snapshot.staging import WriteRequest
from torchdelta.snapshot.state import FlatState, TensorEntry
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.log import COPY, VersionLog
from torchdelta.storage.manifest import FORMAT, File, Manifest
from torchdelta.tables.base import RowTable
from torchdelta.tables.registry import find_tables
from torchdelta.tables.torch_nn import lookup_writes
from torchdelta.tracking.base import Delta

_GROWTH = 1.25  # About what the dirty rows gain while the steps grow by half.
_FIRST = 1  # The number of an empty log's first version.


class FirstBase(Rebase):
    """A copy for an empty log. Each rank begins its own unasked, and the plan sees if they fit.

    Attributes:
        tables: Those that it has, all of whose changes from now on must be known.
        digest: Of their names.
    """

    def __init__(
        self, log: VersionLog, entries: Mapping[str, TensorEntry], group: Group, policy: Policy
    ) -> None:
        self.tables = {table for entry in entries.values() for table in entry.tables}
        self.digest = xxhash.xxh3_64_hexdigest(repr(sorted(self.tables)).encode())
        self._only_finite, self._non_finite = policy.for_serving, set[str]()
        tensors = {name: policy.metadata_of(entry, whole=True) for name, entry in entries.items()}
        head = FORMAT, policy.purpose, "", _FIRST, secrets.token_hex(8), None, 0, group.size, 0.0
        share = SavePlan(entries, dict.fromkeys(entries, no_ints()), set(entries), group)
        self._row_bytes = Counter[str]()
        self._devices = devices_of(s.tensor for entry in entries.values() for s in entry.shards)
        for entry in entries.values():  # This rank's part of a row of each table.
            own = sum(shard.tensor.nbytes / max(1, len(shard.tensor)) for shard in entry.shards)
            self._row_bytes[entry.tables[0]] += int(own / (group.size if entry.replicated else 1))
        requests = from_tables(share.patched)
        super().__init__(log, Manifest(*head, tensors), requests, group.index, Growth())

    def prepare_for(self, delta: Delta, buffer: StagingBuffer, most_bytes: int) -> None:
        """Has another thread take the page faults for a first version with more rows than those.

        They can take ten times as long as the gather, and training would wait for them.
        """
        ids = {table: rows for table, rows in delta.ids.items() if rows is not None}
        nbytes = sum(len(ids.get(table, ())) * size for table, size in self._row_bytes.items())
        if (nbytes := min(int(nbytes * _GROWTH), most_bytes)) > buffer.capacity:
            buffer.release()
            buffer.pin_for(self._devices)
            helper_thread(partial(buffer.prepare, nbytes), "copy").start()

    def finish(self, number: int, timeout: float) -> Manifest | None:
        """Waits for the copy. Returns it as a head for version `number`, if it can be that."""
        if number != _FIRST or not interrupts.join(self._thread, timeout) or self.state != DONE:
            return None
        paths = {file.path for file in self._copy}
        is_there = self._log.has_files(paths) == paths
        return replace(self.manifest, non_finite=frozenset(self._non_finite)) if is_there else None

    def _await_start(self) -> bool:
        if next(self._log.newest_first(), None):
            return False
        # Runs that died before their first version would fill the store. One that has taken the
        # log over may be about to name its copy. Any other does without.
        if not self._log.is_taken():
            paths = self._log.our_files(_FIRST)
            self._log.directory.remove([p for p in paths if f"-rank{self._rank}-{COPY}" in p])
        return True

    def _write(self, request: WriteRequest) -> File:
        self._non_finite |= set() if self._only_finite else request.non_finite()
        return request.write(self._log, self.manifest, self._rank, only_finite=self._only_finite)


def is_worth_copying(model: nn.Module, group: Group) -> bool:
    """Whether its tables are too large to be gathered at once."""
    tables = (table for table in find_tables(model).values() if isinstance(table, RowTable))
    nbytes = sum(table.layout.place(table.weight).spec.nbytes for table in tables)
    return nbytes > CONFIG.file_bytes * group.size


def entries_to_copy(live: FlatState, delta: Delta, group: Group) -> dict[str, TensorEntry]:
    """Those of the tables whose every change will be in a delta, and that the ranks share."""
    tables = delta.known_tables() - delta.compared
    if group.size > 1:
        tables -= {name for name, table in live.tables.items() if lookup_writes(table)}
    return {
        name: entry._replace(shards=()) if entry.spare else entry
        for name, entry in live.entries.items()
        if entry.tables and tables.issuperset(entry.dirty_sets) and not entry.records
    }
