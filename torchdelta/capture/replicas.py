"""Finding out what the ranks have in common, so that it is written once."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
import torch
import xxhash

from torchdelta.arrays import Ints, sorted_unique
from torchdelta.pipeline.meeting import Meeting
from torchdelta.storage.tensors import Spec, raw_bytes

_SAMPLE_ROWS = 64
_CHUNK_BYTES = 64 << 20


def dirty_on_any_rank(meeting: Meeting, dirty: Mapping[str, Ints]) -> dict[str, Ints]:
    """Each table's union of rows. One that some rank leaves out, as all dirty, is left out."""
    if meeting.team.size == 1:
        return dict(dirty)
    # After a step under DDP the ranks mostly have the same rows, and then no ids need travel.
    differing = _differing(
        meeting, {name: xxhash.xxh3_64_hexdigest(i.data) for name, i in dirty.items()}
    )
    united = {name: ids for name, ids in dirty.items() if name not in differing}
    if differing:
        own = safetensors.numpy.save({name: dirty[name] for name in differing & dirty.keys()})
        united.update(safetensors.numpy.load(meeting.agree(own, _unite)))
    return united


def unequal_tensors(
    meeting: Meeting, tensors: Mapping[str, torch.Tensor], patches: Mapping[str, Ints]
) -> set[str]:
    """Those that are not the same on all ranks. One that has `patches` is judged by a sample."""
    hashes = {}
    for name, tensor in tensors.items():
        digest = xxhash.xxh3_64(str(Spec.of(tensor)).encode())
        part = _sample(tensor, patches[name]) if name in patches else tensor
        chunks = part.nbytes // _CHUNK_BYTES + 1  # Bounds the copy from an accelerator.
        for chunk in part.chunk(chunks) if chunks > 1 else [part]:
            digest.update(raw_bytes(chunk))
        hashes[name] = digest.hexdigest()
    return _differing(meeting, hashes)


def _sample(tensor: torch.Tensor, ids: Ints) -> torch.Tensor:
    ids = ids[:: len(ids) // _SAMPLE_ROWS + 1]
    return tensor.index_select(0, torch.from_numpy(ids[ids < len(tensor)]).to(tensor.device))


def _differing(meeting: Meeting, hashes: dict[str, str]) -> set[str]:
    def compare(reports: list[dict[str, str]]) -> list[str]:
        names = set().union(*reports)
        return [name for name in names if len({report.get(name) for report in reports}) > 1]

    summary = xxhash.xxh3_64_hexdigest(json.dumps(hashes, sort_keys=True).encode())
    if meeting.agree(summary, lambda summaries: len(set(summaries)) == 1):
        return set()
    return set(meeting.agree(hashes, compare))


def _unite(reports: list[bytes]) -> bytes:
    ranks = [safetensors.numpy.load(report) for report in reports]
    names = set(ranks[0]).intersection(*ranks)
    return safetensors.numpy.save(
        {name: sorted_unique([np.asarray(rank[name]) for rank in ranks]) for name in names}
    )
