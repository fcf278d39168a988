"""Reading a version a block of rows at a time, for a model that may not fit in memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from msgspec.structs import replace

from torchdelta.arrays import Ints, no_ints, sorted_unique
from torchdelta.config import CONFIG
from torchdelta.storage.chain import GREATEST_ID, LEAST_ID, Chain
from torchdelta.storage.chunks import Chunk
from torchdelta.storage.codecs import LOSSLESS, Parts
from torchdelta.storage.manifest import ChunkMetadata
from torchdelta.storage.tensors import Spec, blank


def row_blocks(spec: Spec, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
    """Ranges of rows that are small enough to read at once. A scalar counts as one row."""
    rows = spec.shape[0] if spec.shape else 1
    stop = rows if stop is None else stop
    step = max(1, CONFIG.block_bytes * rows // max(1, spec.nbytes))
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def blocks_of(chain: Chain, name: str, *others: Chain) -> Iterator[tuple[int, int]]:
    """Ranges of rows, or of raw ids, that are small enough to read at once from all chains."""
    spec = chain.specs[name]
    if name not in chain.manifest.keyed:
        return row_blocks(spec)
    chains, rows = (chain, *others), CONFIG.block_bytes // (8 + spec.shape[1] * spec.dtype.itemsize)
    count = sum(p.tensor == name for c in chains for f in c.files for p in f.chunks) or 1
    # Between `count` marks there are at most twice `count` strides of ids.
    stride = max(1, rows // (2 * count))
    marks = [
        chunk.ids[::stride].numpy().copy()
        for each in chains
        for chunk in each.chunks(name)
        if chunk.ids is not None
    ]
    starts = np.sort(np.concatenate([no_ints(), *marks]))[count::count].tolist()
    starts = sorted({LEAST_ID, *starts})
    return zip(starts, [*starts[1:], GREATEST_ID + 1], strict=True)


def read_block(chain: Chain, name: str, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and values of the rows in one of `blocks_of`. A scalar counts as row 0."""
    dtype, shape = chain.specs[name]
    if name in chain.manifest.keyed:
        ids, parts = _newest_records(chain, name, start, stop)
        return ids, chain.manifest.codec(name).decode(parts, dtype)
    block = blank(Spec(dtype, shape and (stop - start, *shape[1:])))
    for chunk in chain.chunks(name, start, stop):
        chunk.copy_into(block, (start, *[0] * (len(shape) - 1)))
    return torch.arange(start, stop, device="cpu"), block


def read_rows(chain: Chain, name: str, ids: Ints) -> torch.Tensor:
    """The values of those sorted rows, all of which the chain must have."""
    dtype, shape = chain.specs[name]
    rows = blank(Spec(dtype, (len(ids), *shape[1:])))
    for chunk in _chunks_of_rows(chain, name, ids):
        chunk.copy_into(rows, [0] * len(shape))
    return rows


def patched_rows(chain: Chain, name: str) -> Ints:
    """The rows, or the raw ids, of which it has a patch."""
    ids = no_ints()
    parts: list[Ints] = []
    for chunk in chain.chunks(name):
        parts += [] if chunk.ids is None else [chunk.ids.numpy().copy()]
        if sum(map(len, parts)) > len(ids) + CONFIG.block_bytes // 8:
            ids, parts = sorted_unique([ids, *parts]), []
    return sorted_unique([ids, *parts])


def in_blocks(spec: Spec, ids: Ints) -> list[Ints]:
    """The ids, as many at a time as are small enough to read at once."""
    step = max(1, CONFIG.block_bytes // (8 + Spec(spec.dtype, spec.shape[1:]).nbytes))
    return [ids[start : start + step] for start in range(0, len(ids), step)]


def merged_block(chain: Chain, name: str, start: int, stop: int) -> Iterator[Chunk]:
    """One of `blocks_of` as it is stored, since encoding it again could change it."""
    shape, codec = chain.specs[name].shape, chain.manifest.codec(name)
    if name in chain.manifest.keyed:
        ids, parts = _newest_records(chain, name, start, stop)
        yield Chunk(ChunkMetadata(name, (0, 0), (len(ids), *shape[1:]), "ids"), ids, parts, codec)
    elif not chain.manifest.tensors[name].codec:
        _, block = read_block(chain, name, start, stop)
        metadata = ChunkMetadata(
            name, shape and (start, *[0] * (len(shape) - 1)), tuple(block.shape)
        )
        yield Chunk(metadata, None, {"": block}, codec)
    else:
        yield from _strips(chain, name, start, stop, lambda: chain.chunks(name, start, stop))


def merged_rows(chain: Chain, name: str, ids: Ints) -> Iterator[Chunk]:
    """The same for those sorted rows, as patches."""
    if chain.manifest.tensors[name].codec:
        chunks = _strips(chain, name, 0, len(ids), lambda: _chunks_of_rows(chain, name, ids))
    else:
        rows = read_rows(chain, name, ids)
        metadata = ChunkMetadata(name, (0,) * rows.dim(), tuple(rows.shape))
        chunks = iter([Chunk(metadata, None, {"": rows}, LOSSLESS)])
    for metadata, _, parts, codec in chunks:
        yield Chunk(replace(metadata, ids="ids"), torch.from_numpy(ids), parts, codec)


def _strips(
    chain: Chain, name: str, start: int, stop: int, chunks: Callable[[], Iterable[Chunk]]
) -> Iterator[Chunk]:
    """Shards of a row's columns were encoded apart, so they stay apart."""
    (dtype, shape), codec = chain.specs[name], chain.manifest.codec(name)
    listed = (p for file in chain.files for p in file.chunks if p.tensor == name)
    for left, right in itertools.pairwise(sorted({shape[1], *(p.offset[1] for p in listed)})):
        metadata = ChunkMetadata(name, (start, left), (stop - start, right - left))
        layout = codec.layout(Spec(dtype, metadata.shape))
        strip = Chunk(metadata, None, {s: blank(spec) for s, spec in layout.items()}, codec)
        for chunk in chunks():
            chunk.copy_encoded_into(strip)
        yield strip


def _chunks_of_rows(chain: Chain, name: str, ids: Ints) -> Iterator[Chunk]:
    """What each chunk has of those rows, as a patch of their places among them."""
    for chunk in chain.chunks(name, int(ids[0]), int(ids[-1]) + 1) if len(ids) else ():
        if chunk.ids is None:
            places = np.arange(*ids.searchsorted(chunk.metadata.rows))
            own = ids[places] - chunk.metadata.offset[0]
        else:
            places = ids.searchsorted(chunk.ids.numpy()).clip(max=len(ids) - 1)
            own = np.flatnonzero(ids[places] == chunk.ids.numpy())
            places = places[own]
        parts = {s: part.index_select(0, torch.from_numpy(own)) for s, part in chunk.parts.items()}
        _, *columns = chunk.metadata.offset
        metadata = ChunkMetadata(name, (0, *columns), (len(own), *chunk.metadata.shape[1:]), "ids")
        yield Chunk(metadata, torch.from_numpy(places), parts, chunk.codec)


def _newest_records(chain: Chain, name: str, start: int, stop: int) -> tuple[torch.Tensor, Parts]:
    layout = chain.manifest.codec(name).layout(chain.specs[name])
    empty: Parts = {suffix: blank(spec) for suffix, spec in layout.items()}
    found = [(torch.empty(0, dtype=torch.int64, device="cpu"), empty)]
    for chunk in chain.chunks(name, start, stop):
        assert chunk.ids is not None
        some = chunk.between(start, stop - 1)
        found.insert(0, (chunk.ids[some], chunk.rows(some)))
    ids, newest = np.unique(torch.cat([ids for ids, _ in found]).numpy(), return_index=True)
    parts = {suffix: torch.cat([p[suffix] for _, p in found])[newest] for suffix in empty}
    return torch.from_numpy(ids), parts
