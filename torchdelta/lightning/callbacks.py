"""The callbacks, and the stage and the tracker that they share during one `fit`."""

from __future__ import annotations

import inspect
import signal
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from torchdelta.arguments import DataId, optional_data_id, pin_name, timeout_seconds
from torchdelta.checkpoint.base import VersionHook
from torchdelta.checkpoint.hook import DeltaCheckpointing
from torchdelta.checkpoint.schedule import Schedule
from torchdelta.coordination.coordinator import DEFAULT_TIMEOUT
from torchdelta.lightning.loop import Saving, StagedFitLoop
from torchdelta.lightning.state import TrainerState
from torchdelta.pipeline.hooks import Boundary, Hook
from torchdelta.pipeline.stage import FullSync
from torchdelta.publish.hook import DeltaPublish
from torchdelta.storage.directory import PathLike
from torchdelta.storage.log import VersionLog
from torchdelta.tracking.delta_tracker import DeltaTracker

_FINISHED: WeakKeyDictionary[LightningModule, set[object]] = WeakKeyDictionary()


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
    ends the `fit` with Lightning's SIGTERMException. It has its hook's `stats()`.

    Args:
        path: A directory or an fsspec URL that all ranks share, for this run alone.
        every: A number of optimizer steps, or a timedelta. An epoch's end is saved too.
        restart_epoch: Resume at the start of the saved epoch, as when its data has changed.
        data_id: Names this run's data, as for FullSync. New data begins at epoch 0.
        strict: With False, the restore takes what fits by name, and tables may have grown.
        timeout: The seconds that ranks wait for each other's batch.
        options: `keep`, `extra` and the others of DeltaCheckpointing.

    Examples:
        >>> from torchdelta.lightning import DeltaCheckpoint
        >>> trainer = L.Trainer(max_epochs=2, callbacks=[DeltaCheckpoint("runs/ckpt", every=100)])
        >>> trainer.fit(module, loader)
    """

    _kind, _prefix = DeltaCheckpointing, "delta_checkpoint"
    best_model_path = ""  # The trainer asks for it, if there is no other Checkpoint.

    def __init__(
        self,
        path: PathLike,
        *,
        every: int | timedelta,
        restart_epoch: bool = False,
        data_id: DataId = None,
        strict: bool = True,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(path, every, timeout, options)
        self._restart_epoch, self._data_id = restart_epoch, optional_data_id(data_id)
        self._strict, self._names = strict, list[str]()

    def pin(self, name: str) -> None:
        """Pins the present step, once Lightning has done all that it brings. Call it on all ranks.

        It suits `on_validation_end`, or any other hook of a `fit`'s steps and epochs.
        """
        self._names.append(pin_name(name))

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

    Examples:
        >>> from torchdelta.lightning import DeltaPublisher
        >>> trainer = L.Trainer(max_epochs=2, callbacks=[DeltaPublisher("runs/serve", every=10)])
        >>> trainer.fit(module, loader)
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


class _Pinning(Hook):
    predictable = True

    def __init__(self, checkpoints: DeltaCheckpointing, names: list[str]) -> None:
        self._checkpoints, self._names = checkpoints, names

    def due(self, boundary: Boundary) -> bool:
        return bool(self._names)

    def __call__(self, boundary: Boundary) -> None:
        while self._names:
            self._checkpoints.pin(self._names.pop(0))


class _Saving(Saving):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        savers = [each for each in trainer.callbacks if isinstance(each, DeltaCheckpoint)]
        if len(savers) > 1:
            raise ValueError("A trainer resumes from one DeltaCheckpoint. Remove the others.")
        others = [each for each in trainer.callbacks if isinstance(each, DeltaPublisher)]
        self._saver, self._callbacks = next(iter(savers), None), [*savers, *others]
        self.restarts_epoch = bool(self._saver and self._saver._restart_epoch)
        self.is_strict = bool(self._saver and self._saver._strict)
        self.will_resume = bool(self._saver and self._saver._has_versions())
        self._fit = self._saver and (str(self._saver._path), self._saver._data_id)
        if self.will_resume and self._fit in _FINISHED.get(trainer.lightning_module, ()):
            raise ValueError(
                "This module has finished a `fit` with these checkpoints, and restoring them would "
                "undo any change since. Give the next `fit` a new Trainer and another directory, "
                "or to train for longer, build the module anew."
            )

    @property
    def is_active(self) -> bool:
        return all(each in self._trainer.callbacks for each in self._callbacks)

    def build(self, loader: Any, state: TrainerState) -> FullSync:
        trainer = self._trainer
        tracker = DeltaTracker(trainer.strategy.model, trainer.optimizers, consumers=())
        self.hooks = [each._build(tracker, state) for each in self._callbacks]
        self.checkpoints = self._saver._hook if self._saver else None
        timeout = min(each._timeout for each in self._callbacks)
        # The trainer asks its first Checkpoint for the best model.
        trainer.callbacks.sort(key=lambda each: each is self._saver)
        if not (saver := self._saver):
            return FullSync(loader, timeout, tracker=tracker, hooks=self.hooks)
        hooks = [*self.hooks, _Pinning(saver._hook, saver._names)]
        return FullSync(loader, timeout, tracker=tracker, hooks=hooks, data_id=saver._data_id)

    def finish(self) -> None:
        _FINISHED.setdefault(self._trainer.lightning_module, set()).add(self._fit)
