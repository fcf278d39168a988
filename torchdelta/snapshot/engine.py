"""One writer's sequence of versions."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from torchdelta.arrays import Ints
from torchdelta.comm import Channel
from torchdelta.errors import CheckpointError, TrackingError, describe
from torchdelta.pipeline.meeting import Meeting
from torchdelta.snapshot import shares
from torchdelta.snapshot.cleanup import Cleanup
from torchdelta.snapshot.contents import Contents
from torchdelta.snapshot.dirty_rows import dirty_rows
from torchdelta.snapshot.gather import gather_state
from torchdelta.snapshot.growth import PATCH_SHARE, Growth, Sizes, Tip
from torchdelta.snapshot.modules import BuiltBuffers, Modules
from torchdelta.snapshot.rebase import DONE, FAILED, Rebase
from torchdelta.snapshot.replication import Replication
from torchdelta.snapshot.state import FlatState, TensorEntry, flat_state
from torchdelta.snapshot.table_rules import share_rules
from torchdelta.snapshot.writer import Destination, Write
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest, is_of_model
from torchdelta.storage.read_plan import ReadPlan
from torchdelta.tracking import Delta, ModelDeltaTracker
from torchdelta.tracking.base import HOOK_CONSUMERS

CHECKPOINT, PUBLISH = "checkpoint", "publish"


class _InFlight(NamedTuple):
    write: Write
    delta: Delta
    growth: Growth
    rebase: Rebase | None


class Recorder:
    """Captures checkpoints, one in flight at a time. Its state is the same on all ranks."""

    purpose = CHECKPOINT

    def __init__(self, log: VersionLog, tracker: ModelDeltaTracker, keep: int | None) -> None:
        self.log, self.buffers = log, BuiltBuffers(tracker.model)
        self.tip: Tip | None = None
        self._tracker, self._run = tracker, secrets.token_hex(8)
        self._for_serving = self.purpose == PUBLISH
        cleanup = Cleanup(log, self._run, keep)
        self._to = Destination(log, self._run, keep, self._for_serving, cleanup)
        self._consumer = f"{HOOK_CONSUMERS}{self.purpose}/{self._run}"
        self._next_number: int | None = None  # Known once the log is ours.
        self._has_restored = False
        self._replication = Replication(hub_only=self._for_serving)
        self._buffer = StagingBuffer()
        self._in_flight: _InFlight | None = None
        self._rebase: Rebase | None = None
        self._lead: int | None = None  # The patches written during the last rebase.
        self._timeout = 0.0
        # Whether rows are taken, and neither given back nor in flight. If an exception that we
        # cannot defer leaves it so, they are lost, and the next version must be a base.
        self._holds_rows = False
        self._needs_base = False
        self._bring_back: Callable[[], None] | None = None
        tracker.register(self._consumer)

    @property
    def is_writing(self) -> bool:
        return self._in_flight is not None

    def capture(
        self, meeting: Meeting, channel: Channel, step: int, more: Mapping[str, Any], timeout: float
    ) -> bool:
        """Starts a version. Returns whether training must stand still until `settle`."""
        assert self._in_flight is None
        self._timeout, team = timeout, meeting.team
        if self._next_number is None:
            self._claim(meeting)
        if self._holds_rows or self._needs_base:
            self.tip = None
        self.rejoin_tracker()
        optimizers = None if self._for_serving else self._tracker.optimizers
        live = flat_state(self._tracker.model, optimizers, for_serving=self._for_serving)
        if self.tip is None and not self._for_serving:
            Modules(live.model).refuse_unloadable(live.state["model"])
        if resized := self.buffers.resized():
            more = {**more, "resized": resized}
        try:
            self._holds_rows = True
            delta = self._tracker.take(self._consumer)
        except TrackingError:
            self._holds_rows = False
            raise
        try:
            rows = dirty_rows(meeting, live, delta)
            if not self._for_serving:
                more = {**more, "rules": share_rules(meeting, live.rules)}
            entries = self._replication.common(meeting, live, self._patches(live, rows))
            rows = self._complete(meeting, entries, rows)
            contents, growth, rebase_next = self._choose_contents(meeting, entries, rows)
            drafts = contents.gather(self._buffer)
            if team.is_hub or not self._for_serving:
                drafts = chain(drafts, [gather_state({**live.state, **more}, entries)])
            non_finite = self._non_finite(live, entries, contents)
            # No rank starts to write unless all have gathered.
            copying = self._rebase.state if self._rebase else FAILED
            own = contents.borrows, bool(delta.compared), copying
            borrows, compares, progress = meeting.agree(own, _of_all_ranks)
        except BaseException:
            drafts = iter(())  # The traceback would keep their RocksDB checkpoints on disk.
            self._tracker.abort(delta)
            self._holds_rows = False
            raise
        # A chain that cannot be read gives no base, so the next version is one by itself.
        self._needs_base = progress == FAILED and bool(self._rebase and self._rebase.is_from_log)
        if progress == FAILED or not growth.depth:
            self.cancel_rebase()
        copied = self._rebase if progress == DONE else None
        manifest = self._manifest(step, team.size, entries, contents, growth)
        manifest = replace(manifest, non_finite=non_finite)
        write = Write(
            self._to, channel, manifest, drafts, self._rebase, timeout, is_copied=bool(copied)
        )
        self._in_flight, self._holds_rows = _InFlight(write, delta, growth, copied), False
        if rebase_next:
            self._rebase = Rebase(self.log, write, contents, team, growth, is_from_log=compares)
        return borrows or self.tip is None

    def settle(self, *, borrowed: bool = False) -> None:
        """Waits for the version in flight, and raises if it failed."""
        if self._in_flight is None:
            return
        write, delta, growth, rebase = self._in_flight
        try:
            write.join()
        except BaseException as error:
            if borrowed:
                write.spoil(error)
            raise
        self._in_flight, self._holds_rows = None, True
        if rebase:
            self._rebase = None  # Its files stay: even a commit that failed may have named them.
        if write.error:
            self._tracker.abort(delta)
            self.tip, self._holds_rows = None if write.is_orphan else self.tip, False
            if write.is_abandoned:
                return
            raise write.error
        self._tracker.commit(delta)
        if rebase and write.is_rebased:
            growth = growth.since(rebase.growth_at_start)._replace(depth=0)
            self._lead = growth.patches
        self.tip, self._next_number = Tip(write.manifest, growth), write.manifest.number + 1
        self._holds_rows = False

    def leave_tracker(self) -> None:
        """Gives up its consumer, so that the tracker keeps no rows for a hook that is closed."""
        if not (self._bring_back or self._in_flight):
            self._bring_back = self._tracker.release(self._consumer)

    def finish_cleanup(self) -> str | None:
        """Waits for the deletions under way. Returns what to say if they go on."""
        if self._to.cleanup.finish(self._timeout):
            return None
        return (
            f"Old versions are still being deleted from {self.log} after {self._timeout:g} s. "
            "Check the store, or raise the stage's `pause_timeout`."
        )

    def cancel_rebase(self) -> None:
        rebase, self._rebase = self._rebase, None
        if rebase and not (self._in_flight and self._in_flight.rebase):
            rebase.cancel(self._timeout)

    def go_on_from(self, meeting: Meeting, manifest: Manifest, plan: ReadPlan) -> None:
        """Makes a version that was just restored the next one's parent, and takes the log over."""
        self.cancel_rebase()
        self._tracker.restored()  # First, or a look at the tables would take the restore for edits.
        self.rejoin_tracker()
        self._tracker.clear(self._consumer)
        self._holds_rows = self._needs_base = False
        self.tip = Tip(manifest, Growth.of(plan))
        self._run, self._next_number, self._has_restored = manifest.run, None, True
        self._replication = Replication(hub_only=self._for_serving)
        with suppress(CheckpointError):  # A read-only log can be restored; a save will say why not.
            self._claim(meeting)

    def rejoin_tracker(self) -> None:
        bring_back, self._bring_back = self._bring_back, None
        if bring_back:
            bring_back()

    def _patches(self, live: FlatState, rows: Mapping[str, Ints]) -> dict[str, Ints]:
        """For each tensor whose other rows are known to be stored: the rows that changed."""
        return {name: rows[name] for name in self._patchable(live.entries, rows)}

    def _non_finite(
        self, live: FlatState, common: Mapping[str, TensorEntry], contents: Contents
    ) -> frozenset[str]:
        """The parameters with a NaN or an infinity that the writer would not find in its pieces.

        Those are the rank's own, and the patched ones that had any before, or may have had.
        """
        if self._for_serving:
            return frozenset()
        earlier = self.tip.manifest.non_finite if self.tip else None
        patched = common.keys() - contents.whole
        doubtful = live.entries.keys() - common.keys()
        doubtful |= patched if earlier is None else patched & earlier
        parameters = filter(is_of_model, doubtful)
        return frozenset(name for name in parameters if not live.entries[name].is_finite())

    def _codec(self, name: str, entry: TensorEntry) -> str | None:
        """How a tensor is stored, if not as it is."""
        return None

    def _complete(
        self, meeting: Meeting, entries: Mapping[str, TensorEntry], rows: dict[str, Ints]
    ) -> dict[str, Ints]:
        """A chance to find dirty rows that the tracker does not know."""
        return rows

    def _join(self, newest: int) -> int | None:
        """Meets versions that this writer has not restored. Returns the one to build on, if any."""
        manifest = self.log.manifest(newest)
        self._check_purpose(manifest)
        raise CheckpointError(
            f"{self.log} holds another run's checkpoints, up to step {manifest.step:,}. Call "
            "`restore` to go on from them, or choose an empty directory."
        )

    def _check_purpose(self, manifest: Manifest) -> None:
        if manifest.purpose != self.purpose:
            raise CheckpointError(
                f"{self.log} holds {manifest.purpose} versions. Give checkpoints and publishing a "
                "directory each."
            )

    def _patchable(
        self, entries: Mapping[str, TensorEntry], rows: Mapping[str, object]
    ) -> set[str]:
        if self.tip is None:
            return set()
        stored = self.tip.manifest
        return {
            name
            for name, entry in entries.items()
            if name in rows
            and (stored.tensors.get(name), stored.codecs.get(name))
            == (entry.spec, self._codec(name, entry))
        }

    def _choose_contents(
        self, meeting: Meeting, entries: Mapping[str, TensorEntry], rows: Mapping[str, Ints]
    ) -> tuple[Contents, Growth, bool]:
        """The contents, the chain's size with them, and whether a rebase should start behind it."""
        team, has_keep = meeting.team, self._to.keep is not None
        contents = Contents(entries, rows, self._patchable(entries, rows), team)
        sizes = Sizes(*meeting.agree(contents.sizes, Sizes.total))
        if self.tip is None:  # This one stalls anyway, and the next will have about as many rows.
            self._buffer.prepare(Contents(entries, rows, set(rows), team).patch_bytes)
            return contents, Growth(), False
        if not sizes.patched_tensors:
            return Contents(entries, rows, set(), team), Growth(), False
        growth = self.tip.growth.after(sizes)
        if sizes.patched_tensors > shares.FILE_BYTES * team.size:
            most = int(PATCH_SHARE * sizes.model / 2)
            lead = most if self._lead is None else min(most, self._lead + sizes.patches)
            is_due = growth.calls_for_a_base(sizes.model, has_keep=has_keep, lead=lead)
            return contents, growth, is_due and self._rebase is None
        # Small enough to gather at once.
        if growth.calls_for_a_base(sizes.model, has_keep=has_keep):
            return Contents(entries, rows, set(), team), Growth(), False
        return contents, growth, False

    def _manifest(
        self,
        step: int,
        size: int,
        entries: Mapping[str, TensorEntry],
        contents: Contents,
        growth: Growth,
    ) -> Manifest:
        assert self._next_number is not None
        return Manifest(
            purpose=self.purpose,
            run=self._run,
            number=self._next_number,
            id="",
            parent=self.tip.manifest.key if self.tip and growth.depth else None,
            step=step,
            world_size=size,
            created=time.time(),
            tensors={name: entry.spec for name, entry in entries.items()},
            whole=frozenset(contents.whole),
            keyed=frozenset(name for name, entry in entries.items() if entry.records),
            tables={name: entry.tables[0] for name, entry in entries.items() if entry.tables},
            codecs={n: codec for n, entry in entries.items() if (codec := self._codec(n, entry))},
        )

    def _claim(self, meeting: Meeting) -> int | None:
        """Takes the log over. Returns the number of the version to build on, if it is there."""

        def claim() -> tuple[int, int | None]:
            try:
                newest = next(self.log.newest_first(), 0)
                tip = self.tip.manifest.number if self.tip else None
                if newest and not self._has_restored:
                    tip = self._join(newest)
                self.log.claim(self._to.writer, newest, tip)
                # Until now the writer before us may have been deleting old versions.
                return newest, tip if tip and self.log.has(tip) else None
            except CheckpointError:
                raise
            except Exception as error:  # Each file system has types of its own.
                raise CheckpointError(
                    f"cannot write to {self.log}: {describe(error)}. Check the path and access."
                ) from error

        newest, tip = meeting.try_on_hub(claim)
        self._next_number, self.tip = newest + 1, self.tip if tip else None
        return tip


def _of_all_ranks(reports: list[tuple[bool, bool, int]]) -> tuple[bool, bool, int]:
    """Whether any rank borrows its tables or compares their rows, and the slowest copy's state."""
    borrows, compares, states = zip(*reports, strict=True)
    return any(borrows), any(compares), min(states)
