"""Checking that blocks make up a tensor exactly. A gap would be read as whatever memory held."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from torchdelta.storage.manifest import ChunkMetadata, File, Manifest

_MOST_CUT_DIMENSIONS = 4


def not_covered(version: Manifest, files: Iterable[File], names: Iterable[str]) -> list[str]:
    """Those of the tensors whose blocks in `files` leave a gap, or overlap."""
    blocks: dict[str, list[ChunkMetadata]] = {
        name: [] for name in names if name not in version.keyed
    }
    for piece in (piece for file in files for piece in file.pieces):
        if piece.tensor in blocks and not piece.ids and all(piece.shape):
            blocks[piece.tensor].append(piece)
    return [name for name in blocks if not _tile(blocks[name], version.tensors[name].shape)]


def _tile(blocks: Sequence[ChunkMetadata], shape: tuple[int, ...]) -> bool:
    if not all(shape):
        return not blocks
    cut = [d for d, n in enumerate(shape) if any(b.offset[d] or b.shape[d] != n for b in blocks)]
    if len(cut) > _MOST_CUT_DIMENSIONS:
        return False
    # Count each block's corners with alternating signs. Those inside a true tiling cancel out,
    # and leave the corners of the whole; a gap or an overlap leaves its own.
    corners: Counter[tuple[int, ...]] = Counter()
    whole = ChunkMetadata("", (0,) * len(shape), shape)
    for ends in itertools.product((0, 1), repeat=len(cut)):
        sign = math.prod(1 - 2 * end for end in ends)
        for block in (*blocks, whole):
            corner = tuple(
                block.offset[d] + block.shape[d] * e for d, e in zip(cut, ends, strict=True)
            )
            corners[corner] += -sign if block is whole else sign
    return not any(corners.values())
