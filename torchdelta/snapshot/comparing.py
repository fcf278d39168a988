"""Finding the dirty rows that no tracker can name, by their hashes at the last version."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from torchdelta.arrays import Ints, sorted_unique
from torchdelta.coordination.coordinator import Peers
from torchdelta.snapshot.partition import SavePlan
from torchdelta.snapshot.replicas import Rows
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.blocks import read_block, row_blocks
from torchdelta.storage.chain import Chain
from torchdelta.storage.codecs import CODECS
from torchdelta.storage.tensors import Shard, Spec
from torchdelta.tracking.base import Delta
from torchdelta.tracking.optimizers import USE_LAZY
from torchdelta.tracking.row_hashes import RowHashes

logger = logging.getLogger("torchdelta")

_MOST_CHANGED = 0.5  # Of the rows. Past it, patches and their new bases are more bytes than copies.
# After a comparison that did not pay, the next waits for a version whose number is a multiple of a
# period, which doubles. So ranks that have got out of step come to try together.
_FIRST_PERIOD, _LONGEST_PERIOD = 4, 64

Entries = Mapping[str, TensorEntry]
Shards = dict[tuple[str, int], Shard]
"""Those with the same rows, by their tensor's name and their number among its shards."""


@dataclass
class _DirtySet:
    """`hashes` go by the first row and the number of rows. They are those of the head's values."""

    hashes: dict[tuple[int, int], RowHashes] = field(default_factory=dict)
    resumes_at: int = 0
    period: int = 0


class Comparison:
    """Keeps the hashes for each dirty set whose rows are unknown, while that finds few of them.

    Args:
        codec_of: How an entry's rows are stored. They are compared as a reader would get them.
    """

    def __init__(self, codec_of: Callable[[TensorEntry], str | None]) -> None:
        self._codec_of = codec_of
        self._sets: dict[str, _DirtySet] = {}
        # For the version in hand: of each set compared, the rows that differ and all rows.
        self._compared: dict[str, tuple[int, int]] = {}
        self._number = 0  # Of the versions that it has been told of.
        self._warned: set[str] = set()

    @property
    def hashed(self) -> set[str]:
        """The dirty sets in which a change that is undone would not be found."""
        return {name for name, each in self._sets.items() if each.hashes}

    def forget_hashes(self) -> None:
        """Call it if the last version that it saw is not the head."""
        for each in self._sets.values():
            each.hashes = {}

    def find(
        self, entries: Entries, known: Rows, delta: Delta, read_head: Callable[[], Chain] | None
    ) -> Rows:
        """The rows that it can tell of the dirty sets that are not `known`.

        With `read_head`, it takes from there the hashes that it has had no reason to keep. That
        raises CheckpointError if the head is damaged.
        """
        found, self._compared = {}, {}
        read_head = read_head and cache(read_head)
        unknown = _by_dirty_set(entries, known)
        for name in self._sets.keys() - unknown.keys():
            if name not in known or len(known[name]):  # Its hashes will not be the head's.
                del self._sets[name]
        for name, members in unknown.items():
            is_new, dirty = name not in self._sets, self._sets.setdefault(name, _DirtySet())
            # After a write from outside, the tracker knows a table's rows again.
            is_passing = is_new and name in delta.ids and name not in delta.reasons
            if self._number >= dirty.resumes_at and (read_head or not is_passing):
                stored = read_head() if read_head and is_new else None
                if (ids := self._compare(name, members, stored)) is not None:
                    found[name] = ids
        return found

    def mostly_changed(self, peers: Peers | None = None) -> set[str]:
        """Those found that are better written whole: for this rank's rows, or else for all ranks'.

        With `peers` it is collective.
        """
        if peers is None:
            return set(_mostly_changed([self._compared]))
        return set(peers.exchange(self._compared, _mostly_changed))

    def settle(self, share: SavePlan, delta: Delta) -> None:
        """Learns what the ranks made of that, and rests the dirty sets that it did not help."""
        patched = share.entries.keys() - share.whole
        helped = {each for name in patched for each in share.entries[name].dirty_sets}
        for name in self._compared:
            dirty = self._sets[name]
            if name in helped:
                dirty.period = 0
                continue
            dirty.period = period = min(2 * dirty.period or _FIRST_PERIOD, _LONGEST_PERIOD)
            dirty.resumes_at, dirty.hashes = (self._number // period + 1) * period, {}
            if name not in self._warned and (warning := _why_whole(name, share, delta)):
                self._warned.add(name)
                logger.warning("Table %r is written whole: %s", *warning)
        self._number += 1

    def _compare(self, name: str, members: Entries, stored: Chain | None) -> Ints | None:
        dirty = self._sets[name]
        codecs = {key: self._codec_of(entry) for key, entry in members.items()}
        convert = partial(_as_stored, codecs)
        if stored and not all(_is_in(stored, key, members[key], codecs[key]) for key in members):
            stored = None
        earlier, dirty.hashes, found, rows = dirty.hashes, {}, list[Any](), 0
        for (first, count), shards in _by_rows(members).items():
            tensors = {key: shard.tensor for key, shard in shards.items()}
            hashes = earlier.pop((first, count), None)
            if stored:
                hashes = RowHashes(tensors, convert, _stored_blocks(stored, shards, first, count))
            if hashes and hashes.fits(tensors):
                found.append(hashes.scan(tensors) + first)
            else:
                hashes = RowHashes(tensors, convert)
                found.append(None)
            dirty.hashes[first, count], rows = hashes, rows + count
        if any(ids is None for ids in found):
            return None
        ids = sorted_unique(found)
        self._compared |= {name: (len(ids), rows)} if rows else {}
        return ids


def _mostly_changed(reports: list[dict[str, tuple[int, int]]]) -> list[str]:
    excess: dict[str, float] = {}
    for name, (changed, rows) in (item for report in reports for item in report.items()):
        excess[name] = excess.get(name, 0) + changed - _MOST_CHANGED * rows
    return [name for name, rows in excess.items() if rows > 0]


def _by_dirty_set(entries: Entries, known: Rows) -> dict[str, dict[str, TensorEntry]]:
    members: dict[str, dict[str, TensorEntry]] = {}
    for name, entry in entries.items():
        for dirty_set in () if entry.records else entry.dirty_sets:
            if dirty_set not in known:
                members.setdefault(dirty_set, {})[name] = entry
    return members


def _why_whole(dirty_set: str, share: SavePlan, delta: Delta) -> tuple[str, str] | None:
    """A table's name, and the cause and the cure."""
    if dirty_set in delta.reasons:
        return dirty_set, delta.reasons[dirty_set]
    if (entry := share.entries.get(dirty_set)) and entry.tables:  # A DTensor, which has no tracker.
        return entry.tables[0], f"most of its rows change, as under weight decay. {USE_LAZY}"
    return None


def _by_rows(members: Entries) -> dict[tuple[int, int], Shards]:
    found: dict[tuple[int, int], Shards] = {}
    for name, entry in sorted(members.items()):
        for number, shard in enumerate(entry.shards):
            found.setdefault((int(shard.corner[0]), len(shard.tensor)), {})[name, number] = shard
    return found


def _as_stored(
    codecs: Mapping[str, str | None], key: tuple[str, int], rows: torch.Tensor
) -> torch.Tensor:
    codec = codecs[key[0]]
    return CODECS[codec].decode(CODECS[codec].encode(rows), rows.dtype) if codec else rows


def _is_in(stored: Chain, name: str, entry: TensorEntry, codec: str | None) -> bool:
    return stored.specs.get(name) == entry.spec and stored.manifest.tensors[name].codec == codec


def _stored_blocks(
    stored: Chain, shards: Shards, first: int, count: int
) -> Iterator[dict[Any, torch.Tensor]]:
    widest = max((Spec.of(shard.tensor) for shard in shards.values()), key=lambda s: s.nbytes)
    for start, stop in row_blocks(widest, 0, count):
        blocks = {}
        for key, (tensor, corner) in shards.items():
            _, rows = read_block(stored, key[0], first + start, first + stop)
            for dim in range(1, tensor.dim()):
                rows = rows.narrow(dim, corner[dim], tensor.shape[dim])
            blocks[key] = rows
        yield blocks
