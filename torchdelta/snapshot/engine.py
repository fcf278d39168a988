"""One writer's sequence of versions. `SnapshotEngine.save` shows a version from plan to commit."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from torchdelta import devices
from torchdelta.coordination.coordinator import Coordinator, Peers
from torchdelta.coordination.rendezvous import Group
from torchdelta.errors import CheckpointError, TrackingError
from torchdelta.snapshot.budget import Budget
from torchdelta.snapshot.capture import Capture
from torchdelta.snapshot.costs import Costs
from torchdelta.snapshot.first_base import FirstBase, entries_to_copy, is_worth_copying
from torchdelta.snapshot.gather import Gather
from torchdelta.snapshot.local_plan import LocalPlanner, Policy
from torchdelta.snapshot.modules import BuiltBuffers, Modules
from torchdelta.snapshot.partition import SavePlan, WriteItem
from torchdelta.snapshot.planner import DONE, FAILED, Growth, RankReport, VersionPlan, plan_version
from torchdelta.snapshot.quota import RowQuota
from torchdelta.snapshot.rebase import Rebase, from_keyed_tables, from_log, from_tables
from torchdelta.snapshot.replicas import refuse_misplaced_tables
from torchdelta.snapshot.staging import Staged, stage
from torchdelta.snapshot.state import EntryCache, FlatState, decode_rules, flat_state
from torchdelta.snapshot.takeover import growth_of, take_over
from torchdelta.snapshot.watching import Watchlist
from torchdelta.snapshot.writer import Stage, Write, Writer
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import FORMAT, Manifest, is_of_model
from torchdelta.storage.read_plan import ReadPlan
from torchdelta.tracking.base import HOOK_CONSUMERS, Delta, ModelDeltaTracker

# The first boundary's rows have the initialisation. The second's show whose changes are known.
_FIRST_BASE_AT = 2
_SLOW_STORE = "Check the store, or raise the stage's `pause_timeout` or with no stage `timeout`."


@dataclass
class _Version:
    """One version, from its capture to its outcome.

    It patches `head`. For a first version, that may stand for the copy whose digest it has.
    """

    capture: Capture
    write: Write
    group: Group
    head: Manifest | None
    first_copy: str
    created: float
    growth: Growth = field(default_factory=Growth)
    needs_base_next: bool = False


class SnapshotEngine:
    """Turns the live state into versions, one in flight at a time. It knows nothing of a stage.

    Its state is the same on all ranks, and is the writer's while a version is in flight. `head` is
    the version that the next delta builds on.
    """

    def __init__(
        self,
        log: VersionLog,
        tracker: ModelDeltaTracker,
        policy: Policy,
        keep: int | None,
        memory_budget: int | None,
    ) -> None:
        self.log, self.buffers, self.costs = log, BuiltBuffers(tracker.model), Costs()
        self.head: Manifest | None = None
        self._tracker, self._policy, self._keep = tracker, policy, keep
        self._run = self._token = secrets.token_hex(8)
        self._consumer = f"{HOOK_CONSUMERS}{policy.purpose}/{self._run}"
        self.quota = None if policy.share is None else RowQuota(policy.share)
        self._planner = LocalPlanner(log, policy, self.quota)
        self._cache = EntryCache(tracker.model)
        self._budget, self._watchlist = Budget(memory_budget), Watchlist()
        self._writer = Writer(log, self._token, keep, only_finite=policy.for_serving)
        self._growth, self._timeout = Growth(), 0.0
        self._last_step = 0
        self._highest_step: int | None = None
        self._next_number: int | None = None  # Known once the log is ours.
        self._may_be_taken = self._has_restored = False
        self._in_flight: _Version | None = None
        self._rebase: Rebase | None = None
        self._lead: int | None = None  # The patches written during the last rebase.
        self._idle_boundaries, self._next_look = 0, 1
        # It is set while rows are taken, and neither given back nor in flight. So an exception
        # that we cannot defer costs a base, and no row.
        self._needs_base = False
        self._rejoin: Callable[[], None] | None = None
        tracker.register(self._consumer)

    @property
    def is_writing(self) -> bool:
        return self._in_flight is not None

    @property
    def awaits_first_base(self) -> bool:
        return not (self._next_number or self._has_restored or self._rejoin or self._needs_base)

    @property
    def has_begun_first_base(self) -> bool:
        """Or has found that there is to be none."""
        return self._idle_boundaries >= _FIRST_BASE_AT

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
        It ends with an exchange, or with nothing that can fail. `more_state` gives what this rank
        stores beside the tracker's objects.
        """
        assert self._in_flight is None
        self._timeout = coordinator.pause_timeout
        if defers or self._next_number is None or self._may_be_taken:
            plan = self._exchange(coordinator, RankReport(defers=defers))
            return self._prepare_log(coordinator, plan) and self.save(coordinator, step, more_state)
        # 1. Capture. Each rank takes its dirty rows and its small state, and guards its tables.
        version, plan = self._capture(coordinator, step, more_state), VersionPlan("again")
        try:
            if version.capture.is_frozen:
                plan = self._exchange(coordinator, RankReport(is_frozen=True))
            if plan.action == "again":  # Some rank could not, so training waits for the next two.
                share, plan = self._plan(coordinator, version)
        except BaseException:
            self._roll_back(version)
            raise
        if plan.action not in ("behind", "save"):
            self._roll_back(version)
            return self._prepare_log(coordinator, plan) and self.save(coordinator, step, more_state)

        # 2. Plan. Each rank reports digests and sizes, and the leader answers all with a plan.
        # 3. Stage. Each rank copies its own share of the rows, and talks to no other.
        # 4. Write, and commit. Each rank's `Writer` stores its files, and in one exchange the
        #    leader commits the root and tells all the outcome.
        def plan_and_stage(peers: Peers) -> None:
            self._stage(version, *self._plan(peers, version))

        if plan.action == "behind":
            self._submit(coordinator, plan, version, plan_and_stage)
            return True
        try:
            self._stage(version, share, plan)
        except BaseException:
            version.write.staged.invalidate(is_abandoned=True)
            raise
        finally:
            self._submit(coordinator, plan, version)  # The other ranks' writers wait for this one.
        self._await_model(version.write)
        if self.head is None:  # Until a first version is durable, there is nothing to go back to.
            self.wait()
        coordinator.exchange()
        return True

    def wait(self) -> None:
        """Waits for the version in flight. If it failed, raises and leaves its rows dirty."""
        if (version := self._in_flight) is None:
            return
        if (result := self._writer.wait(self._timeout)) is None:
            raise self._not_written(version.write)
        (outcome, error), write, growth = result, version.write, version.growth
        self._needs_base, self._in_flight = True, None
        if not error or outcome.may_exist:
            self._highest_step = max(write.step, self._highest_step or 0)
        if error:
            self._tracker.abort(version.capture.delta)
            self.head = None if outcome.is_orphan else self.head
            self._may_be_taken = outcome.may_exist
        else:
            assert write.manifest is not None
            self._tracker.commit(version.capture.delta)
            if write.rebase and write.ends_rebase and outcome.is_rebased:
                growth = growth.since(write.rebase.growth_at_start)
                self._lead = None if version.first_copy else growth.patches
            self.head = replace(write.manifest, non_finite=frozenset(outcome.non_finite))
            self._growth, self._next_number = growth, write.manifest.number + 1
            self._last_step = write.step
        self._needs_base = version.needs_base_next
        if error and not outcome.is_abandoned:
            raise error

    def work_on_first_base(self, group: Callable[[], Group]) -> None:
        """Call it at each boundary with no version, while it `awaits_first_base`. Local."""
        self._idle_boundaries += 1
        if self._idle_boundaries < self._next_look:
            return
        self._next_look += max(1, self._next_look // 2)
        cost = self.costs.begin()
        if isinstance(self._rebase, FirstBase):
            self._roll_back_rows(delta := self._take())
            self._rebase.prepare_for(delta, self._budget.rows, self._budget.measure(group().size))
        elif self._idle_boundaries <= _FIRST_BASE_AT:
            self._begin_first_base(group())
        self.costs.end(cost)

    def go_on_from(self, manifest: Manifest, plan: ReadPlan, *, is_whole: bool) -> None:
        """Makes a version that was just restored the next one's parent, if all of it was."""
        self.cancel_rebase()
        self._tracker.restored()  # First, or a look at the tables would take the restore for edits.
        self.rejoin_tracker()
        self._tracker.clear(self._consumer)
        self.head, self._growth, self._needs_base = manifest, growth_of(plan), not is_whole
        self._last_step = manifest.step
        self._run, self._next_number, self._has_restored = manifest.run, None, True
        self._planner = LocalPlanner(self.log, self._policy, self.quota)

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
        self._cache.clear()
        self._watchlist.clear()
        self._budget.release()
        if not (self._rejoin or self._in_flight):
            self._rejoin = self._tracker.release(self._consumer)

    def rejoin_tracker(self) -> None:
        rejoin, self._rejoin = self._rejoin, None
        if rejoin:
            rejoin()

    def _flatten(self) -> FlatState:
        for_serving = self._policy.for_serving
        optimizers = None if for_serving else self._tracker.optimizers
        model, cache = self._tracker.model, self._cache
        return flat_state(model, optimizers, for_serving=for_serving, cache=cache)

    def _begin_first_base(self, group: Group) -> None:
        if not is_worth_copying(self._tracker.model, group):
            return
        self._tracker.commit(delta := self._tracker.take(self._consumer))
        if self._idle_boundaries < _FIRST_BASE_AT:
            return
        if entries := entries_to_copy(self._flatten(), delta, group):
            self._rebase = FirstBase(self.log, entries, group, self._policy)

    def _capture(
        self, coordinator: Coordinator, step: int, more_state: Callable[[], Mapping[str, Any]]
    ) -> _Version:
        if self._needs_base:
            self.head = None
            self.cancel_rebase()
        first = self._rebase if isinstance(self._rebase, FirstBase) else None
        assert self._next_number is not None
        head = first.finish(self._next_number, self._timeout) if first else self.head
        devices.synchronize()  # The step may have run on any stream.
        live, cost, group = self._flatten(), self.costs.current, coordinator.group
        refuse_misplaced_tables(live, group)
        if self.head is None and not self._policy.for_serving:
            Modules(live.model).refuse_unloadable(live.state["model"])
        stalling = partial(self.costs.stalling, cost, coordinator.clock)
        delta, capture = self._take(), None
        try:
            if first and not (head and first.tables <= delta.known_tables() - delta.compared):
                self.cancel_rebase()
                first, head = None, self.head
            state = None
            if group.is_leader or not self._policy.for_serving:
                resized = self.buffers.resized()
                state = {**live.state, **more_state(), **({"resized": resized} if resized else {})}
            new_gather = partial(Gather, timeout=self._timeout, stalling=stalling)
            capture = Capture(live, delta, state, self._budget, new_gather)
            capture.watch(self._watchlist, self._planner.unchanged(head))
            if head:
                capture.freeze(group.size)
        except BaseException:
            if capture:
                capture.close()
            self._roll_back_rows(delta)
            raise
        write = Write(step, Staged(capture.gather), partial(self.costs.add_commit, cost))
        return _Version(capture, write, group, head, first.digest if first else "", time.time())

    def _take(self) -> Delta:
        self.rejoin_tracker()
        self._needs_base = True
        try:
            return self._tracker.take(self._consumer)
        except TrackingError:
            self._needs_base = False
            raise

    def _roll_back(self, version: _Version) -> None:
        version.capture.close()
        self._roll_back_rows(version.capture.delta)

    def _roll_back_rows(self, delta: Delta) -> None:
        self._tracker.abort(delta)
        self._needs_base = False

    def _plan(self, peers: Peers, version: _Version) -> tuple[SavePlan, VersionPlan]:
        """Collective, on the training thread or the writer's."""

        def exchange(report: RankReport) -> VersionPlan:
            if self._planner.outdates_copy:
                self.cancel_rebase()
            report = report._replace(first_copy=version.first_copy if report.has_head else "")
            plan = self._exchange(peers, report)
            return self._exchange(peers, report) if plan.action == "again" else plan

        version.capture.settle()
        share, report = self._planner.plan(peers.group, version.capture, version.head)
        plan = exchange(report)
        if plan.action == "reconcile":
            head = version.head if plan.has_head else None
            share, report = self._planner.reconcile(peers, version.capture, head)
            plan = exchange(report)
        return share, plan

    def _exchange(self, peers: Peers, report: RankReport) -> VersionPlan:
        def decide(reports: list[Any]) -> VersionPlan:
            typed, id = msgspec.convert(reports, list[RankReport]), secrets.token_hex(8)
            return plan_version(typed, self._growth, id, has_keep=bool(self._keep), lead=self._lead)

        report = report._replace(
            number=None if self._may_be_taken else self._next_number,
            head=self.head.id if self.head else None,
            rebase=self._rebase.state if self._rebase else None,
        )
        return msgspec.convert(peers.exchange(report, decide), VersionPlan)

    def _stage(self, version: _Version, share: SavePlan, plan: VersionPlan) -> None:
        capture, write = version.capture, version.write
        self._planner.settle(plan.id, capture, share)
        if not plan.has_head:
            version.head = self.head = None
        share, version.growth = share if plan.growth.depth else share.as_base(), plan.growth
        if self.quota:
            self.quota.settle(plan.id, share)
        write.manifest = manifest = self._manifest(version, plan, share)
        # A chain that cannot be read gives no base, so the next version is one by itself.
        is_from_log = bool(self._rebase and self._rebase.is_from_log)
        version.needs_base_next = plan.rebase == FAILED and is_from_log
        if plan.rebase in (None, FAILED):
            self.cancel_rebase()
        write.rebase, write.ends_rebase = self._rebase, plan.rebase == DONE
        if write.ends_rebase:
            self._rebase = None  # Its files stay: even a commit that failed may have named them.
        write.manifest = replace(manifest, non_finite=self._non_finite(version, share))
        capture.complete_state(share.entries, decode_rules(plan.rules or {}))
        if version.head is None:  # This one stalls anyway, and the next has about as many rows.
            room = self._budget.measure(version.group.size)
            self._budget.rows.prepare(min(share.expected_patch_bytes(), room))
        write.staged = stage(share, capture.state, capture.gather, capture.room, capture.copies)
        if plan.starts_rebase:
            write.rebase = self._rebase = self._start_rebase(version, share, plan, manifest)
        capture.release()

    def _start_rebase(
        self, version: _Version, share: SavePlan, plan: VersionPlan, start: Manifest
    ) -> Rebase:
        logged, live = list[WriteItem](), list[WriteItem]()
        for item in version.capture.thawed(share.patched):
            entry = share.entries[next(iter(item.shards))]
            is_tracked = entry.tables and entry.tables == entry.dirty_sets
            (live if is_tracked and not plan.rebases_from_log else logged).append(item)
        parts = from_tables(live), from_log(self.log, start, logged), from_keyed_tables(share)
        how = itertools.chain(*parts), version.group.index, plan.growth
        return Rebase(self.log, start, *how, is_from_log=bool(logged))

    def _manifest(self, version: _Version, plan: VersionPlan, share: SavePlan) -> Manifest:
        assert self._next_number is not None
        every = self._policy.keep_every
        return Manifest(
            format=FORMAT,
            purpose=self._policy.purpose,
            run=self._run,
            number=self._next_number,
            id=plan.id,
            parent=self.head.key if self.head and plan.growth.depth else None,
            step=version.write.step,
            world_size=version.group.size,
            created=version.created,
            milestone=bool(every and version.write.step // every > self._last_step // every),
            highest_step=self._highest_step,
            tensors={
                name: self._policy.metadata_of(entry, whole=name in share.whole)
                for name, entry in share.entries.items()
            },
        )

    def _non_finite(self, version: _Version, share: SavePlan) -> frozenset[str]:
        """The parameters with a NaN or an infinity that the writer would not find in its chunks.

        Those are the rank's own, and the patched ones that had any before, or may have had.
        """
        if self._policy.for_serving:
            return frozenset()
        entries = version.capture.entries
        earlier = version.head.non_finite if version.head else None
        patched = share.entries.keys() - share.whole
        doubtful = entries.keys() - share.entries.keys()
        doubtful |= patched if earlier is None else patched & earlier
        parameters = filter(is_of_model, doubtful)
        return frozenset(name for name in parameters if not entries[name].is_finite())

    def _submit(
        self,
        coordinator: Coordinator,
        plan: VersionPlan,
        version: _Version,
        stage: Stage | None = None,
    ) -> None:
        channel = coordinator.channel(f"commit/{plan.id}")
        try:
            self._writer.submit(channel, version.write, self._timeout, stage)
        except RuntimeError:  # No thread could start.
            channel.close()
            self._roll_back(version)
            raise
        self._in_flight, self._needs_base = version, False

    def _await_model(self, write: Write) -> None:
        try:
            if not write.staged.wait(self._timeout):
                raise self._not_written(write)
        except BaseException as error:
            write.staged.invalidate(is_abandoned=not isinstance(error, Exception))
            raise

    def _not_written(self, write: Write) -> CheckpointError:
        return CheckpointError(
            f"step {write.step:,} is still not written to {self.log} after {self._timeout:g} s. "
            f"{_SLOW_STORE}"
        )

    def _prepare_log(self, coordinator: Coordinator, plan: VersionPlan) -> bool:
        """If the plan says so: takes the log over, or after a failed commit finds a free number."""
        if plan.action != "prepare":
            return False
        self.head = self.head if plan.has_head else None
        found = coordinator.on_leader(self._take_over)
        self._next_number, has_head, joined, self._highest_step = found
        self.head, self._may_be_taken = self.head if has_head else None, False
        if joined:
            self.head, self._growth = msgspec.json.decode(joined, type=tuple[Manifest, Growth])
            self._planner.inherited = self.head.id
        return True

    def _take_over(self) -> tuple[int, bool, bytes | None, int | None]:
        if (number := self._next_number) is None:
            how = self.log, self._token, self._policy, self.head
            return take_over(*how, has_restored=self._has_restored)
        while self.log.has(number):
            number += 1
        return number, True, None, self._highest_step
