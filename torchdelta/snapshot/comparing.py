"""Finding the dirty rows by comparison with a stored version, when no tracker can know them."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import numpy as np

from torchdelta.arrays import Ints, sorted_unique
from torchdelta.comm import Team
from torchdelta.errors import CheckpointError
from torchdelta.pipeline.meeting import Meeting
from torchdelta.snapshot.dirty_rows import dirty_on_any_rank
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.blocks import read_block, row_blocks
from torchdelta.storage.chain import Chain
from torchdelta.storage.tensors import Spec
from torchdelta.tracking.bits import differing_rows

logger = logging.getLogger("torchdelta")


def rows_unlike(
    meeting: Meeting, chain: Chain, entries: Mapping[str, TensorEntry]
) -> dict[str, Ints]:
    """The rows that would be stored otherwise than in `chain`; nothing if a rank cannot read it."""
    try:
        own = {name: _compare(chain, name, entry, meeting.team) for name, entry in entries.items()}
    except CheckpointError as error:
        logger.warning("%s The tables are written whole.", error)
        own = {}
    found = dirty_on_any_rank(meeting, own)
    by_table: dict[tuple[str, ...], list[Ints]] = {}  # A table's tensors share one list of ids.
    for name, ids in found.items():
        by_table.setdefault(entries[name].tables, []).append(ids)
    return {name: sorted_unique(by_table[entries[name].tables]) for name in found}


def _compare(chain: Chain, name: str, entry: TensorEntry, team: Team) -> Ints:
    codec, found = chain.manifest.codec(name), []
    index, size = (team.index, team.size) if entry.replicated else (0, 1)
    for tensor, corner in entry.shards:
        stretch = len(tensor) * index // size, len(tensor) * (index + 1) // size
        for start, stop in row_blocks(Spec.of(tensor), *stretch):
            live = codec.decode(codec.encode(tensor[start:stop].cpu()), tensor.dtype)
            _, stored = read_block(chain, name, corner[0] + start, corner[0] + stop)
            for dim in range(1, tensor.dim()):
                stored = stored.narrow(dim, corner[dim], tensor.shape[dim])
            differing = differing_rows(live, stored)
            found.append(differing.astype(np.int64) + corner[0] + start)
    return sorted_unique(found)
