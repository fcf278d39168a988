"""Dealing a version's rows out to ranks and files. All ranks compute the same deal, unasked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchdelta.arrays import Ints
from torchdelta.comm import Team
from torchdelta.storage.tensors import Shard

FILE_BYTES = 64 << 20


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


def share_of(units: Sequence[WriteItem], team: Team) -> list[WriteItem]:
    """This rank's own units, and its stretch of the replicated ones laid end to end."""
    replicated = [unit for unit in units if unit.replicated]
    total = total_bytes(replicated)
    stretch = total * team.index // team.size, total * (team.index + 1) // team.size
    return [*_starting_in(replicated, *stretch), *(u for u in units if not u.replicated)]


def split_into_files(units: Sequence[WriteItem]) -> Iterator[list[WriteItem]]:
    for start in range(0, total_bytes(units), FILE_BYTES):
        if parts := list(_starting_in(units, start, start + FILE_BYTES)):
            yield parts


def total_bytes(units: Sequence[WriteItem]) -> int:
    return sum(unit.nbytes for unit in units)


def _starting_in(units: Sequence[WriteItem], begin: int, end: int) -> Iterator[WriteItem]:
    """The rows whose first byte is in that range."""
    offset = 0
    for unit in units:
        if width := unit.row_bytes:
            start = unit.start + max(0, -((offset - begin) // width))
            stop = min(unit.stop, unit.start - (offset - end) // width)
            if start < stop:
                yield unit._replace(start=start, stop=stop)
            offset += (unit.stop - unit.start) * width
