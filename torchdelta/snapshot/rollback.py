"""The rows that take replicas back to an earlier version.

Its own files would have to be read whole to be checked. So whoever pins it does that once, and
writes the rows that differ for all replicas to read.
"""

from __future__ import annotations

import secrets
from contextlib import suppress

from msgspec.structs import replace

from torchdelta.arrays import Ints, no_ints, sorted_unique
from torchdelta.errors import Unusable
from torchdelta.storage.blocks import (
    in_blocks,
    merged_rows,
    patched_rows,
    read_block,
    row_blocks,
)
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import ROLLBACK, VersionLog
from torchdelta.storage.manifest import File, Manifest, Rollback
from torchdelta.storage.read_plan import walk
from torchdelta.tracking.bits import differing_rows

_ROUNDS = 4  # The trainer goes on publishing meanwhile, and each round covers what it has added.
_LAGGING = 4  # Versions by which a replica may be behind, where those between are not all there.
_MOST_ROWS = 0.5  # Of a tensor. Past it, a replica may as well read all.


def write_rollback(log: VersionLog, target: Manifest) -> Rollback | None:
    """Checks the version, and returns None if patches would not help. Raises if it is damaged."""
    chain, attempt = Chain(log, target, pinned=False), secrets.token_hex(8)
    names = {n for n, t in target.tensors.items() if t.shape and not t.keyed}
    files, covered, newest = list[File](), set[str](), target
    with suppress(Unusable):  # Retention may delete a later version. The rounds so far hold.
        for _ in range(_ROUNDS):
            if (number := log.newest()) in (None, newest.number):
                break
            versions = _back_to(log, log.manifest(number or 0), newest)
            rows = _rows_to_send(chain, names, versions, is_compared=versions[-1].key != newest.key)
            for name, ids in rows.items():
                blocks = in_blocks(target.specs[name], ids)
                for chunk in (each for some in blocks for each in merged_rows(chain, name, some)):
                    file = log.write(
                        target.number, attempt, 0, f"{ROLLBACK}{len(files)}", chunk.entries()
                    )
                    files.append(replace(file, chunks=(chunk.metadata,)))
            names, newest = set(rows), versions[0]
            covered.update(version.id for version in versions)
    if not (covered and names):
        return None
    part = log.write_part(target, attempt, 0, ROLLBACK, files, is_base=False)
    return Rollback(part, frozenset(names), frozenset(covered))


def _back_to(log: VersionLog, newest: Manifest, earlier: Manifest) -> list[Manifest]:
    """Newest first, as far as `earlier` if they build on it, and else only a few."""
    versions = []
    with suppress(Unusable):
        for version in walk(newest, log.manifest, past_bases=True):
            versions.append(version)
            if version.number <= earlier.number:
                break
    return versions if versions[-1].key == earlier.key else versions[: _LAGGING + 1]


def _rows_to_send(
    target: Chain, names: set[str], versions: list[Manifest], *, is_compared: bool
) -> dict[str, Ints]:
    """For the tensors of which that is enough, the rows that may differ in any of the versions."""
    log, newest, oldest = target.log, versions[0], versions[-1]
    names = {name for name in names if target.manifest.stores_alike(newest, name)}
    names.difference_update(*(version.whole for version in versions[:-1]))
    rows = dict.fromkeys(names, no_ints())
    if len(versions) > 1:
        later = Chain(log, newest, wanted=names.__contains__, since=oldest.key, pinned=False)
        if not later.plan.is_short_cut:
            return {}
        rows = {name: patched_rows(later, name) for name in names}
    if is_compared:
        other = Chain(log, oldest, wanted=names.__contains__, pinned=False)
        for name, (start, stop) in ((n, b) for n in names for b in row_blocks(target.specs[n])):
            blocks = (read_block(each, name, start, stop)[1] for each in (target, other))
            rows[name] = sorted_unique([rows[name], differing_rows(*blocks) + start])
    return {n: ids for n, ids in rows.items() if len(ids) <= _MOST_ROWS * target.specs[n].shape[0]}
