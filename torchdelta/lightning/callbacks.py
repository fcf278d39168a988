"""The callbacks, and the stage and the tracker that they share during one `fit`."""

from __future__ import annotations

import inspect
import signal
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from torchdelta.arguments import timeout_seconds
from torchdelta.checkpoint.base import VersionHook
from torchdelta.checkpoint.hook import DeltaCheckpointing
from torchdelta.checkpoint.schedule import Schedule
from torchdelta.coordination.coordinator import DEFAULT_TIMEOUT
from torchdelta.lightning.loop import Saving, StagedFitLoop
from torchdelta.lightning.state import TrainerState
from torchdelta.pipeline.stage import FullSync
from torchdelta.publish.hook import DeltaPublish
from torchdelta.storage.directory import PathLike
from torchdelta.storage.log import VersionLog
from torchdelta.tracking.delta_tracker import DeltaTracker


class _HookCallback(Callback):
    _kind: Callable[..., VersionHook]
    _prefix: str

    def __init__(
        self,
        path: PathLike,
        every: int | timedelta,
        timeout: float | timedelta,
        options: dict[str, Any],
    ) -> None:
        Schedule(every)  # So that a mistake shows before any data is loaded.
        inspect.signature(type(self)._kind).bind(path, None, every=every, **options)
        self._path, self._options = path, {"every": every, **options}
        self._timeout = timeout_seconds("timeout", timeout)
        self._hook: Any = None
        self._logged = 0.0

    def stats(self) -> dict[str, float]:
        """Its hook's, for the present or the last `fit`. They also go to the trainer's loggers."""
        return self._hook.stats() if self._hook else {}

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not trainer.fast_dev_run:
            StagedFitLoop.take_over(trainer, _Saving(trainer))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._log(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hook": None}

    def _build(self, tracker: DeltaTracker, state: TrainerState) -> VersionHook:
        self._hook = type(self)._kind(self._path, tracker, **self._hook_options(state))
        self._logged = 0
        return self._hook

    def _hook_options(self, state: TrainerState) -> dict[str, Any]:
        return self._options

    def _log(self, trainer: Trainer) -> None:
        if (stats := self.stats()).get("versions", 0) > self._logged:
            self._logged = stats["versions"]
            named = {f"{self._prefix}/{name}": value for name, value in stats.items()}
            for logger in trainer.loggers:
                logger.log_metrics(named, step=trainer.global_step)


class DeltaCheckpoint(_HookCallback, Checkpoint):
    """Checkpoints a `fit` in deltas, and resumes it exactly when the script is run again.

    It takes the place of Lightning's default ModelCheckpoint. SIGTERM on any rank saves, and then
    ends the `fit` with Lightning's SIGTERMException.

    Args:
        path: A directory or an fsspec URL that all ranks share, for this run alone.
        every: A number of optimizer steps, or a timedelta. An epoch's end is saved too.
        restart_epoch: Resume at the start of the saved epoch, as when its data has changed.
        timeout: The seconds that ranks wait for each other's batch.
        options: `keep`, `extra` and the others of DeltaCheckpointing.
    """

    _kind, _prefix = DeltaCheckpointing, "delta_checkpoint"
    best_model_path = ""  # Which the trainer asks its first Checkpoint for.

    def __init__(
        self,
        path: PathLike,
        *,
        every: int | timedelta,
        restart_epoch: bool = False,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(path, every, timeout, options)
        self._restart_epoch = restart_epoch

    def _hook_options(self, state: TrainerState) -> dict[str, Any]:
        can_catch = threading.current_thread() is threading.main_thread()
        extra = {**(self._options.get("extra") or {}), "lightning": state}
        return {"on_signal": signal.SIGTERM if can_catch else None, **self._options, "extra": extra}

    def _has_versions(self) -> bool:
        return VersionLog(self._path, self._options.get("storage_options")).newest() is not None


class DeltaPublisher(_HookCallback):
    """Publishes the module's changes for Subscribers. It shares a DeltaCheckpoint's tracker.

    Args:
        path: A directory or an fsspec URL that all ranks share.
        every: A number of optimizer steps, or a timedelta. An epoch's end is published too.
        timeout: The seconds that ranks wait for each other's batch.
        options: `dtype`, `keep` and the others of DeltaPublish.
    """

    _kind, _prefix = DeltaPublish, "delta_publisher"

    def __init__(
        self,
        path: PathLike,
        *,
        every: int | timedelta,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(path, every, timeout, options)


class _Saving(Saving):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        savers = [each for each in trainer.callbacks if isinstance(each, DeltaCheckpoint)]
        if len(savers) > 1:
            raise ValueError("A trainer resumes from one DeltaCheckpoint. Remove the others.")
        others = [each for each in trainer.callbacks if isinstance(each, DeltaPublisher)]
        self._saver, self._callbacks = next(iter(savers), None), [*savers, *others]
        self.restarts_epoch = bool(self._saver and self._saver._restart_epoch)
        self.will_resume = bool(self._saver and self._saver._has_versions())

    @property
    def is_active(self) -> bool:
        return all(each in self._trainer.callbacks for each in self._callbacks)

    def build(self, loader: Any, state: TrainerState) -> FullSync:
        trainer = self._trainer
        tracker = DeltaTracker(trainer.strategy.model, trainer.optimizers, consumers=())
        self.hooks = [each._build(tracker, state) for each in self._callbacks]
        self.checkpoints = self._saver._hook if self._saver else None
        timeout = min(each._timeout for each in self._callbacks)
        return FullSync(loader, timeout, tracker=tracker, hooks=self.hooks)
