"""Files of the tables whose rows go by raw id and live outside the state dict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from torchdelta.arrays import Ints
from torchdelta.snapshot import shares
from torchdelta.snapshot.drafts import WriteRequest
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.manifest import ChunkMetadata
from torchdelta.tables.base import Records


def record_bytes(entry: TensorEntry) -> int:
    return 8 + entry.spec.shape[1] * entry.spec.dtype.itemsize


def gather_records(
    label: str, name: str, entry: TensorEntry, ids: Ints | None
) -> Iterator[WriteRequest]:
    """Those rows, or all, as they are now, however late the drafts are asked for."""
    assert entry.records is not None
    chunks = entry.records.snapshot(None if ids is None else torch.from_numpy(ids))
    return _drafts(label, name, entry, chunks)


def _drafts(
    label: str, name: str, entry: TensorEntry, chunks: Iterable[Records]
) -> Iterator[WriteRequest]:
    # A quarter of a file's usual size, because joining the chunks doubles them.
    most_rows = max(1, shares.FILE_BYTES // 4 // record_bytes(entry))
    share = entry.records.share if entry.records else None
    for number, group in enumerate(_groups(chunks, most_rows)):
        ids = torch.cat([ids for ids, _ in group])
        records = torch.cat([records[:, : entry.spec.shape[1]] for _, records in group])
        piece = ChunkMetadata(name, (0, 0), tuple(records.shape), "ids", share=share)
        yield WriteRequest(f"{label}_{number}", {"ids": ids, name: records}, (piece,))


def _groups(chunks: Iterable[Records], most_rows: int) -> Iterator[list[Records]]:
    group, rows = [], 0
    for chunk in chunks:
        group.append(chunk)
        if (rows := rows + len(chunk[0])) >= most_rows:
            yield group
            group, rows = [], 0
    if rows:
        yield group
