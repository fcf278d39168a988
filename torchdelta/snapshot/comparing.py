"""Finding the dirty rows by comparison with a stored version, when no tracker can know them."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import numpy as np

from torchdelta.arrays import Ints, sorted_unique
from torchdelta.coordination.coordinator import Peers
from torchdelta.coordination.rendezvous import Group
from torchdelta.errors import CheckpointError
from torchdelta.snapshot.replicas import Rows, dirty_on_any_rank
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.blocks import read_block, row_blocks
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import VersionLog
from torchdelta.storage.tensors import Shard, Spec
from torchdelta.tracking.bits import differing_rows

logger = logging.getLogger("torchdelta")


def rows_unlike(
    peers: Peers, log: VersionLog, number: int, entries: Mapping[str, TensorEntry]
) -> Rows | None:
    """The rows that would be stored otherwise than in that version. Collective.

    Each rank compares a share of them. None means that some rank could not read its share.
    """
    shares = {name: _share_of(entry, peers.group) for name, entry in entries.items()}
    own: Rows | None
    try:
        chain = Chain(log, log.manifest(number), pinned=False, checked=False)
        # All other tensors are read through too: a chain with damage is none to build on.
        chain.check(shares)
        own = {name: _compare(chain, name, shards) for name, shards in shares.items()}
    except CheckpointError as error:
        logger.warning("%s Publishing starts again from a base.", error)
        own = None
    if not peers.exchange(own is not None, all):
        return None
    assert own is not None
    everywhere = dirty_on_any_rank(peers, own)
    by_table: dict[tuple[str, ...], list[Ints]] = {}  # A table's tensors share one list of ids.
    for name, ids in everywhere.items():
        by_table.setdefault(entries[name].tables, []).append(ids)
    return {name: sorted_unique(by_table[entries[name].tables]) for name in everywhere}


def _share_of(entry: TensorEntry, group: Group) -> list[Shard]:
    if not entry.replicated:
        return list(entry.shards)
    ((tensor, corner),) = entry.shards
    first, stop = (len(tensor) * index // group.size for index in (group.index, group.index + 1))
    return [Shard(tensor[first:stop], (first, *corner[1:]))]


def _compare(chain: Chain, name: str, shards: list[Shard]) -> Ints:
    codec, found = chain.manifest.codec(name), []
    for tensor, corner in shards:
        for start, stop in row_blocks(Spec.of(tensor)):
            live = codec.decode(codec.encode(tensor[start:stop].cpu()), tensor.dtype)
            _, stored = read_block(chain, name, corner[0] + start, corner[0] + stop)
            for dim in range(1, tensor.dim()):
                stored = stored.narrow(dim, corner[dim], tensor.shape[dim])
            differing = differing_rows(live, stored)
            found.append(differing.astype(np.int64) + corner[0] + start)
    return sorted_unique(found)
