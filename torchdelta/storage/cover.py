"""Checking that blocks make up a tensor exactly. A gap would be read as whatever memory held.

Each dimension's positions get random numbers, and a block's measure is the product of their
differences between its faces. Like a volume, it adds up over a tiling; unlike one, it is all but
never matched by blocks that overlap here and leave a gap there. So ranks can send sums, not blocks.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import xxhash

from torchdelta.storage.manifest import ChunkMetadata, File, Manifest
from torchdelta.storage.tensors import Shard

PRIME = (1 << 61) - 1

Box = list[tuple[int, int]]
"""For each dimension: the first position, and the one after the last."""


def not_covered(
    version: Manifest,
    files: Iterable[File],
    names: Iterable[str],
    shards: Mapping[str, Sequence[Shard]] | None = None,
) -> list[str]:
    """The tensors whose blocks in `files` overlap or leave a gap: in `shards`, or else anywhere."""
    faulty = []
    for name, blocks in _blocks(files, set(names) - version.keyed).items():
        boxes = [_whole(version.tensors[name].shape)]
        if shards and name in shards:
            boxes = [_box(shard.corner, shard.tensor.shape) for shard in shards[name]]
        if any(_sum(blocks, box) != _measure(box) for box in boxes):
            faulty.append(name)
    return faulty


def measures(files: Iterable[File], names: Iterable[str]) -> dict[str, int]:
    """Of each tensor's blocks in `files`. Modulo PRIME, all ranks' add up to `measure_of` it."""
    return {
        name: sum(_measure(_box(block.offset, block.shape)) for block in blocks) % PRIME
        for name, blocks in _blocks(files, names).items()
    }


def measure_of(shape: Sequence[int]) -> int:
    return _measure(_whole(shape))


def _blocks(files: Iterable[File], names: Iterable[str]) -> dict[str, list[ChunkMetadata]]:
    blocks: dict[str, list[ChunkMetadata]] = {name: [] for name in names}
    for file in files if blocks else ():
        for chunk in file.chunks:
            if chunk.tensor in blocks and not chunk.ids:
                blocks[chunk.tensor].append(chunk)
    return blocks


def _sum(blocks: Iterable[ChunkMetadata], within: Box) -> int:
    total = 0
    for block in blocks:
        ranges = zip(_box(block.offset, block.shape), within, strict=True)
        total += _measure([(max(a, first), min(b, stop)) for (a, b), (first, stop) in ranges])
    return total % PRIME


def _measure(box: Box) -> int:
    product = 1
    for dimension, (first, stop) in enumerate(box):
        ends = [xxhash.xxh3_64_intdigest(b"%d" % at, dimension) for at in (first, max(first, stop))]
        product = product * (ends[1] - ends[0]) % PRIME
    return product


def _box(corner: Sequence[int], shape: Sequence[int]) -> Box:
    return [(first, first + size) for first, size in zip(corner, shape, strict=True)]


def _whole(shape: Sequence[int]) -> Box:
    return [(0, size) for size in shape]
