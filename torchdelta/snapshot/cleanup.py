"""Deleting after a commit, on a thread of its own, since that can take longer than writing."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress

from torchdelta import interrupts
from torchdelta.config import CONFIG
from torchdelta.errors import describe
from torchdelta.storage.finite import way_back
from torchdelta.storage.log import COMPACT, ROLLBACK, VersionLog, has_label
from torchdelta.storage.manifest import MODEL, Manifest
from torchdelta.storage.retention import Retention

logger = logging.getLogger("torchdelta")


class Cleanup:
    """One pass serves all the commits that came while the last was running.

    Later commits need nothing that a pass deletes, since they build on the last that it knew.
    """

    def __init__(self, log: VersionLog, token: str, keep: int | None) -> None:
        self._log, self._token, self._keep = log, token, keep
        self._retention, self._changed = Retention(log), threading.Condition()
        self._commits: list[tuple[Manifest, int | None]] = []
        self._is_running = self._has_named_step = False
        self._non_finite = frozenset[str]()
        self._thread: threading.Thread | None = None

    def after(self, committed: Manifest, copying: int | None, timeout: float) -> None:
        """`copying` is the version after which a copy for a new base began, if one is under way."""
        with self._changed:
            self._commits.append((committed, copying))
            if not self._is_running:
                thread = threading.Thread(target=self._run, name="torchdelta-cleanup", daemon=False)
                with suppress(RuntimeError):  # No thread starts while the interpreter exits.
                    thread.start()
                    self._thread, self._is_running = thread, True
            else:
                self._changed.wait_for(lambda: len(self._commits) < CONFIG.cleanup_backlog, timeout)

    def finish(self, timeout: float) -> bool:
        """Whether it did in time."""
        if thread := self._thread:
            interrupts.join(thread, timeout)
        return not self._is_running

    def _run(self) -> None:
        while commits := self._take():
            try:
                self._clean_up(commits)
            except Exception as error:
                logger.warning("Old files in %s were not deleted: %s", self._log, describe(error))

    def _take(self) -> list[tuple[Manifest, int | None]]:
        with self._changed:
            commits, self._commits = self._commits, []
            self._is_running = bool(commits)
            self._changed.notify_all()
        return commits

    def _clean_up(self, commits: list[tuple[Manifest, int | None]]) -> None:
        for manifest, _ in commits:
            number, id = manifest.key
            # What a crashed writer left under this number can no longer be committed.
            others = {path for path in self._log.our_files(number) if id not in path}
            if others and not manifest.parent:  # A first copy is older than its version's id.
                root = self._log.manifest(number)
                others -= {file.path for file in self._log.files(root, root.base_parts or ())}
            is_kept = {p for p in others if has_label(p, COMPACT) or has_label(p, ROLLBACK)}
            self._log.remove(number, list(others - is_kept))
            self._watch_divergence(manifest)
        if self._keep is not None:
            head, copying = commits[-1]
            garbage = self._retention.find(self._keep, head=head.number, copying=copying)
            if garbage.files:
                self._log.check_token(self._token)  # Another may have gone back to one of them.
            self._retention.delete(garbage)  # If a pin came first, the next pass allows for it.

    def _watch_divergence(self, manifest: Manifest) -> None:
        """Warns when parameters turn NaN, but not again while that only spreads."""
        earlier, self._non_finite = self._non_finite, manifest.non_finite or frozenset()
        self._has_named_step &= self._non_finite >= earlier
        if self._has_named_step or not (new := self._non_finite - earlier):
            return
        good = way_back(self._log, manifest)
        self._has_named_step = good is not None
        advice = good and (
            f" Step {good.step} is the last finite one, and is kept: to go back to it, pass "
            f"`step={good.step}` to `restore`."
        )
        logger.warning(
            "Step %d in %s has NaN or infinite weights, in %r.%s",
            *(manifest.step, self._log, min(new).removeprefix(MODEL), advice or ""),
        )
