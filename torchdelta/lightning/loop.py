"""Lightning's fit loop, with its batches coming through a stage.

A checkpoint is taken at one of two places: where the loop asks for a batch, and after all that ends
an epoch. A resume goes back to that very place, so it needs none of Lightning's restart logic.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, callbacks
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from torchdelta.checkpoint.base import VersionHook, count_steps, write_unless_stored
from torchdelta.checkpoint.hook import DeltaCheckpointing
from torchdelta.errors import PositionError, Preempted
from torchdelta.lightning.state import TrainerState
from torchdelta.pipeline import rng
from torchdelta.pipeline.position import Phase, Position
from torchdelta.pipeline.sources import Source
from torchdelta.pipeline.stage import Stage, controller_of

# What these do at an epoch's start changes nothing that is restored.
_HARMLESS = (
    callbacks.ProgressBar,
    callbacks.LearningRateMonitor,
    callbacks.GradientAccumulationScheduler,
)


class Saving(ABC):
    """What the callbacks of one `fit` ask of the loop. `build` sets the last two."""

    restarts_epoch: bool
    is_strict: bool
    will_resume: bool
    hooks: Sequence[VersionHook]
    checkpoints: DeltaCheckpointing | None

    @property
    @abstractmethod
    def is_active(self) -> bool:
        """False during a Tuner's trial runs, which take the callbacks away."""

    @abstractmethod
    def build(self, loader: Any, state: TrainerState) -> Stage: ...

    @abstractmethod
    def finish(self) -> None:
        """Learns that the `fit` has run to its end."""


class StagedFitLoop(_FitLoop):
    """A trainer's loop becomes one of these for the length of a `fit`."""

    saving: Saving
    stage: Stage | None
    state: TrainerState
    is_reentering: bool  # From the start of a fit that resumes, until it is back in its place.

    @classmethod
    def take_over(cls, trainer: Any, saving: Saving) -> None:
        loop = trainer.fit_loop
        if type(loop) not in (_FitLoop, cls):
            raise TypeError(f"The callbacks need Lightning's own fit loop, not {type(loop)}.")
        loop.__class__, loop.saving, loop.stage = cls, saving, None
        loop.state, loop.is_reentering = TrainerState(trainer), saving.will_resume

    @property
    def _data_fetcher(self) -> Any:
        return vars(self)["_data_fetcher"]

    @_data_fetcher.setter
    def _data_fetcher(self, fetcher: Any) -> None:
        if isinstance(fetcher, _DataLoaderIterDataFetcher):
            raise TypeError(
                "A `training_step` that takes `dataloader_iter` hides which batches are trained. "
                "Have it take `batch`."
            )
        is_ours = fetcher is not None and self.saving.is_active
        vars(self)["_data_fetcher"] = _StagedFetcher(self) if is_ours else fetcher

    @property
    def done(self) -> bool:
        return bool(self.stage and controller_of(self.stage).is_data_finished) or super().done

    def run(self) -> None:
        if not self.saving.is_active:
            return super().run()
        if not isinstance(self._data_fetcher, _StagedFetcher):
            self._combined_loader = None
        try:
            with ExitStack() as self._closing:
                super().run()
        except Preempted as stop:
            raise SIGTERMException from stop
        except PositionError as error:
            cure = "Under Lightning, that is `DeltaCheckpoint(..., restart_epoch=True)`."
            raise PositionError(f"{error} {cure}") from error

    def setup_data(self) -> None:
        if self._combined_loader is None or self._should_reload_train_dl:
            self.state.loaded_at = self.trainer.current_epoch, rng.capture()
        super().setup_data()

    def on_run_start(self) -> None:
        """The restore comes last: in the first run too, these hooks saw the model as built."""
        super().on_run_start()
        if not self.saving.is_active:
            return
        source = self._data_fetcher.source
        self.state.begin()
        self.stage = self._closing.enter_context(self.saving.build(source.given, self.state))
        controller = controller_of(self.stage)
        controller.use(source)
        checkpoints, loaded_at = self.saving.checkpoints, self.state.loaded_at
        step = checkpoints and checkpoints.restore(self.stage, strict=self.saving.is_strict)
        self.is_reentering = step is not None
        for hook in self.saving.hooks:
            count_steps(hook, lambda: self.trainer.global_step)
        if controller.has_moved_on:
            self.state.loaded_at = loaded_at
            self._move_on(self.stage)
        elif self.is_reentering and not controller.is_data_finished:
            self._go_back(self.stage, is_reloaded=self.state.loaded_at[0] != loaded_at[0])

    def on_advance_start(self) -> None:
        if self.stage and self.is_reentering:
            self._reenter_epoch(self.stage)
            return
        if self.stage:
            self.setup_data()
            self.state.epoch_rng = rng.capture()
        super().on_advance_start()

    def on_advance_end(self) -> None:
        vars(self.epoch_loop).pop("reset", None)
        if not self.stage:
            return super().on_advance_end()
        controller = controller_of(self.stage)
        is_stopping = not self.epoch_loop._num_ready_batches_reached() and controller.in_loop
        if is_stopping:  # As by `max_steps`. With a higher one, the run goes on inside this epoch.
            controller.finish_step()
            for hook in self.saving.hooks:
                write_unless_stored(hook)
        super().on_advance_end()
        self.state.end_epoch()
        if not is_stopping:
            controller.end_epoch()

    def on_run_end(self) -> None:
        if self.stage:
            self._closing.close()
            self.saving.finish()
        super().on_run_end()

    def teardown(self) -> None:
        super().teardown()
        if self.saving.is_active:
            self.__class__ = _FitLoop  # type: ignore[assignment]
            for name in ("saving", "stage", "state", "is_reentering", "_closing"):
                vars(self).pop(name, None)

    def _go_back(self, stage: Stage, *, is_reloaded: bool) -> None:
        """Makes the data ready for the restored state."""
        controller, state = controller_of(stage), self.state
        validation = self.epoch_loop.val_loop._combined_loader
        for loader in (
            validation.flattened if validation is not None and state.has_validated else ()
        ):
            if getattr(loader, "persistent_workers", False) and loader._iterator is None:
                iter(loader)  # Only its first pass draws a seed.
        if is_reloaded or state.has_data_state:
            position = controller.state_dict()
            self._load_data_as_at(*state.loaded_at)
            controller.use(self._data_fetcher.source)
            controller.load(position)
        state.notice_new_layout()
        if state.epoch_rng is None:
            for _ in controller.begin(self._data_fetcher.source.given):
                raise AssertionError("an epoch that had ended gave a batch")
            self.is_reentering = False
        elif self.done:  # It stopped inside an epoch, whose last hooks would find no batches now.
            self.epoch_progress.increment_processed()
            self.epoch_progress.increment_completed()
        elif self.saving.restarts_epoch:
            stage.restart_epoch()

    def _move_on(self, stage: Stage) -> None:
        """Begins the first epoch of new data."""
        self.is_reentering = False
        if self.saving.restarts_epoch or self.trainer.should_stop:
            stage.restart_epoch()
        self.epoch_progress.reset_on_run()
        self.trainer.should_stop = False
        self.state.end_epoch()
        self.state.forget_epoch_totals()

    def _load_data_as_at(self, epoch: int, then: rng.RngState) -> None:
        counts = vars(self.epoch_progress.current)
        now, self._combined_loader = dict(counts), None
        counts.update(dict.fromkeys(now, epoch))
        rng.apply(then)
        self.setup_data()
        counts.update(now)

    def _reenter_epoch(self, stage: Stage) -> None:
        """Runs the epoch's first hooks again, for what they do to the data, and undoes the rest."""
        controller, state, source = controller_of(stage), self.state, self._data_fetcher.source
        phase, saved = controller.position.phase, copy.deepcopy(state.state_dict())
        state.is_moved = saved["is_moved"] = state.is_moved and phase is Phase.WITHIN
        source.reads_ahead |= state.is_moved
        has_workers = getattr(source.given, "num_workers", 0)
        if has_workers and phase is Phase.WITHIN and not self.trainer.current_epoch:
            controller.open_early()  # The first epoch's workers start before its hooks.
        resumed = rng.capture()
        rng.apply(saved["epoch_rng"])
        super().on_advance_start()
        if self.saving.checkpoints and self._has_own_epoch_start():
            self.saving.checkpoints.restore(strict=self.saving.is_strict)
        state.load_state_dict(saved)
        rng.apply(resumed)
        if phase is Phase.BEFORE:
            state.forget_epoch_totals()
        else:
            vars(self.epoch_loop)["reset"] = lambda: None  # It would zero the epoch's counts.
        self._data_fetcher.resumes, self.is_reentering = phase is not Phase.BEFORE, False

    def _has_own_epoch_start(self) -> bool:
        trainer: Any = self.trainer
        others = [each for each in trainer.callbacks if not isinstance(each, _HARMLESS)]
        hooked = [(trainer.lightning_module, LightningModule), *((c, Callback) for c in others)]
        return any(is_overridden("on_train_epoch_start", *pair) for pair in hooked)


class _Combined:
    """Several loaders, as the one source of their joint batches."""

    def __init__(self, combined: Any) -> None:
        self.combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, *_ in self.combined)


class _StagedFetcher(_DataFetcher):
    """Opens the loader when Lightning would, unless its next pass `resumes` a saved one."""

    def __init__(self, loop: StagedFitLoop) -> None:
        super().__init__()
        self.resumes = False
        self._loop = loop
        self._batches: Iterator[Any] | None = None

    def setup(self, combined_loader: Any) -> None:
        loaders, strategy = combined_loader.flattened, self._loop.trainer.strategy
        if any(isinstance(each, Stage) for each in loaders):
            raise TypeError("The callbacks put the loader behind a stage. Leave FullSync out.")
        limits = torch.tensor(combined_loader.limits, dtype=torch.float64)
        least = strategy.all_gather(limits.to(strategy.root_device)).view(-1, len(loaders)).amin(0)
        combined_loader.limits = [int(n) if n < math.inf else n for n in least.tolist()]
        # It has a length only once it has one of these, and `iter` would open the loaders.
        kind = _SUPPORTED_MODES[combined_loader._mode]["iterator"]
        combined_loader._iterator = kind(loaders, combined_loader.limits)
        is_single = combined_loader.iterables is loaders[0]
        self.source = Source(loaders[0] if is_single else _Combined(combined_loader))
        super().setup(combined_loader)

    def __iter__(self) -> _StagedFetcher:
        loop, self._batches = self._loop, None
        self.reset()
        self.source.reads_ahead = self.length is None or loop.state.is_moved
        if not (loop.is_reentering or self.resumes):
            position = Position(epoch=loop.trainer.current_epoch)
            self.source.open_early(position, None, is_ahead=bool(self.source.depth(None)))
        return self

    def __next__(self) -> Any:
        if self.done:
            raise StopIteration
        assert self._loop.stage is not None
        controller = controller_of(self._loop.stage)
        if self._batches is None:
            controller.use(self.source)
            self._batches, self.resumes = controller.begin(self.source.given), False
        self._start_profiler()
        try:
            batch = next(self._batches)
        except StopIteration:
            self.done = True
            raise
        finally:
            self._stop_profiler()
        if self._loop.state.is_moved and self.length:
            self._recount(controller.position, controller.is_last_batch)
        self.fetched += 1
        self.done = controller.is_last_batch or self.fetched >= (self.length or math.inf)
        return batch, self.fetched - 1, 0

    def _recount(self, position: Position, is_last: bool) -> None:
        """Validation and the schedulers go by the batch's number, so the last needs the last."""
        assert self.length and position.source_state
        self.fetched = self.length - 1 if is_last else position.source_state.offset - 1
        counts = vars(self._loop.epoch_loop.batch_progress.current)
        counts.update(dict.fromkeys(counts, self.fetched))
