"""Writing one version behind training, and committing it once every rank's files are durable."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torchdelta import interrupts
from torchdelta.comm import Channel, Decide
from torchdelta.errors import CheckpointError, PeerFailedError, describe, name_ranks
from torchdelta.snapshot.cleanup import Cleanup
from torchdelta.snapshot.drafts import WriteRequest
from torchdelta.snapshot.rebase import Rebase
from torchdelta.storage.cover import not_covered
from torchdelta.storage.log import VersionLog, readable
from torchdelta.storage.manifest import File, Manifest
from torchdelta.storage.parallel import in_parallel, threads_to_copy
from torchdelta.storage.read_plan import foundation_for
from torchdelta.storage.retention import Foothold

logger = logging.getLogger("torchdelta")


@dataclass(frozen=True)
class Destination:
    """What all the writes of one hook have in common."""

    log: VersionLog
    writer: str
    keep: int | None
    only_finite: bool
    cleanup: Cleanup


class _Outcome(NamedTuple):
    trouble: str | None
    is_rebased: bool
    is_orphan: bool
    non_finite: list[str]


class Write:
    """A version in flight, on a thread and a channel of its own. It ends alike on all ranks.

    `manifest` has this rank's tensors, no id, no files, and the lowest number that may be free.
    If `rebase` `is_copied`, the version becomes a base, and `is_rebased` says that it did.
    It `is_abandoned` if an interrupt spoiled it, and then its failure is no news to the user.
    """

    def __init__(
        self,
        to: Destination,
        channel: Channel,
        manifest: Manifest,
        drafts: Iterable[WriteRequest],
        rebase: Rebase | None,
        timeout: float,
        *,
        is_copied: bool,
    ) -> None:
        self.manifest, self.finished = manifest, threading.Event()
        self.error: BaseException | None = None
        self.is_rebased = self.is_orphan = self.is_abandoned = False
        self._to, self._log, self._channel = to, to.log, channel
        self._drafts, self._rebase, self._timeout = iter(drafts), rebase, timeout
        self._copy = tuple(rebase.files) if rebase and is_copied else None
        self._spoiled = False
        # Not a daemon: a program that ends without `wait()` still gets its last version.
        self._thread = threading.Thread(target=self._run, name="torchdelta-write", daemon=False)
        self._thread.start()

    def join(self) -> None:
        if not interrupts.join(self._thread, self._timeout):
            raise CheckpointError(
                f"step {self.manifest.step:,} is still not written to {self._log} after "
                f"{self._timeout:g} s. Check the store, or raise the stage's `pause_timeout`."
            )

    def spoil(self, cause: BaseException) -> None:
        """Says that the live tensors which it may still be reading are about to change."""
        self._spoiled, self.is_abandoned = True, not isinstance(cause, Exception)

    def _run(self) -> None:
        try:
            self._write_and_commit()
        except PeerFailedError as error:
            self.error = error
        except BaseException as error:
            self.error = CheckpointError(
                f"step {self.manifest.step:,} was not written to {self._log}: {error} "
                "Its rows stay dirty, so the next version will have them."
            )
            self.error.__cause__ = error.__cause__ or error
        else:
            if self._channel.team.is_hub:
                copying = self._rebase.start if self._rebase and self._copy is None else None
                foothold = Foothold(self.manifest.number, copying)
                self._to.cleanup.after(foothold, self.manifest, self._timeout / 2)
        finally:
            self._drafts = iter(())
            self.finished.set()

    def _write_and_commit(self) -> None:
        number, id, trouble = self._exchange("naming a version", None, self._name)
        if trouble:
            raise CheckpointError(trouble)
        self.manifest = replace(self.manifest, number=number, id=id)
        files, cause = tuple[File, ...](), None
        try:
            files = self._write_files()
        except Exception as error:
            cause = error
        report = replace(self.manifest, files=files, foundation=self._copy).to_json()
        report["error"] = cause and _sentence(cause)
        outcome = _Outcome(*self._exchange("a commit", report, self._commit))
        self.is_rebased, self.is_orphan = outcome.is_rebased, outcome.is_orphan
        if outcome.trouble:
            raise CheckpointError(outcome.trouble) from cause
        self.manifest = replace(self.manifest, non_finite=frozenset(outcome.non_finite))

    def _write_files(self) -> tuple[File, ...]:
        rank, only_finite = self._channel.team.index, self._to.only_finite
        files, non_finite = [], self.manifest.non_finite or frozenset()
        # No frame may hold the iterator: a traceback would keep its RocksDB handles alive.
        while not self._spoiled and (draft := next(self._drafts, None)) is not None:
            write = partial(draft.write, self._log, self.manifest, rank, only_finite=only_finite)
            jobs = [write, set if only_finite else draft.non_finite]
            # Training waits for a base. Behind a delta it goes on, and needs its core.
            threads = 1 if self.manifest.parent else threads_to_copy(draft.nbytes)
            file, found = in_parallel(lambda job: job(), jobs, threads)
            files.append(file)
            non_finite |= found
        self.manifest = replace(self.manifest, non_finite=non_finite)
        if self._spoiled:
            raise CheckpointError("training went on while the tables were still being written.")
        return tuple(files)

    def _exchange(self, topic: str, report: Any, decide: Decide) -> Any:
        step = self.manifest.step
        return self._channel.exchange(topic, report, decide, step=step, timeout=self._timeout)

    def _name(self, _: object) -> tuple[int, str, str | None]:
        number = self.manifest.number
        try:
            while self._log.has(number):  # A commit that reported a failure may have landed.
                number += 1
        except Exception as error:
            return 0, "", _sentence(error)
        return number, secrets.token_hex(8), None

    def _commit(self, reports: list[dict[str, Any]]) -> _Outcome:
        """Runs on the hub."""
        ranks, parent, is_orphan = self._channel.team.ranks, self.manifest.parent, False
        errors = {rank: r["error"] for rank, r in zip(ranks, reports, strict=True) if r["error"]}
        try:
            if errors:
                raise CheckpointError(f"on {name_ranks(errors)}, {errors[min(errors)]}")
            manifest = self._merge(dict(zip(ranks, map(Manifest.from_json, reports), strict=True)))
            self._log.check_claim(self._to.writer)
            if is_orphan := bool(parent and not self._log.has(parent[0])):
                raise CheckpointError("the version that it builds on was deleted.")
            self._log.commit(manifest)
        except Exception as error:
            # A request to a remote store may yet land. There, the next commit clears up.
            if self._log.directory.is_local:
                with suppress(Exception):  # The first error says more.
                    self._discard_unless_committed()
            return _Outcome(_sentence(error), False, is_orphan, [])
        is_rebased = manifest.foundation is not None
        return _Outcome(None, is_rebased, False, list(manifest.non_finite or ()))

    def _merge(self, by_rank: dict[int, Manifest]) -> Manifest:
        views = by_rank.values()
        there = self._log.has_files(file.path for view in views for file in view.files)
        if unseen := [r for r, m in by_rank.items() if any(f.path not in there for f in m.files)]:
            raise CheckpointError(
                f"the files of {name_ranks(unseen)} are not there. Every rank must be given the "
                "same directory, on storage that they share."
            )
        merged = replace(
            self.manifest,
            tensors={name: spec for view in views for name, spec in view.tensors.items()},
            whole=frozenset().union(*(view.whole for view in views)),
            keyed=frozenset().union(*(view.keyed for view in views)),
            non_finite=frozenset().union(*(view.non_finite or () for view in views)),
            tables={name: table for view in views for name, table in view.tables.items()},
            codecs={name: codec for view in views for name, codec in view.codecs.items()},
            files=tuple(file for view in views for file in view.files),
        )
        if odd := not_covered(merged, merged.files, merged.whole):
            raise CheckpointError(
                f"the ranks' shards of {min(odd)} overlap or leave a gap. Give FullSync the "
                "`group` that the model is sharded over."
            )
        if self._rebase and self._copy is not None:
            copy = [file for view in views for file in view.foundation or ()]
            return self._founded(merged, copy, self._rebase.start)
        return merged

    def _founded(self, delta: Manifest, copy: list[File], start: int) -> Manifest:
        """The delta as a base, or else as it is."""
        try:
            foundation = foundation_for(self._log, delta, copy, start)
            paths = {file.path for file in foundation}
            if lost := paths - self._log.has_files(paths):
                raise CheckpointError(f"{min(lost)} was deleted.")
            readable(base := replace(delta, foundation=foundation))
        except CheckpointError as error:
            logger.warning("A new base for %s failed, and is retried: %s", self._log, error)
            return delta
        return base

    def _discard_unless_committed(self) -> None:
        number, id = self.manifest.number, self.manifest.id
        if not (self._log.has(number) and self._log.manifest(number).id == id):
            self._log.remove(number, [path for path in self._log.our_files(number) if id in path])


def _sentence(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{describe(error)}."
