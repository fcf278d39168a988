"""Making a stored delta a base, without changing what it restores or the versions built on it."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace

from torchdelta.errors import Damaged, Unreachable
from torchdelta.storage.blocks import blocks_of, merged_block
from torchdelta.storage.chain import Chain
from torchdelta.storage.chunks import Chunk
from torchdelta.storage.log import COMPACT, VersionLog, manifest_name, readable
from torchdelta.storage.manifest import File, Manifest


def needs_compacting(manifest: Manifest) -> bool:
    """A streamed base keeps its foundation: by that, retention knows that its copy is finished."""
    return manifest.kind == "delta"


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
    number, attempt = manifest.number, secrets.token_hex(8)
    files: list[File] = []
    written = 0

    def discard() -> None:
        log.remove(number, [path for path in log.our_files(number) if attempt in path])

    try:
        for layer in _merged_layers(log, manifest):
            file = log.write(number, attempt, 0, f"{COMPACT}{len(files)}", layer.entries())
            files.append(replace(file, pieces=(layer.piece,)))
            progress(written := written + file.nbytes)
        compacted = replace(manifest, foundation=tuple(files))
        content = readable(compacted)
        _check_still_there(log, compacted)
    except Unreachable:
        raise  # `gc` finds what is left.
    except BaseException as error:
        discard()
        if isinstance(error, Exception) and not log.has(number):
            raise _deleted(log, number) from error
        raise
    try:
        try:
            log.directory.commit(manifest_name(number), content, replace=True)
        except FileNotFoundError as error:  # Its temporary file, or the folder.
            raise _deleted(log, number) from error
        _check_still_there(log, compacted)
    except Damaged:
        log.directory.remove([manifest_name(number)])  # We brought back what was being deleted.
        discard()
        raise
    return written


def _merged_layers(log: VersionLog, manifest: Manifest) -> Iterator[Chunk]:
    chain = Chain(log, manifest, wanted=lambda name: name not in manifest.whole, pinned=False)
    for name in chain.specs:
        for block in blocks_of(chain, name):
            yield from merged_block(chain, name, *block)


def _check_still_there(log: VersionLog, manifest: Manifest) -> None:
    paths = [manifest_name(manifest.number), *(file.path for file in manifest.all_files)]
    if set(paths) - log.has_files(paths):
        raise _deleted(log, manifest.number)


def _deleted(log: VersionLog, number: int) -> Damaged:
    return Damaged(
        f"version {number} was deleted from {log} during its compaction. Compact a newer one."
    )
