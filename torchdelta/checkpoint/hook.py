"""The checkpoint hook."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from torchdelta import interrupts
from torchdelta.arguments import optional_step
from torchdelta.checkpoint.choosing import choose
from torchdelta.checkpoint.extras import Extras
from torchdelta.checkpoint.gradients import Gradients
from torchdelta.checkpoint.restoring import Restore
from torchdelta.checkpoint.signals import SignalFlag
from torchdelta.embeddings import KVTable
from torchdelta.errors import CheckpointError, Preempted
from torchdelta.pipeline import Boundary, Stage, controller_of, rng
from torchdelta.pipeline.meeting import Meeting
from torchdelta.pipeline.position import Phase, Position
from torchdelta.snapshot.engine import CHECKPOINT, Recorder
from torchdelta.snapshot.hook import VersionHook
from torchdelta.snapshot.loading import ModelLoad, refuse_misfit
from torchdelta.snapshot.state import flat_state
from torchdelta.storage.chain import Chain
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.log import SearchedLog
from torchdelta.tables.optimizers import working_optimizers
from torchdelta.tracking import ModelDeltaTracker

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
        on_signal: One signal or several. If any rank gets one, all save and raise Preempted.
        storage_options: For fsspec, and `retry_seconds`: how long to try a store that is down.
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
    ) -> None:
        self._extras, self._signal = Extras(extra), SignalFlag(on_signal)
        super().__init__(
            path, tracker, Recorder, every=every, keep=keep, storage_options=storage_options
        )
        self.predictable = self.predictable and not self._signal.signals
        self._gradients = Gradients(working_optimizers(tracker.model, tracker.optimizers))
        self._deferrals = 0
        # Their rows outlive a killed run, which has nothing to restore before its first checkpoint.
        self._unsaved = [each for each in tracker.model.modules() if isinstance(each, KVTable)]
        for table in self._unsaved:
            table._begin_run()

    def attach(self, stage: Stage) -> None:
        super().attach(stage)
        self._signal.install()

    def due(self, boundary: Boundary) -> bool:
        return self._signal.is_set or super().due(boundary)

    def __call__(self, boundary: Boundary) -> None:
        with interrupts.deferred(), self._together("a checkpoint") as meeting:
            own = self._signal.is_set, self._gradients.any_pending()
            signalled, pending = meeting.agree(own, _either)
            if signalled:
                self._preempt(meeting, boundary.step)
            if boundary.end_of_epoch or not (pending and self._defer()):
                self._settle()
                self._save(meeting, boundary.step)

    def source_failed(self, boundary: Boundary) -> None:
        # Launchers signal the whole process group, which ends a loader's workers.
        if self._signal.signals:
            with interrupts.deferred(), self._together("a checkpoint") as meeting:
                if meeting.agree(self._signal.is_set, any):
                    self._preempt(meeting, boundary.step)

    def save(self, step: int | None = None) -> None:
        """Checkpoints now, counting the batch in hand as done, and writes behind training.

        Collective, from the training thread; from another, it waits for the step to end. With no
        stage, `step` names the version, and is by default one more than the last.
        Raises CheckpointError on all ranks if the write before it failed.
        """
        with interrupts.deferred(), self._together("save()") as meeting:
            self._settle()
            self._save(meeting, self._step_for(step))

    def restore(
        self, batches: Stage | None = None, step: int | None = None, *, fallback: bool = False
    ) -> int | None:
        """Goes back to the newest version, or to `step`. Returns the step, or None if none exists.

        Collective and blocking, on the training thread. Without `batches`, the data position is
        left alone. Raises CheckpointError on all ranks, with nothing changed, if the version does
        not fit the model or is damaged. With `fallback`, damage gives the newest whole step.
        """
        if batches is not None and not isinstance(batches, Stage):
            raise TypeError(
                f"`batches` must be the FullSync stage, not {type(batches).__name__}. To choose a "
                "step, pass `step=`."
            )
        step = optional_step(step)
        self._stage = self._stage or batches
        with interrupts.deferred(), self._together("restore()") as meeting:
            self._settle_or_warn()
            if trouble := meeting.on_hub(self._recorder.finish_cleanup):
                raise CheckpointError(trouble)
            with ExitStack() as undo:
                if (restore := self._choose(meeting, step, fallback, undo)) is None:
                    return None
                # The user's own code goes first: only it can still refuse, and that can be undone.
                self._recorder.cancel_rebase()  # It reads the tables, which a loader may replace.
                with self._extras.loading(restore.state["extra"]):
                    restore.try_out(undo)
                    meeting.agree()
                undo.pop_all()
            with restore.chain.distrusted(", and the model is partly restored"):
                restore.apply()
                self._load_gradients(restore)
            if batches is not None:
                position = restore.state["position"]
                if "hooks" not in position and position["phase"] != Phase.BEFORE.value:
                    position["hooks"] = {"last": type(self).__name__}  # As 0.1.0 stored it.
                controller_of(batches).load(position, batches.source)
            elif restore.is_same_size:
                rng.apply(restore.state["position"]["rng"])
            self._recorder.go_on_from(meeting, restore.chain.manifest, restore.chain.plan)
            self._forget_first_rows()
            restored, self._overdue = restore.chain.manifest.step, False
            self._stored(restored if batches else None)
        return restored

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._signal.release()

    def _preempt(self, meeting: Meeting, step: int) -> None:
        self._settle_or_warn()
        self._save(meeting, step)
        self._settle()
        self._signal.clear()
        raise Preempted(step)

    def _defer(self) -> bool:
        if self._deferrals == _LONGEST_DEFERRAL:
            logger.warning(
                "A gradient was pending at %d boundaries in a row. Checkpoints now store pending "
                "gradients instead of waiting; to keep them small, clear those that no step uses.",
                _LONGEST_DEFERRAL,
            )
        self._deferrals += 1
        self._overdue = self._deferrals <= _LONGEST_DEFERRAL
        return self._overdue

    def _save(self, meeting: Meeting, step: int) -> None:
        if self._stage:
            position = controller_of(self._stage).state_dict(self._stage.source)
        else:
            position = Position(step).to_state(rng.capture(), meeting.team.size)
            position["hooks"] = None
        gradients, extra = self._gradients.state(), self._extras.state()
        self._capture(meeting, step, {"position": position, "gradients": gradients, "extra": extra})
        if self._recorder.tip:
            self._forget_first_rows()
        if self._deferrals <= _LONGEST_DEFERRAL:
            self._deferrals = 0

    def _forget_first_rows(self) -> None:
        while self._unsaved:
            self._unsaved.pop()._forget_first_rows()

    def _settle_or_warn(self) -> None:
        """For when what follows matters more than the write before it."""
        try:
            self._settle()
        except Exception as error:
            if self._recorder.is_writing:
                raise
            logger.warning("%s", error)

    def _choose(
        self, meeting: Meeting, step: int | None, fallback: bool, undo: ExitStack
    ) -> Restore | None:
        """Finds the version and checks it. `undo` gets what takes back any reshaping."""
        log, team, tracker = SearchedLog(self._recorder.log), meeting.team, self._tracker
        flatten = partial(flat_state, tracker.model, tracker.optimizers, for_serving=False)

        def prepare(number: int) -> Restore:
            undo.close()  # That was for a version which is given up.
            manifest = log.manifest(number)
            is_same_size = manifest.world_size == team.size
            chain = Chain(log, manifest, rank=team.index if is_same_size else 0, checked=False)
            if manifest.purpose != CHECKPOINT:
                faults = ["it is a published model, with no optimizer or position"]
                refuse_misfit(chain, faults, "Read it with a Subscriber or `load_state_dict`.")
            with chain.distrusted():
                model = ModelLoad.reshaping(chain, flatten, self._recorder.buffers, undo)
                return Restore(chain, model, self._extras.objects, is_same_size=is_same_size)

        return choose(meeting, log, step, prepare, fallback=fallback)

    def _load_gradients(self, restore: Restore) -> None:
        # On another world size the epoch starts again, and with it any accumulation.
        gradients = restore.state["gradients"]
        if (
            restore.is_same_size
            and not restore.is_same_layout
            and any(map(torch.is_tensor, gradients))
        ):
            logger.warning("The pending gradients are of another sharding plan, and are dropped.")
        self._gradients.load(gradients if restore.is_same_layout else None)


def _either(reports: list[tuple[bool, ...]]) -> list[bool]:
    return [any(answers) for answers in zip(*reports, strict=True)]
