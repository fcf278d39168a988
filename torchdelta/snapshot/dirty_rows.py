"""Which rows are dirty, on this rank or on any."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import safetensors.numpy
import xxhash

from torchdelta.arrays import Ints, no_ints, sorted_unique
from torchdelta.pipeline.meeting import Meeting
from torchdelta.snapshot.replication import differing_names
from torchdelta.snapshot.state import FlatState
from torchdelta.tracking import Delta

_NO_ROWS = no_ints()


def dirty_rows(meeting: Meeting, live: FlatState, delta: Delta) -> dict[str, Ints]:
    """By tensor, for those that are dirty all over on no rank."""
    own = {table: ids.cpu().numpy() for table, ids in delta.ids.items() if ids is not None}
    # A shard's rows are its own rank's affair: the others only learn whether they are known.
    sharded = {t for entry in live.entries.values() if not entry.replicated for t in entry.tables}
    sharded -= {t for entry in live.entries.values() if entry.replicated for t in entry.tables}
    dirty = dirty_on_any_rank(meeting, {t: _NO_ROWS if t in sharded else own[t] for t in own})
    dirty.update({table: own[table] for table in sharded & dirty.keys()})
    constant = {name: _NO_ROWS for name, entry in live.entries.items() if entry.constant}
    return constant | {
        name: dirty[tables[0]] if len(tables) == 1 else sorted_unique([dirty[t] for t in tables])
        for name, entry in live.entries.items()
        if (tables := entry.tables) and all(table in dirty for table in tables)
    }


def dirty_on_any_rank(meeting: Meeting, dirty: Mapping[str, Ints]) -> dict[str, Ints]:
    """Each table's union of rows. One that some rank leaves out, as all dirty, is left out."""
    if meeting.team.size == 1:
        return dict(dirty)
    # After a step under DDP the ranks mostly have the same rows, and then no ids need travel.
    differing = differing_names(
        meeting, {name: xxhash.xxh3_64_hexdigest(i.data) for name, i in dirty.items()}
    )
    united = {name: ids for name, ids in dirty.items() if name not in differing}
    if differing:
        own = safetensors.numpy.save({name: dirty[name] for name in differing & dirty.keys()})
        united.update(safetensors.numpy.load(meeting.agree(own, _unite)))
    return united


def _unite(reports: list[bytes]) -> bytes:
    ranks = [safetensors.numpy.load(report) for report in reports]
    names = set(ranks[0]).intersection(*ranks)
    return safetensors.numpy.save(
        {name: sorted_unique([np.asarray(rank[name]) for rank in ranks]) for name in names}
    )
