"""The checkpoint hook."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist

from torchdelta import devices, interrupts
from torchdelta.arguments import optional_step, pin_name, whole_number
from torchdelta.checkpoint.base import SIGNAL, VersionHook
from torchdelta.checkpoint.ddp import Reducers, agree
from torchdelta.checkpoint.extras import Extras
from torchdelta.checkpoint.gradients import Gradients
from torchdelta.checkpoint.left_out import LeftOutOptimizers
from torchdelta.checkpoint.reading import choose
from torchdelta.checkpoint.restoring import Restore
from torchdelta.checkpoint.signals import SignalFlag
from torchdelta.coordination.coordinator import Coordinator
from torchdelta.coordination.rendezvous import Group
from torchdelta.embeddings.kv_table import KVTable
from torchdelta.errors import Preempted
from torchdelta.pipeline import rng
from torchdelta.pipeline.hooks import Boundary
from torchdelta.pipeline.position import Phase, Position
from torchdelta.pipeline.stage import Stage, controller_of
from torchdelta.snapshot.fit import Rules, refuse_misfit
from torchdelta.snapshot.loading import ModelLoad
from torchdelta.snapshot.local_plan import CHECKPOINT
from torchdelta.snapshot.state import flat_state
from torchdelta.storage.chain import Chain
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.log import SearchedLog
from torchdelta.storage.pins import Pins
from torchdelta.tables.optimizers import working_optimizers
from torchdelta.tracking.base import ModelDeltaTracker

logger = logging.getLogger("torchdelta")

_LONGEST_DEFERRAL = 64  # Boundaries. A loop that never clears a gradient still gets checkpoints.


class DeltaCheckpointing(VersionHook):
    """A hook that stores what changed since its last checkpoint, and writes it behind training.

    Args:
        path: A directory or an fsspec URL that all ranks share, for this run alone.
        tracker: Its model and optimizers are what is stored, with the RNG and the data position.
        every: A number of steps or a timedelta. An epoch's end is saved too.
        extra: More objects with `state_dict`, by name. Each rank gets its own state back.
        keep: How many of the newest versions stay restorable; None for all.
        keep_every: Beside those, the first at or after each multiple of so many steps stays too.
        on_signal: One signal or several. If any rank gets one, all save and raise Preempted, after
            the step in hand or the next.
        storage_options: For fsspec, and `retry_seconds`: how long to try a store that is down.
        group: With no stage, the ranks that save together; by default all.
        timeout: With no stage, the seconds to wait for a rank or for a write; by default 1800.
        memory_budget: The bytes that this rank may take for copies, to write them behind training.
            By default, its share of half the free memory.

    Examples:
        >>> checkpoints = td.DeltaCheckpointing("runs/ckpt", tracker, every=2, keep=3)
        >>> with td.FullSync(loader, tracker=tracker, hooks=[checkpoints]) as batches:
        ...     checkpoints.restore(batches)
        ...     for batch in batches:
        ...         train_step(batch)
        >>> [(version.step, version.kind) for version in td.list_versions("runs/ckpt")]
        [(2, 'base'), (4, 'delta')]
    """

    def __init__(
        self,
        path: PathLike,
        tracker: ModelDeltaTracker,
        *,
        every: int | timedelta,
        extra: Mapping[str, Any] | None = None,
        keep: int | None = None,
        on_signal: int | Iterable[int] | None = None,
        storage_options: StorageOptions = None,
        group: dist.ProcessGroup | None = None,
        timeout: float | timedelta | None = None,
        memory_budget: int | None = None,
        keep_every: int | None = None,
    ) -> None:
        keep_every = None if keep_every is None else whole_number("keep_every", keep_every)
        self._extras, self._signal = Extras(extra), SignalFlag(on_signal)
        super().__init__(
            *(path, tracker, replace(CHECKPOINT, keep_every=keep_every)),
            every=every,
            keep=keep,
            storage_options=storage_options,
            group=group,
            timeout=timeout,
            memory_budget=memory_budget,
        )
        optimizers = working_optimizers(tracker.model, tracker.optimizers)
        self._gradients = Gradients(tracker.model, optimizers)
        stored = *optimizers, *self._extras.objects.values()
        self._left_out = LeftOutOptimizers(tracker.model, stored)
        self._reducers = Reducers(tracker.model)
        self._deferrals = 0
        self._told_at: int | None = None  # The optimizers' steps, when it last heard of a step.
        self._is_looking_back = False  # It has restored again, and training has not gone on.
        # Their rows outlive a killed run, which has nothing to restore before its first checkpoint.
        self._unsaved = [each for each in tracker.model.modules() if isinstance(each, KVTable)]
        for table in self._unsaved:
            table._begin_run()
        self._signal.install()

    def attach(self, stage: Stage) -> None:
        super().attach(stage)
        self._signal.install()

    def due(self, boundary: Boundary) -> bool:
        self._told_at, self._is_looking_back = self._gradients.steps, False
        is_due = super().due(boundary)
        # The next day's run must be able to tell that this data has ended.
        return is_due or (boundary.end_of_epoch and self._has_named_data)

    def source_failed(self, boundary: Boundary) -> None:
        # Launchers signal the whole process group, which ends a loader's workers.
        if self._is_signalled_anywhere():
            self._preempt(boundary.step)

    def save(self, step: int | None = None) -> None:
        """Checkpoints now, counting the batch in hand as done, and writes behind training.

        Collective, from the training thread; from another, it waits for the step to end. With no
        stage, `step` names the version, and is by default one more than the last, and any rank's
        `on_signal` signal gives Preempted. Raises CheckpointError on all ranks if the write before
        it failed.
        """
        step = self._checked_step(step)
        if self._stage is None and self._is_signalled_anywhere():
            self._preempt(step)
        self._save("save()", step)

    def maybe_save(self, step: int) -> bool:
        """Does what a stage's boundary would, for a loop that has none. Returns whether it saved.

        Call it on all ranks after each step, on the training thread. Raises Preempted once it has
        saved for an `on_signal` signal, and CheckpointError if the write before it failed.
        """
        return self._maybe_write(step)

    def pin(self, name: str, step: int | None = None) -> int:
        """Names the present step's version, so that nothing deletes it. Returns that step.

        Collective and blocking, on the training thread. It first saves as `save` does, since the
        model may have been edited since the step's last checkpoint. A name in use is moved. With
        no stage, `step` is by default the last that the hook was given, and raises ValueError if
        training has gone on since.
        """
        name, step = pin_name(name), self._checked_step(step)
        is_told = self._told_at == self._gradients.steps
        if step is None and not (self._stage or is_told):
            raise ValueError("With no stage, the hook does not know this step. Pass it as `step`.")
        step = self._step_for(self._step if step is None else step)
        with interrupts.deferred():
            self._wait_for_write(or_warn=True)
            if not (self._is_data_finished and self._engine.head):  # Such a run changes nothing.
                self._save("pin()", step)
            with self._together("pin()") as coordinator:
                self._wait_for_write()
                coordinator.on_leader(partial(self._pin_head, name))
        return step

    def restore(
        self,
        batches: Stage | None = None,
        step: int | str | None = None,
        *,
        fallback: bool = False,
        strict: bool = True,
    ) -> int | None:
        """Goes back to the newest version, or to a step or a pin. Returns its step, or None.

        Collective and blocking, on the training thread. Without `batches`, the data position is
        left alone. Raises CheckpointError on all ranks, with nothing changed, if the version does
        not fit the model or is damaged. With `fallback`, damage gives the newest whole step.

        With `strict=False`, it takes what fits by name, and logs the rest. A table may then have
        gained rows. New rows and new parameters stay as they were built.
        """
        if batches is not None and not isinstance(batches, Stage):
            raise TypeError(
                f"`batches` must be the FullSync stage, not {type(batches).__name__}. To choose a "
                "step, pass `step=`."
            )
        step = optional_step(step)
        self._stage = self._stage or batches
        with interrupts.deferred(), self._together("restore()") as coordinator:
            self._wait_for_write(or_warn=True)
            coordinator.on_leader(self._engine.finish_cleanup)
            devices.synchronize()
            with ExitStack() as undo:
                restore = self._choose(coordinator, step, undo, fallback=fallback, strict=strict)
                if restore is None:
                    return None
                # The user's own code goes first: only it can still refuse, and that can be undone.
                self._engine.cancel_rebase()  # It reads the tables, which a loader may replace.
                size, ddp = coordinator.group.size, restore.state["ddp"] or []
                with self._extras.loading(restore.state["extra"], restore.state["extra_devices"]):
                    restore.try_out(undo)
                    with restore.chain.distrusted():
                        offer = self._reducers.offer(ddp if restore.is_same_size else [], size)
                    buckets = coordinator.exchange(offer, agree)
                undo.pop_all()
            with restore.chain.distrusted(", and the model is partly restored"):
                restore.apply()
                self._gradients.load(restore.gradients)
                self._reducers.load(ddp, buckets, size)
            devices.synchronize()
            if batches is not None:
                position = restore.state["position"]
                if "hooks" not in position and position["phase"] != Phase.BEFORE.value:
                    position["hooks"] = {"last": type(self).__name__}  # As 0.1.0 stored it.
                controller_of(batches).load(position)
            elif restore.is_same_size:
                rng.apply(restore.state["position"]["rng"])
            else:
                group = coordinator.group
                rng.derive(restore.state["position"]["rng"], group.size, group.index)
            chain, unmatched = restore.chain, restore.unmatched
            self._engine.go_on_from(chain.manifest, chain.plan, is_whole=not unmatched)
            if unmatched and coordinator.group.is_leader:
                logger.warning(
                    "Step %d is restored, but %s.", chain.manifest.step, "; ".join(unmatched)
                )
            self._forget_first_rows()
            restored, self._overdue = restore.chain.manifest.step, False
            is_same = batches and not (unmatched or controller_of(batches).has_moved_on)
            self._stored(restored if is_same else None)
            self._is_looking_back = self._told_at is not None
            self._step, self._told_at = restored, self._gradients.steps
            self._engine.try_to_take_over(coordinator)
        return restored

    def close(self) -> None:
        """Waits for the last write, and removes the signal handler. A stage calls it at its end."""
        try:
            super().close()
        finally:
            self._signal.release()

    @property
    def _has_own_reasons(self) -> bool:
        return super()._has_own_reasons or bool(self._signal.signals)

    def _own_reason(self) -> int:
        return SIGNAL if self._signal.is_set else super()._own_reason()

    def _at_boundary(self, boundary: Boundary) -> bool:
        if self._reason == SIGNAL:
            self._preempt(boundary.step)
        may_defer = not boundary.end_of_epoch and self._deferrals <= _LONGEST_DEFERRAL
        if self._save(
            "a checkpoint", boundary.step, defers=may_defer and self._gradients.any_pending()
        ):
            return True
        self._deferrals += 1
        if self._deferrals <= _LONGEST_DEFERRAL:
            return False
        logger.warning(
            "A gradient was pending at %d boundaries in a row. Checkpoints now store pending "
            "gradients instead of waiting; to keep them small, clear those that no step uses.",
            _LONGEST_DEFERRAL,
        )
        return self._save("a checkpoint", boundary.step)

    @property
    def _is_data_finished(self) -> bool:
        return self._stage is not None and controller_of(self._stage).is_data_finished

    @property
    def _has_last_version(self) -> bool:
        # A trainer that counts its own steps has ended its epoch before it saves.
        is_needless = self._count_steps or self._is_data_finished or self._is_looking_back
        return self._has_named_data and not is_needless

    def _finish(self) -> None:
        """The next data starts from what the program did after its last batch, too."""
        if self._has_last_version:
            self._save("the last checkpoint", None)

    def _pass_boundary(self) -> None:
        # Some optimizers have no state before their first step.
        engine = self._engine
        if engine.awaits_first_base and (
            engine.has_begun_first_base or not self._gradients.any_pending()
        ):
            super()._pass_boundary()

    def _more_state(self, step: int, group: Group) -> Mapping[str, Any]:
        if self._stage:
            position = controller_of(self._stage).state_dict()
        else:
            position = Position(step).to_state(rng.capture(), group.size) | {"hooks": None}
        ddp, extra = self._reducers.state(group.size), self._extras.state()
        return {"position": position, "ddp": ddp, **extra, **self._gradients.state()}

    def _save(self, topic: str, step: int | None, **how: bool) -> bool:
        with interrupts.deferred():
            is_saved = self._write(topic, step, **how)
            if is_saved:
                self._told_at = self._gradients.steps
            if self._engine.head:
                self._forget_first_rows()
            if is_saved and self._deferrals <= _LONGEST_DEFERRAL:
                self._deferrals = 0
        return is_saved

    def _pin_head(self, name: str) -> None:
        assert self._engine.head is not None
        Pins(self._engine.log).put(name, self._engine.head)

    def _is_signalled_anywhere(self) -> bool:
        if not self._signal.signals:
            return False
        with interrupts.deferred(), self._together("a signal", confirm=False) as coordinator:
            return bool(coordinator.exchange(self._signal.is_set, any))

    def _preempt(self, step: int | None) -> NoReturn:
        self._save("a checkpoint", step, is_last=True)
        self._signal.clear()
        self._reason = 0
        assert self._engine.head is not None
        raise Preempted(self._engine.head.step)

    def _forget_first_rows(self) -> None:
        while self._unsaved:
            self._unsaved.pop()._forget_first_rows()

    def _choose(
        self,
        coordinator: Coordinator,
        step: int | str | None,
        undo: ExitStack,
        *,
        fallback: bool,
        strict: bool,
    ) -> Restore | None:
        """Finds the version and checks it. `undo` gets what takes back any reshaping."""
        log, group, tracker = SearchedLog(self._engine.log), coordinator.group, self._tracker
        flatten = partial(flat_state, tracker.model, tracker.optimizers, for_serving=False)

        # Under DDP, a table of another size would need another wrapper.
        rules = Rules(strict=strict, follows_growth=group.size == 1)

        def prepare(number: int) -> Restore:
            undo.close()  # That was for a version which is given up.
            manifest = log.manifest(number)
            is_same_size = manifest.world_size == group.size
            chain = Chain(log, manifest, rank=group.index if is_same_size else 0, checked=False)
            if manifest.purpose != CHECKPOINT.purpose:
                faults = ["it is a published model, with no optimizer or position"]
                refuse_misfit(chain, faults, "Read it with a Subscriber or `load_state_dict`.")
            with chain.distrusted():
                model = ModelLoad.reshaping(chain, flatten, self._engine.buffers, undo, rules)
                parts = model, self._extras.objects, self._gradients
                return Restore(chain, *parts, is_same_size=is_same_size)

        return choose(coordinator, log, step, prepare, fallback=fallback)
