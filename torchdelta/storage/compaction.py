"""Making a stored delta a base, without changing what it restores or the versions built on it."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import replace

from torchdelta.errors import CheckpointError
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import VersionLog, manifest_name
from torchdelta.storage.manifest import File, Manifest, Piece
from torchdelta.storage.retention import COMPACT


def needs_compacting(manifest: Manifest) -> bool:
    """False for a version that is one copy of each tensor already."""
    if manifest.foundation is not None:
        return any(file.inherited for file in manifest.foundation)
    return not manifest.whole.issuperset(manifest.tensors)


def bytes_to_compact(manifest: Manifest) -> int:
    """Without keyed tables, whose size no manifest has."""
    return sum(
        part.nbytes
        for name, spec in manifest.tensors.items()
        if name not in manifest.whole
        for part in manifest.codec(name).layout(spec).values()
    )


def compact(log: VersionLog, manifest: Manifest, progress: Callable[[int], None]) -> int:
    """Returns the bytes written, which `progress` is told of as they grow."""
    chain = Chain(log, manifest, wanted=lambda name: name not in manifest.whole, pinned=False)
    number, attempt = manifest.number, secrets.token_hex(8)
    files: list[File] = []
    written = 0
    try:
        for name, (_, shape) in chain.specs.items():
            for start, stop in chain.blocks(name):
                ids, parts = chain.read_encoded(name, start, stop)
                entries = {name + suffix: part for suffix, part in parts.items()}
                piece = Piece(name, (start, *[0] * (len(shape) - 1)), (len(ids), *shape[1:]))
                if name in manifest.keyed:
                    entries["ids"], piece = ids, replace(piece, offset=(0, 0), ids="ids")
                file = log.write(number, attempt, 0, f"{COMPACT}{len(files)}", entries)
                files.append(replace(file, pieces=(piece,)))
                progress(written := written + file.nbytes)
        compacted = replace(manifest, foundation=tuple(files))
        _check_still_there(log, compacted)
    except BaseException:
        log.remove(number, [path for path in log.our_files(number) if attempt in path])
        raise
    log.directory.commit(manifest_name(number), compacted.to_bytes(), replace=True)
    try:
        _check_still_there(log, compacted)
    except CheckpointError:
        log.directory.remove(manifest_name(number))  # We brought back what was being deleted.
        raise
    return written


def _check_still_there(log: VersionLog, manifest: Manifest) -> None:
    paths = [manifest_name(manifest.number), *(file.path for file in manifest.all_files)]
    if not all(map(log.directory.exists, paths)):
        raise CheckpointError(
            f"version {manifest.number} was deleted from {log} while it was being compacted. "
            "Compact a newer one."
        )
