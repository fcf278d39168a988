"""Copying the tables for a new base while they are trained, as a database takes a fuzzy backup.

A row that the copy gets wrong is patched by a later delta, provided that every change is in one.
Comparing hashes misses a change that was undone, so such tables are copied from the log instead.
"""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from torchdelta.config import CONFIG
from torchdelta.devices import helper_thread
from torchdelta.errors import CheckpointError, describe
from torchdelta.snapshot.partition import SavePlan, WriteItem, split_into_files
from torchdelta.snapshot.planner import DONE, FAILED, RUNNING, Growth
from torchdelta.snapshot.staging import WriteRequest, copied_request, gather_records
from torchdelta.storage.blocks import merged_block, row_blocks
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import COPY, VersionLog
from torchdelta.storage.manifest import File, Manifest, Part
from torchdelta.storage.tensors import Shard, Spec, blank

logger = logging.getLogger("torchdelta")


class Rebase:
    """This rank's share of a copy. It begins once version `start` is committed, in its folder.

    The copy is no version by itself. The first that is captured after all ranks have ended theirs
    names it, beneath the deltas that were written meanwhile, and so becomes a base.
    """

    def __init__(
        self,
        log: VersionLog,
        start: Manifest,
        requests: Iterator[WriteRequest],
        rank: int,
        growth: Growth,
        *,
        is_from_log: bool = False,
    ) -> None:
        self.start, self.state, self.manifest = start.number, RUNNING, start
        self.growth_at_start, self.is_from_log = growth, is_from_log
        self._log, self._requests, self._rank = log, requests, rank
        self._copy: list[File] = []
        # For each version since: this rank's files, and the tensors that it has whole.
        self._versions: list[tuple[Sequence[File], frozenset[str]]] = []
        self._has_outcome, self._is_cancelled = threading.Event(), False
        self._thread = helper_thread(self._run, "rebase")
        self._thread.start()

    def after_write(self, manifest: Manifest, files: Sequence[File] | None) -> None:
        """Learns of this rank's files in each version from `start` on. None says that it failed."""
        if files is not None:
            self._versions.append((files, manifest.whole))
        self._has_outcome.set()

    def write_base(self, manifest: Manifest) -> tuple[Part, list[File]] | None:
        """Stores this rank's part of the files that make `manifest` a base, unless one is lost."""
        files = self._base_files(manifest)
        try:
            if lost := [file.path for file in files if not self._log.directory.exists(file.path)]:
                raise CheckpointError(f"{lost[0]} was deleted.")
            part = self._log.write_part(
                manifest, manifest.id, self._rank, "base", files, is_base=True
            )
        except CheckpointError as error:
            logger.warning("A new base for %s failed, and is retried: %s", self._log, error)
            return None
        return part, files

    def cancel(self, timeout: float) -> None:
        """Stops after the file in hand, and deletes what no manifest can name."""
        self._is_cancelled = True
        self._has_outcome.set()
        self._thread.join(timeout)
        if not self._thread.is_alive():
            self._discard()

    def _base_files(self, manifest: Manifest) -> list[File]:
        """The copy, and on top of it every patch since, for tensors not written whole meanwhile."""
        unfinished, newest_first = manifest.tensors.keys() - manifest.whole, []

        def lay(files: Sequence[File], names: set[str], *, inherited: bool) -> None:
            for file in reversed(files):
                if chunks := tuple(chunk for chunk in file.chunks if chunk.tensor in names):
                    newest_first.append(replace(file, chunks=chunks, inherited=inherited))

        for age, (files, whole) in reversed(list(enumerate(self._versions))):
            # The copy has the patches of `start` already.
            lay(files, unfinished if age else unfinished & whole, inherited=True)
            unfinished = unfinished - whole
        lay(self._copy, unfinished, inherited=False)
        return newest_first[::-1]

    def _await_start(self) -> bool:
        """Whether the copy is to be made."""
        self._has_outcome.wait()
        return bool(self._versions)

    def _write(self, request: WriteRequest) -> File:
        # Rows that are torn, or not finite for a moment, are patched by a later version.
        return request.write(self._log, self.manifest, self._rank, only_finite=False)

    def _run(self) -> None:
        try:
            is_wanted = self._await_start()
            # At the interpreter's exit the main thread has ended, and waits for this one.
            while is_wanted and not self._is_cancelled and threading.main_thread().is_alive():
                if (request := next(self._requests, None)) is None:
                    self.state = DONE
                    return
                self._copy.append(self._write(request))
                del request  # So that its buffer serves the next.
        except Exception as error:
            logger.warning(
                "A new base for %s failed, and is retried: %s", self._log, describe(error)
            )
        finally:
            self._requests = iter(())
        self._discard()
        self.state = FAILED

    def _discard(self) -> None:
        with suppress(Exception):  # `gc` finds what is left.
            own = f"/{self.manifest.id}-rank{self._rank}-{COPY}"
            # Not the folder: after a failed write, another rank may be retrying in it.
            self._log.directory.remove([p for p in self._log.our_files(self.start) if own in p])


def from_tables(items: Sequence[WriteItem]) -> Iterator[WriteRequest]:
    """The rows of those items, a file at a time, each as they are when it is asked for."""
    buffer, nbytes = StagingBuffer(), min(CONFIG.copy_bytes, CONFIG.file_bytes)
    for number, some in enumerate(split_into_files(items, nbytes)):
        yield copied_request(f"{COPY}{number}", some, buffer)


def from_keyed_tables(plan: SavePlan) -> Iterator[WriteRequest]:
    """All records of those that get patches, as they are now."""
    return itertools.chain(
        *(
            gather_records(f"{COPY}_keyed{index}", name, entry, None)
            for index, (name, entry, ids) in enumerate(plan.keyed)
            if ids is not None
        )
    )


def from_log(
    log: VersionLog, start: Manifest, items: Sequence[WriteItem]
) -> Iterator[WriteRequest]:
    """The rows of those items, put together from the chain of `start`, as they are stored."""
    blocks: dict[str, list[Shard]] = {}
    for item in items:
        for name, (_, (first_row, *columns)) in item.shards.items():
            dtype, (_, *rest) = start.specs[name]
            rows = int(first_row) + item.start, int(first_row) + item.stop
            # Whole rows, by the rank that has their first column.
            for first, stop in () if any(columns) else row_blocks(start.specs[name], *rows):
                block = blank(Spec(dtype, (stop - first, *rest)), "meta")
                blocks.setdefault(name, []).append(Shard(block, (first, *[0] * len(rest))))
    if not blocks:
        return
    manifest = log.manifest(start.number)
    chain = Chain(log, manifest, wanted=blocks.__contains__, pinned=False, checked=False)
    chain.check(blocks)
    chunks = (
        chunk
        for name, shards in blocks.items()
        for block, corner in shards
        for chunk in merged_block(chain, name, corner[0], corner[0] + len(block))
    )
    for number, chunk in enumerate(chunks):
        yield WriteRequest(
            f"{COPY}_merged{number}", chunk.entries(), (chunk.metadata,), is_encoded=True
        )
