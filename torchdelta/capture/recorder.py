"""One writer's sequence of versions."""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torchdelta.capture.gather import Arena, gather_state
from torchdelta.capture.inventory import Inventory
from torchdelta.capture.plan import Plan, Tip, plan_version
from torchdelta.capture.replicas import dirty_on_any_rank, unequal_tensors
from torchdelta.capture.writer import Write
from torchdelta.comm import Channel
from torchdelta.errors import CheckpointError, describe
from torchdelta.pipeline.meeting import Meeting
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.tensors import Spec
from torchdelta.tracking import Delta, ModelDeltaTracker
from torchdelta.tracking.base import HOOK_CONSUMERS
from torchdelta.tracking.dirty import Ids, sorted_unique

CHECKPOINT, PUBLISH = "checkpoint", "publish"


class _InFlight(NamedTuple):
    write: Write
    plan: Plan
    delta: Delta


class Recorder:
    """Captures versions, one in flight at a time. Its state is the same on all ranks."""

    def __init__(
        self, log: VersionLog, tracker: ModelDeltaTracker, purpose: str, keep: int | None
    ) -> None:
        self.log = log
        self.tip: Tip | None = None
        self._tracker, self._purpose, self._keep = tracker, purpose, keep
        self._run = self._writer = secrets.token_hex(8)
        self._consumer = f"{HOOK_CONSUMERS}{purpose}/{self._writer}"
        self._next_number: int | None = None  # Known once the log is ours.
        self._unequal: set[str] = set()
        self._arena = Arena()
        self._in_flight: _InFlight | None = None
        tracker.register(self._consumer)

    @property
    def is_writing(self) -> bool:
        return self._in_flight is not None

    def capture(
        self,
        meeting: Meeting,
        channel: Channel,
        step: int,
        more_state: Mapping[str, Any],
        timeout: float,
    ) -> bool:
        """Starts a version. Returns whether training must stand still until `settle`."""
        assert self._in_flight is None
        if self._next_number is None:
            self._next_number = self._claim(meeting)
        optimizers = self._tracker.optimizers if self._purpose == CHECKPOINT else ()
        inventory, team = Inventory(self._tracker.model, optimizers), meeting.team
        delta = self._tracker.take(self._consumer)
        try:
            rows = _rows_by_tensor(meeting, inventory, delta)
            shared = self._shared(meeting, inventory, rows)
            pruned = self._keep is not None
            plan = plan_version(shared, inventory.tables_of, rows, self.tip, pruned=pruned)
            drafts = list(plan.gather(team, self._arena))
            if team.is_hub or self._purpose == CHECKPOINT:
                drafts.append(gather_state({**inventory.state, **more_state}, shared))
            meeting.agree()  # No rank starts to write unless all have gathered.
        except BaseException:
            self._tracker.abort(delta)
            raise
        parent = plan.parent.manifest if plan.parent else None
        manifest = Manifest(
            purpose=self._purpose,
            run=self._run,
            number=self._next_number,
            id="",
            parent=(parent.number, parent.id) if parent else None,
            step=step,
            world_size=team.size,
            created=time.time(),
            tensors={name: Spec.of(tensor) for name, tensor in shared.items()},
            whole=plan.whole,
            files=(),
        )
        write = Write(
            self.log,
            channel,
            manifest,
            drafts,
            writer=self._writer,
            keep=self._keep,
            timeout=timeout,
        )
        self._in_flight = _InFlight(write, plan, delta)
        return self.tip is None or plan.borrows(team)

    def settle(self) -> None:
        """Waits for the version in flight, and raises if it failed."""
        if self._in_flight is None:
            return
        write, plan, delta = self._in_flight
        write.join()
        self._in_flight = None
        if write.error:
            self._tracker.abort(delta)
            raise write.error
        self._tracker.commit(delta)
        self.tip, self._next_number = plan.tip(write.manifest), write.manifest.number + 1

    def go_on_from(self, meeting: Meeting, chain: Chain) -> None:
        """Makes a version that was just restored the next one's parent, and takes the log over."""
        self._tracker.clear(self._consumer)
        self.tip = Tip(chain.manifest, chain.depth, chain.patch_bytes, chain.patch_bytes)
        self._run, self._next_number, self._unequal = chain.manifest.run, None, set()
        with suppress(CheckpointError):  # A read-only log can be restored; a save will say why not.
            self._next_number = self._claim(meeting)

    def _shared(
        self, meeting: Meeting, inventory: Inventory, rows: Mapping[str, Ids]
    ) -> dict[str, Any]:
        if meeting.team.size > 1:
            self._unequal |= inventory.rewritten_by_lookups
        tensors = {n: t for n, t in inventory.replicated.items() if n not in self._unequal}
        stored = self.tip.manifest.tensors if self.tip else {}
        # A sample can show that a tensor has come to differ, but not that it ever was the same.
        new = {name for name in tensors if name not in stored}
        self._unequal |= unequal_tensors(meeting, tensors, rows, in_full=new)
        return {name: tensor for name, tensor in tensors.items() if name not in self._unequal}

    def _claim(self, meeting: Meeting) -> int:
        def claim() -> int | str:
            try:
                newest = next(self.log.newest_first(), None)
                if newest is not None and self.tip is None:
                    self._check_may_join(self.log.manifest(newest))
                self.log.claim(self._writer)
            except CheckpointError as error:
                return str(error)
            except Exception as error:  # Each file system has types of its own.
                return f"cannot write to {self.log}: {describe(error)}. Check the path and access."
            return (newest or 0) + 1

        if isinstance(outcome := meeting.on_hub(claim), str):
            raise CheckpointError(outcome)
        return int(outcome)

    def _check_may_join(self, newest: Manifest) -> None:
        if newest.purpose != self._purpose:
            raise CheckpointError(
                f"{self.log} holds {newest.purpose} versions. Give checkpoints and publishing a "
                "directory each."
            )
        if self._purpose == CHECKPOINT:
            raise CheckpointError(
                f"{self.log} holds another run's checkpoints, up to step {newest.step:,}. Call "
                "`restore` to go on from them, or choose an empty directory."
            )


def _rows_by_tensor(meeting: Meeting, inventory: Inventory, delta: Delta) -> dict[str, Ids]:
    """The dirty rows of each tensor that is not dirty all over."""
    own = {table: ids.cpu().numpy() for table, ids in delta.ids.items() if ids is not None}
    dirty = dirty_on_any_rank(meeting, own)
    return {
        name: dirty[tables[0]] if len(tables) == 1 else sorted_unique([dirty[t] for t in tables])
        for name, tables in inventory.tables_of.items()
        if all(table in dirty for table in tables)
    }
