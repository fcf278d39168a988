"""One writer's sequence of versions. `SnapshotEngine.save` shows a version from plan to commit."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from torchdelta.coordination.coordinator import Coordinator
from torchdelta.errors import CheckpointError, Damaged, TrackingError, describe
from torchdelta.snapshot.local_plan import LocalPlanner, Policy
from torchdelta.snapshot.modules import BuiltBuffers, Modules
from torchdelta.snapshot.partition import SavePlan
from torchdelta.snapshot.planner import DONE, FAILED, Growth, RankReport, VersionPlan, plan_version
from torchdelta.snapshot.rebase import Rebase
from torchdelta.snapshot.staging import Staged, stage
from torchdelta.snapshot.state import FlatState, decode_rules, flat_state
from torchdelta.snapshot.writer import Writer
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import FORMAT, Manifest, TensorMetadata, is_of_model
from torchdelta.storage.read_plan import ReadPlan
from torchdelta.tracking.base import HOOK_CONSUMERS, Delta, ModelDeltaTracker

logger = logging.getLogger("torchdelta")

_SLOW_STORE = "Check the store, or raise the stage's `pause_timeout` or with no stage `timeout`."


class SnapshotEngine:
    """Turns the live state into versions, one in flight at a time. It knows nothing of a stage.

    Its state is the same on all ranks. `head` is the version that the next delta builds on.
    """

    def __init__(
        self, log: VersionLog, tracker: ModelDeltaTracker, policy: Policy, keep: int | None
    ) -> None:
        self.log, self.buffers = log, BuiltBuffers(tracker.model)
        self.head: Manifest | None = None
        self._tracker, self._policy, self._keep = tracker, policy, keep
        self._run = self._token = secrets.token_hex(8)
        self._consumer = f"{HOOK_CONSUMERS}{policy.purpose}/{self._run}"
        self._planner, self._buffer = LocalPlanner(log, policy), StagingBuffer()
        self._writer = Writer(log, self._token, keep, only_finite=policy.for_serving)
        self._growth, self._timeout = Growth(), 0.0
        self._next_number: int | None = None  # Known once the log is ours.
        self._may_be_taken = self._has_restored = False
        # The version being written, its rows, its chain's growth, and any copy that it ends.
        self._in_flight: tuple[Manifest, Delta, Growth, Rebase | None] | None = None
        self._rebase: Rebase | None = None
        self._lead: int | None = None  # The patches written during the last rebase.
        # It is set while rows are taken, and neither given back nor in flight. So an exception
        # that we cannot defer costs a base, and no row.
        self._needs_base = False
        self._rejoin: Callable[[], None] | None = None
        tracker.register(self._consumer)

    @property
    def is_writing(self) -> bool:
        return self._in_flight is not None

    def save(
        self,
        coordinator: Coordinator,
        step: int,
        more_state: Callable[[], Mapping[str, Any]],
        *,
        defers: bool = False,
    ) -> bool:
        """Captures a version, unless some rank `defers`. Returns whether it did.

        Collective, inside the coordinator's `together`, and once the last version is waited for.
        Training waits for one exchange and the copy. Only a run's first version, one after a
        failure, and ranks that disagree cost more. `more_state` gives what this rank stores beside
        the tracker's objects.
        """
        assert self._in_flight is None
        self._timeout, group = coordinator.pause_timeout, coordinator.group
        if defers or self._next_number is None or self._may_be_taken:
            plan = self._exchange_plan(coordinator, RankReport(defers=defers))
            return self._prepare_log(coordinator, plan) and self.save(coordinator, step, more_state)
        live, delta = self._flatten(), self._take()
        try:
            # 1. Plan. Each rank reports digests and sizes, and the leader answers all with a plan.
            share, report = self._planner.plan(group, live, delta, self.head)
            plan = self._exchange_plan(coordinator, report)
            if plan.action == "reconcile":
                self.head, is_copying = self.head if plan.has_head else None, bool(self._rebase)
                share, report = self._planner.reconcile(
                    coordinator, live, delta, self.head, is_copying=is_copying
                )
                plan = self._exchange_plan(coordinator, report)
        except BaseException:
            self._roll_back(delta)
            raise
        if plan.action != "save":
            self._roll_back(delta)
            return self._prepare_log(coordinator, plan) and self.save(coordinator, step, more_state)
        share = share if plan.growth.depth else share.as_base()
        manifest, staged = self._manifest(step, group.size, plan, share), Staged()
        try:
            # 2. Stage. Each rank copies its own share out of the model, and talks to no other.
            manifest = replace(manifest, non_finite=self._non_finite(live, share))
            is_stored = group.is_leader or not self._policy.for_serving
            state = self._own_state(live, plan, more_state()) if is_stored else None
            if self.head is None:  # This one stalls anyway, and the next has about as many rows.
                self._buffer.prepare(share.expected_patch_bytes())
            staged = stage(share, state, self._buffer)
        except BaseException:
            staged.invalidate(is_abandoned=True)  # The other ranks' writers must still hear of it.
            raise
        finally:
            # 3. Write, and 4. commit, behind training. Each rank's `Writer` stores its files, and
            # in one exchange the leader commits the root and tells all the outcome.
            self._submit(coordinator, manifest, plan, share, staged, delta)
        self._await_model(manifest, staged)
        if self.head is None:  # Until a first version is durable, there is nothing to go back to.
            self.wait()
        return True

    def wait(self) -> None:
        """Waits for the version in flight. If it failed, raises and leaves its rows dirty."""
        if self._in_flight is None:
            return
        manifest, delta, growth, ended_rebase = self._in_flight
        if (result := self._writer.wait(self._timeout)) is None:
            raise self._not_written(manifest)
        outcome, error = result
        needed_base, self._needs_base, self._in_flight = self._needs_base, True, None
        if error:
            self._tracker.abort(delta)
            self.head = None if outcome.is_orphan else self.head
            self._may_be_taken = outcome.may_exist
        else:
            self._tracker.commit(delta)
            if ended_rebase and outcome.is_rebased:
                growth = growth.since(ended_rebase.growth_at_start)
                self._lead = growth.patches
            self.head = replace(manifest, non_finite=frozenset(outcome.non_finite))
            self._growth, self._next_number = growth, manifest.number + 1
        self._needs_base = needed_base
        if error and not outcome.is_abandoned:
            raise error

    def go_on_from(self, manifest: Manifest, plan: ReadPlan) -> None:
        """Makes a version that was just restored the next one's parent."""
        self.cancel_rebase()
        self._tracker.restored()  # First, or a look at the tables would take the restore for edits.
        self.rejoin_tracker()
        self._tracker.clear(self._consumer)
        self.head, self._growth, self._needs_base = manifest, _growth_of(plan), False
        self._run, self._next_number, self._has_restored = manifest.run, None, True
        self._planner = LocalPlanner(self.log, self._policy)

    def try_to_take_over(self, coordinator: Coordinator) -> None:
        """Fences any other writer off now, and not only at the first save. Collective."""
        with suppress(CheckpointError):  # A read-only log can be restored; a save will say why not.
            self._prepare_log(coordinator, VersionPlan("prepare"))

    def finish_cleanup(self) -> None:
        """Waits for the leader's deletions. Raises CheckpointError if they go on too long."""
        if not self._writer.cleanup.finish(self._timeout):
            raise CheckpointError(
                f"Old versions are still being deleted from {self.log} after {self._timeout:g} s. "
                f"{_SLOW_STORE}"
            )

    def cancel_rebase(self) -> None:
        rebase, self._rebase = self._rebase, None
        if rebase:
            rebase.cancel(self._timeout)

    def leave_tracker(self) -> None:
        """Gives up its consumer, so that the tracker keeps no rows for a hook that is closed."""
        if not (self._rejoin or self._in_flight):
            self._rejoin = self._tracker.release(self._consumer)

    def rejoin_tracker(self) -> None:
        rejoin, self._rejoin = self._rejoin, None
        if rejoin:
            rejoin()

    def _flatten(self) -> FlatState:
        self.head = None if self._needs_base else self.head
        for_serving = self._policy.for_serving
        optimizers = None if for_serving else self._tracker.optimizers
        live = flat_state(self._tracker.model, optimizers, for_serving=for_serving)
        if self.head is None and not for_serving:
            Modules(live.model).refuse_unloadable(live.state["model"])
        return live

    def _take(self) -> Delta:
        self.rejoin_tracker()
        self._needs_base = True
        try:
            return self._tracker.take(self._consumer)
        except TrackingError:
            self._needs_base = False
            raise

    def _roll_back(self, delta: Delta) -> None:
        self._tracker.abort(delta)
        self._needs_base = False

    def _exchange_plan(self, coordinator: Coordinator, report: RankReport) -> VersionPlan:
        def decide(reports: list[Any]) -> VersionPlan:
            typed, id = msgspec.convert(reports, list[RankReport]), secrets.token_hex(8)
            return plan_version(typed, self._growth, id, has_keep=bool(self._keep), lead=self._lead)

        if self._planner.outdates_copy and not report.defers:
            self.cancel_rebase()
        report = report._replace(
            number=None if self._may_be_taken else self._next_number,
            head=self.head.id if self.head else None,
            rebase=self._rebase.state if self._rebase else None,
        )
        return msgspec.convert(coordinator.exchange(report, decide), VersionPlan)

    def _manifest(self, step: int, size: int, plan: VersionPlan, share: SavePlan) -> Manifest:
        assert self._next_number is not None
        tensors = {
            name: TensorMetadata.of(
                entry.spec,
                whole=name in share.whole,
                table=entry.tables[0] if entry.tables else None,
                codec=self._policy.codec_of(entry),
                keyed=entry.records is not None,
            )
            for name, entry in share.entries.items()
        }
        return Manifest(
            format=FORMAT,
            purpose=self._policy.purpose,
            run=self._run,
            number=self._next_number,
            id=plan.id,
            parent=self.head.key if self.head and plan.growth.depth else None,
            step=step,
            world_size=size,
            created=time.time(),
            tensors=tensors,
        )

    def _non_finite(self, live: FlatState, share: SavePlan) -> frozenset[str]:
        """The parameters with a NaN or an infinity that the writer would not find in its chunks.

        Those are the rank's own, and the patched ones that had any before, or may have had.
        """
        if self._policy.for_serving:
            return frozenset()
        earlier = self.head.non_finite if self.head else None
        patched = share.entries.keys() - share.whole
        doubtful = live.entries.keys() - share.entries.keys()
        doubtful |= patched if earlier is None else patched & earlier
        parameters = filter(is_of_model, doubtful)
        return frozenset(name for name in parameters if not live.entries[name].is_finite())

    def _own_state(
        self, live: FlatState, plan: VersionPlan, more: Mapping[str, Any]
    ) -> dict[str, Any]:
        optional = {"rules": decode_rules(plan.rules or {}), "resized": self.buffers.resized()}
        return {**live.state, **more, **{part: each for part, each in optional.items() if each}}

    def _submit(
        self,
        coordinator: Coordinator,
        manifest: Manifest,
        plan: VersionPlan,
        share: SavePlan,
        staged: Staged,
        delta: Delta,
    ) -> None:
        # A chain that cannot be read gives no base, so the next version is one by itself.
        needs_base = plan.rebase == FAILED and bool(self._rebase and self._rebase.is_from_log)
        if plan.rebase in (None, FAILED):
            self.cancel_rebase()
        if plan.starts_rebase and not staged.is_invalid:
            how = share, coordinator.group.index, plan.growth
            self._rebase = Rebase(self.log, manifest, *how, is_from_log=plan.rebases_from_log)
        rebase, ends_rebase = self._rebase, plan.rebase == DONE
        if ends_rebase:
            self._rebase = None  # Its files stay: even a commit that failed may have named them.
        channel = coordinator.channel(f"commit/{plan.id}")
        self._writer.submit(
            channel, manifest, staged, rebase, self._timeout, ends_rebase=ends_rebase
        )
        self._in_flight = manifest, delta, plan.growth, rebase if ends_rebase else None
        self._needs_base = needs_base

    def _await_model(self, manifest: Manifest, staged: Staged) -> None:
        try:
            if not staged.wait(self._timeout):
                raise self._not_written(manifest)
        except BaseException as error:
            staged.invalidate(is_abandoned=not isinstance(error, Exception))
            raise

    def _not_written(self, manifest: Manifest) -> CheckpointError:
        return CheckpointError(
            f"step {manifest.step:,} is still not written to {self.log} after {self._timeout:g} s. "
            f"{_SLOW_STORE}"
        )

    def _prepare_log(self, coordinator: Coordinator, plan: VersionPlan) -> bool:
        """If the plan says so: takes the log over, or after a failed commit finds a free number."""
        if plan.action != "prepare":
            return False
        self.head = self.head if plan.has_head else None
        self._next_number, has_head, joined = coordinator.on_leader(self._take_over)
        self.head, self._may_be_taken = self.head if has_head else None, False
        if joined:
            self.head, self._growth = msgspec.json.decode(joined, type=tuple[Manifest, Growth])
            self._planner.inherited = self.head.id
        return True

    def _take_over(self) -> tuple[int, bool, bytes | None]:
        """Runs on the leader: the next number, whether the head is there, and any that it joins."""
        if (number := self._next_number) is not None:
            while self.log.has(number):
                number += 1
            return number, True, None
        try:
            newest = next(self.log.newest_first(), 0)
            joined = self._join(newest) if newest and not self._has_restored else None
            head = joined[0] if joined else self.head
            self.log.take_over(self._token, newest, head.number if head else None)
            # Until now the writer before us may have been deleting old versions.
            has_head = head is not None and self.log.has(head.number)
        except CheckpointError:
            raise
        except Exception as error:  # Each file system has types of its own.
            raise CheckpointError(
                f"cannot write to {self.log}: {describe(error)}. Check the path and access."
            ) from error
        return newest + 1, has_head, msgspec.json.encode(joined) if joined and has_head else None

    def _join(self, newest: int) -> tuple[Manifest, Growth] | None:
        """Meets versions that this writer has not restored. Returns the one to build on, if any."""
        try:
            manifest = self.log.manifest(newest)
            if manifest.purpose != self._policy.purpose:
                raise CheckpointError(
                    f"{self.log} holds {manifest.purpose} versions. Give checkpoints and "
                    "publishing a directory each."
                )
            if not self._policy.joins_log:
                raise CheckpointError(
                    f"{self.log} holds another run's checkpoints, up to step {manifest.step:,}. "
                    "Call `restore` to go on from them, or choose an empty directory."
                )
            growth = _growth_of(ReadPlan(self.log, manifest, manifest.tensors))
        except Damaged as error:
            if not self._policy.joins_log:
                raise
            logger.warning("%s Publishing starts again from a base.", error)
            return None
        return replace(manifest, parts=(), base_parts=None), growth


def _growth_of(plan: ReadPlan) -> Growth:
    """For a chain that another run wrote."""
    return Growth(plan.depth, plan.patch_bytes, plan.patch_bytes)
