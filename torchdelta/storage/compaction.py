"""Making a stored delta a base, without changing what it restores or the versions built on it."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from torchdelta.errors import Damaged, Unreachable
from torchdelta.storage.blocks import blocks_of, merged_block
from torchdelta.storage.chain import Chain
from torchdelta.storage.chunks import Chunk
from torchdelta.storage.log import COMPACT, VersionLog, compaction_name, manifest_name
from torchdelta.storage.manifest import File, Manifest


def bytes_to_compact(manifest: Manifest) -> int:
    """Without keyed tables, whose size no manifest has."""
    return sum(
        part.nbytes
        for name, spec in manifest.specs.items()
        if name not in manifest.whole
        for part in manifest.codec(name).layout(spec).values()
    )


def compact(log: VersionLog, manifest: Manifest, progress: Callable[[int], None]) -> int:
    """Writes a delta's patched tensors whole, and then the record that names them.

    Returns the bytes written, which `progress` is told of as they grow.
    """
    number, attempt = manifest.number, secrets.token_hex(8)
    files: list[File] = []
    written, is_recorded = 0, False
    try:
        for chunk in _merged_chunks(log, manifest):
            file = log.write(number, attempt, 0, f"{COMPACT}{len(files)}", chunk.entries())
            files.append(replace(file, chunks=(chunk.metadata,)))
            progress(written := written + file.nbytes)
        part = log.write_part(manifest, attempt, 0, COMPACT, files, is_base=True)
        paths = {manifest_name(number), part.path, *(file.path for file in files)}
        _check_still_there(log, number, paths)
        is_recorded = True  # Or it may be, even if the call raises.
        log.record_compaction(manifest, part)
        _check_still_there(log, number, paths)
    except Unreachable:
        raise  # `gc` finds what is left.
    except BaseException as error:
        is_deleted = isinstance(error, Exception) and not log.has(number)
        if is_deleted or isinstance(error, Damaged) or not is_recorded:
            own = [path for path in log.our_files(number) if attempt in path]
            log.directory.remove([compaction_name(number)] if is_recorded else [])
            log.remove(number, own)
        if is_deleted:
            raise _deleted(log, number) from error
        raise
    return written


def _merged_chunks(log: VersionLog, manifest: Manifest) -> Iterator[Chunk]:
    chain = Chain(log, manifest, wanted=lambda name: name not in manifest.whole, pinned=False)
    for name in chain.specs:
        for block in blocks_of(chain, name):
            yield from merged_block(chain, name, *block)


def _check_still_there(log: VersionLog, number: int, paths: set[str]) -> None:
    if paths - log.has_files(paths):
        raise _deleted(log, number)


def _deleted(log: VersionLog, number: int) -> Damaged:
    return Damaged(
        f"version {number} was deleted from {log} during its compaction. Compact a newer one."
    )
