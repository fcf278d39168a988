"""Copying the tables for a new base while they are trained, as a database takes a fuzzy backup.

A row that the copy gets wrong is patched by a later delta, provided that every change is in one.
Comparing hashes misses a change that was undone, so such tables are copied from the log instead.
"""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from torchdelta.comm import Team
from torchdelta.errors import describe
from torchdelta.snapshot.contents import Contents
from torchdelta.snapshot.drafts import WriteRequest
from torchdelta.snapshot.growth import Growth
from torchdelta.storage.blocks import merged_block, row_blocks
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import COPY, VersionLog
from torchdelta.storage.manifest import File
from torchdelta.storage.tensors import Shard, Spec, blank

if TYPE_CHECKING:
    from torchdelta.snapshot.writer import Write

logger = logging.getLogger("torchdelta")

FAILED, RUNNING, DONE = range(3)  # The least of all ranks' is the state of the whole.


class Rebase:
    """This rank's share of a copy. It starts once `after` is committed, and goes in its folder.

    The copy is no version by itself: see `storage.read_plan.foundation_for`.
    """

    def __init__(
        self,
        log: VersionLog,
        after: Write,
        contents: Contents,
        team: Team,
        growth: Growth,
        *,
        is_from_log: bool,
    ) -> None:
        self.state, self.growth_at_start, self.is_from_log = RUNNING, growth, is_from_log
        rows = _merged(log, after, team) if is_from_log else contents.copy_patched(COPY)
        drafts = itertools.chain(rows, contents.copy_keyed(COPY))
        self._after = after
        self.files: list[File] = []
        self._log, self._rank = log, team.index
        self._cancelled = False
        self._thread = threading.Thread(
            target=self._run, args=(drafts,), name="torchdelta-rebase", daemon=False
        )
        self._thread.start()

    @property
    def start(self) -> int:
        return self._after.manifest.number

    def cancel(self, timeout: float) -> None:
        """Stops after the file in hand, and deletes what no manifest can name."""
        self._cancelled = True
        self._thread.join(timeout)
        if not self._thread.is_alive():
            self._discard()

    def _run(self, drafts: Iterator[WriteRequest]) -> None:
        after = self._after
        try:
            after.finished.wait()
            # At the interpreter's exit the main thread has ended, and waits for this one.
            while not (after.error or self._cancelled) and threading.main_thread().is_alive():
                if (draft := next(drafts, None)) is None:
                    self.state = DONE
                    return
                # Rows that are torn, or not finite for a moment, are patched by a later version.
                file = draft.write(self._log, after.manifest, self._rank, only_finite=False)
                self.files.append(file)
        except Exception as error:
            logger.warning(
                "A new base for %s failed, and is retried: %s", self._log, describe(error)
            )
        self._discard()
        self.state = FAILED

    def _discard(self) -> None:
        with suppress(Exception):  # `gc` finds what is left.
            own = f"/{self._after.manifest.id}-rank{self._rank}-{COPY}"
            self._log.remove(self.start, [p for p in self._log.our_files(self.start) if own in p])


def _merged(log: VersionLog, after: Write, team: Team) -> Iterator[WriteRequest]:
    """This rank's share of the tensors that `after` patches, put together from its chain."""
    manifest = log.manifest(after.manifest.number)
    patched = manifest.tensors.keys() - manifest.whole - manifest.keyed
    chain = Chain(log, manifest, wanted=patched.__contains__, pinned=False, checked=False)
    blocks = [(name, *rows) for name in sorted(patched) for rows in row_blocks(chain.specs[name])]
    first, last = (len(blocks) * index // team.size for index in (team.index, team.index + 1))
    own = blocks[first:last]
    places: dict[str, list[Shard]] = {}
    for name, start, stop in own:
        dtype, (_, *rest) = chain.specs[name]
        block = blank(Spec(dtype, (stop - start, *rest)), "meta")
        places.setdefault(name, []).append(Shard(block, (start, *[0] * len(rest))))
    chain.check(lambda piece: any(map(piece.may_touch, places.get(piece.tensor, ()))))
    layers = (layer for block in own for layer in merged_block(chain, *block))
    for number, layer in enumerate(layers):
        yield WriteRequest(f"{COPY}{number}", layer.entries(), (layer.piece,), is_encoded=True)
