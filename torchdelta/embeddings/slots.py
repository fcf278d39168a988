"""Which id gets which row of a ZCH table. All here can be rebuilt from the row buffers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchdelta.arrays import Ints, group_order, no_ints, sorted_unique
from torchdelta.embeddings.hashing import buckets_of, split_evenly
from torchdelta.embeddings.index import IdIndex
from torchdelta.embeddings.victims import Victims
from torchdelta.errors import TorchDeltaError

# A score is the clock at a row's last use, or 0 for a free row. LFU puts the count of uses above.
_CLOCK_BITS = 40
_MOST_USES = 2**23 - 1
_CHUNK = 1 << 18  # Rows indexed at a time, which bounds the temporaries of a full rebuild.


class Ledger(NamedTuple):
    """Views of the row buffers."""

    owners: Ints
    scores: Ints
    fresh: NDArray[np.bool_]


@dataclass(eq=False)
class Allotment:
    """The rows for one lookup's distinct ids. `new` are the places of those that had none."""

    ids: Ints
    counts: Ints
    rows: Ints
    new: Ints
    evicted_ids: Ints


class Slots:
    def __init__(
        self, size: int, num_buckets: int, own: range, seed: int, eviction: str | None
    ) -> None:
        edges = split_evenly(size, num_buckets)[own.start : own.stop + 1]
        self.offset, self.rows = int(edges[0]), int(edges[-1] - edges[0])
        self.index = IdIndex(self.rows)
        self._edges = edges - self.offset
        self._victims = Victims(self._edges)
        self._num_buckets, self._own, self._seed, self._eviction = num_buckets, own, seed, eviction
        self._fresh: list[Ints] = []
        self._fresh_count = 0

    def allot(self, ledger: Ledger, ids: Ints, counts: Ints, pending: list[Ints]) -> Allotment:
        """Chooses rows, sparing those of `ids` and the `pending` ones. Changes no result."""
        rows = self.index.find(ids)
        new = (rows < 0).nonzero()[0]
        if not len(new):
            return Allotment(ids, counts, rows, new, no_ints())
        buckets = buckets_of(ids[new], self._seed, self._num_buckets) - self._own.start
        new = new[group_order(buckets, len(self._own))]
        wanted = np.bincount(buckets, minlength=len(self._own))
        spared = np.concatenate([rows[rows >= 0], *pending])
        chosen, given = self._victims.lowest(ledger.scores, wanted, spared)
        taken = self.index.used[chosen]
        if self._eviction is None:
            given = np.bincount(
                np.repeat(np.arange(len(given)), given)[~taken], minlength=len(given)
            )
        if (given < wanted).any():
            bucket = int((wanted - given).argmax())
            raise TorchDeltaError(self._no_room(bucket, wanted[bucket], given[bucket]))
        rows[new] = chosen
        return Allotment(ids, counts, rows, new, ledger.owners[chosen[taken]])

    def record(self, ledger: Ledger, allotment: Allotment, clock: int) -> None:
        rows, new = allotment.rows, allotment.new
        scores = np.full(len(rows), clock, np.int64)
        if self._eviction == "lfu":
            uses = ledger.scores[rows] >> _CLOCK_BITS
            uses[new] = 0
            scores |= np.minimum(uses + allotment.counts, _MOST_USES) << _CLOCK_BITS
        ledger.scores[rows] = scores
        self._victims.rescored(rows, scores)
        if len(new):
            rows, ids = rows[new], allotment.ids[new]
            ledger.owners[rows], ledger.fresh[rows] = ids, True
            self.index.assign(rows, ids)
            self._note_fresh(ledger, rows)

    def fresh_rows(self, ledger: Ledger) -> Ints:
        """The distinct rows whose optimizer state is still that of an earlier owner."""
        rows = sorted_unique(self._fresh)
        rows = rows[ledger.fresh[rows]]
        self._fresh, self._fresh_count = [rows], len(rows)
        return rows

    def clear_fresh(self, ledger: Ledger, rows: Ints) -> None:
        ledger.fresh[rows] = False
        self._fresh, self._fresh_count = [], 0

    def outdated(self, ledger: Ledger, rows: Ints | None) -> tuple[Ints, Ints]:
        """The rows, among those or all, that `reload` is to take from an id, and those ids."""
        rows = self.index.used.nonzero()[0] if rows is None else rows[self.index.used[rows]]
        rows = rows[(ledger.scores[rows] == 0) | (ledger.owners[rows] != self.index.ids[rows])]
        return rows, self.index.ids[rows]

    def reload(self, ledger: Ledger, rows: Ints | None) -> None:
        self._victims.forget()
        for start in range(0, self.rows if rows is None else len(rows), _CHUNK):
            stop = start + _CHUNK
            part = np.arange(start, min(stop, self.rows)) if rows is None else rows[start:stop]
            live, owners = ledger.scores[part] > 0, ledger.owners[part]
            moved = live & ~(self.index.used[part] & (self.index.ids[part] == owners))
            self.index.release(part[~live])
            self.index.assign(part[moved], owners[moved])
            self._note_fresh(ledger, part[ledger.fresh[part]])

    def _note_fresh(self, ledger: Ledger, rows: Ints) -> None:
        if len(rows):
            self._fresh.append(rows)
            self._fresh_count += len(rows)
        if self._fresh_count > 2 * self.rows:  # No optimizer ever steps a replica.
            self.fresh_rows(ledger)

    def _no_room(self, bucket: int, wanted: int, room: int) -> str:
        size = self._edges[bucket + 1] - self._edges[bucket]
        cause, cure = (
            ("are taken, and eviction is None", "set `eviction`")
            if self._eviction is None
            else ("are in this batch or await an optimizer step", "step on fewer ids at a time")
        )
        return (
            f"This batch brings {wanted:,} new ids to bucket {self._own[bucket]} of a ZCH table, "
            f"which has room for {room:,}. The rest of its {size:,} rows {cause}. Nothing was "
            f"changed. Raise `num_embeddings`, lower `num_buckets`, or {cure}."
        )
