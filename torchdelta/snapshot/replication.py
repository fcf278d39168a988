"""Finding the tensors that the ranks have in common, so that they are written once."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
import xxhash

from torchdelta.arrays import Ints
from torchdelta.comm import Team
from torchdelta.errors import CheckpointError
from torchdelta.pipeline.meeting import Meeting
from torchdelta.snapshot.state import FlatState, TensorEntry
from torchdelta.storage.tensors import Spec, raw_bytes
from torchdelta.tables.torch_nn import lookup_writes

_CHUNK_BYTES = 1 << 20


class Replication:
    """Remembers the tensors that should be the same on all ranks, and turned out not to be."""

    def __init__(self, *, hub_only: bool) -> None:
        self._hub_only = hub_only
        self._unequal: set[str] = set()

    def common(
        self, meeting: Meeting, live: FlatState, patches: Mapping[str, Ints]
    ) -> dict[str, TensorEntry]:
        """The entries to store once. An unequal one goes in each rank's state, or is the hub's."""
        entries = {n: replace(e, shards=()) if e.spare else e for n, e in live.entries.items()}
        _refuse_other_groups(live, meeting.team)
        if meeting.team.size > 1:
            _refuse_unsharded_records(entries)
            rewritten = {name for name, table in live.tables.items() if lookup_writes(table)}
            replicated = {name: entry for name, entry in entries.items() if entry.replicated}
            self._unequal |= {
                name for name, entry in replicated.items() if rewritten.intersection(entry.tables)
            }
            trusted = {
                n: entry.handle
                for n, entry in replicated.items()
                if not (n in self._unequal or entry.constant)
            }
            self._unequal |= _unequal_tensors(meeting, trusted, patches)
        common = {name: entry for name, entry in entries.items() if name not in self._unequal}
        if self._hub_only and meeting.team.is_hub:
            for name in self._unequal & entries.keys():
                common[name] = replace(entries[name], replicated=False)
        return common


def _refuse_other_groups(live: FlatState, team: Team) -> None:
    for name, table in live.tables.items():
        if table.share and table.share[1] != team.size:
            raise CheckpointError(
                f"table {name!r} is sharded over {table.share[1]} ranks, and {team.size} are "
                "saving it. Give FullSync the `group` that `shard` got, and each group a directory."
            )


def _refuse_unsharded_records(entries: Mapping[str, TensorEntry]) -> None:
    for entry in entries.values():
        if entry.records and not entry.records.share:
            raise CheckpointError(
                f"table {entry.tables[0]!r} is keyed by raw id and not sharded, so the ranks' rows "
                "cannot be told apart. Call td.shard(model) first."
            )


def _unequal_tensors(
    meeting: Meeting, tensors: Mapping[str, torch.Tensor], patches: Mapping[str, Ints]
) -> set[str]:
    """Those that are not the same on all ranks: in the rows of their `patches`, or else in any."""
    hashes = {}
    for name, tensor in tensors.items():
        digest = xxhash.xxh3_64(str(Spec.of(tensor)).encode())
        for chunk in _chunks(tensor, patches.get(name)):
            digest.update(raw_bytes(chunk))
        hashes[name] = digest.hexdigest()
    return differing_names(meeting, hashes)


def _chunks(tensor: torch.Tensor, ids: Ints | None) -> Iterable[torch.Tensor]:
    """Those rows, or all, in parts that bound the copy."""
    if not (tensor.dim() and tensor.numel()):
        return [tensor]
    rows = max(1, _CHUNK_BYTES * len(tensor) // tensor.nbytes)
    if ids is None:
        return tensor.split(rows)
    own = torch.from_numpy(ids[ids < len(tensor)]).to(tensor.device)
    return (tensor.index_select(0, some) for some in own.split(rows))


def differing_names(meeting: Meeting, hashes: dict[str, str]) -> set[str]:
    """Those whose hash is not the same on all ranks. Mostly, only a summary travels."""

    def compare(reports: list[dict[str, str]]) -> list[str]:
        names = set().union(*reports)
        return [name for name in names if len({report.get(name) for report in reports}) > 1]

    summary = xxhash.xxh3_64_hexdigest(json.dumps(hashes, sort_keys=True).encode())
    if meeting.agree(summary, lambda summaries: len(set(summaries)) == 1):
        return set()
    return set(meeting.agree(hashes, compare))
