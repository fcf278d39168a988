"""Writing one version behind training, and committing it once every rank's files are durable."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torchdelta.capture.gather import Draft
from torchdelta.comm import Channel, Decide
from torchdelta.errors import CheckpointError, PeerFailedError, describe, name_ranks
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import File, Manifest

logger = logging.getLogger("torchdelta")


class Write:
    """A version in flight, on a thread and a channel of its own. It ends alike on all ranks.

    `manifest` lacks its id and files, and its number is the lowest that may be free.
    """

    def __init__(
        self,
        log: VersionLog,
        channel: Channel,
        manifest: Manifest,
        drafts: Sequence[Draft],
        *,
        writer: str,
        keep: int | None,
        timeout: float,
    ) -> None:
        self.manifest = manifest
        self.error: BaseException | None = None
        self._log, self._channel, self._drafts = log, channel, drafts
        self._writer, self._keep, self._timeout = writer, keep, timeout
        # Not a daemon: a program that ends without `wait()` still gets its last version.
        self._thread = threading.Thread(target=self._run, name="torchdelta-write", daemon=False)
        self._thread.start()

    def join(self) -> None:
        self._thread.join(self._timeout)
        if self._thread.is_alive():
            raise CheckpointError(
                f"step {self.manifest.step:,} is still not written to {self._log} after "
                f"{self._timeout:g} s. Check the store, or raise the stage's `pause_timeout`."
            )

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
                self._tidy()
        finally:
            self._drafts = ()

    def _write_and_commit(self) -> None:
        number, id, trouble = self._exchange("naming a version", None, self._name)
        if trouble:
            raise CheckpointError(trouble)
        self.manifest = replace(self.manifest, number=number, id=id)
        files, cause = [], None
        try:
            files = [self._write(draft).to_json() for draft in self._drafts]
        except Exception as error:
            cause = error
        report = {"files": files, "error": cause and describe(cause)}
        if trouble := self._exchange("committing a version", report, self._commit):
            raise CheckpointError(trouble) from cause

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

    def _write(self, draft: Draft) -> File:
        index, manifest = self._channel.team.index, self.manifest
        file = self._log.write(manifest.number, manifest.id, index, draft.label, draft.entries)
        return replace(file, pieces=draft.pieces, state_of=index if draft.is_state else None)

    def _commit(self, reports: list[dict[str, Any]]) -> str | None:
        """Runs on the hub. Returns what went wrong, if anything."""
        by_rank = dict(zip(self._channel.team.ranks, reports, strict=True))
        try:
            if failed := [rank for rank, report in by_rank.items() if report["error"]]:
                raise CheckpointError(f"{name_ranks(failed)} met {by_rank[failed[0]]['error']}.")
            files = {rank: list(map(File.from_json, r["files"])) for rank, r in by_rank.items()}
            exists = self._log.directory.exists
            if unseen := [rank for rank, own in files.items() if own and not exists(own[0].path)]:
                raise CheckpointError(
                    f"the files of {name_ranks(unseen)} are not there. Every rank must be given "
                    "the same directory, on storage that they share."
                )
            everything = tuple(file for own in files.values() for file in own)
            self._log.commit(replace(self.manifest, files=everything), self._writer)
        except Exception as error:
            with suppress(Exception):  # The store may be down, and the first error says why.
                self._discard_unless_committed()
            return _sentence(error)
        return None

    def _discard_unless_committed(self) -> None:
        number, id = self.manifest.number, self.manifest.id
        if not (self._log.has(number) and self._log.manifest(number).id == id):
            self._log.discard(number, lambda attempt: attempt == id)

    def _tidy(self) -> None:
        try:
            # What a crashed writer left under this number can no longer be committed.
            self._log.discard(self.manifest.number, lambda attempt: attempt != self.manifest.id)
            if self._keep is not None:
                self._log.retain(self._keep)
        except Exception as error:
            logger.warning("Old files in %s were not deleted: %s", self._log, describe(error))


def _sentence(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{describe(error)}."
