"""All that a Lightning trainer needs to resume, beside the module and its optimizers."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, __version__
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loops import _Loop
from lightning.pytorch.loops.progress import _BaseProgress
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from torchdelta.pipeline import rng
from torchdelta.snapshot.modules import live_state_dict
from torchdelta.storage.tensors import is_dense
from torchdelta.tables.optimizers import is_partitioned

_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_MODULES_OWN = "torchdelta: the module's own "


class TrainerState:
    """The trainer's counts, schedulers, callbacks, precision, data module and running metrics.

    Attributes:
        epoch_rng: The RNG before the present epoch's hooks, or None between two epochs.
        loaded_at: The epoch in which the loader was asked for, and the RNG before that.
        is_moved: Whether the present epoch began on another number of ranks, or of batches.
        has_validated: Whether the saved run had, and `has_data_state` if its data module had one.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.epoch_rng: rng.RngState | None = None
        self.loaded_at: tuple[int, rng.RngState] = 0, rng.capture()
        self.is_moved = self.has_validated = self.has_data_state = False
        self._saved_layout: list[float] = []
        self._trainable_at_start: dict[str, bool] = {}
        self._totals: dict[str, Any] = {}  # Restored, for keys that are yet to be logged again.

    def begin(self) -> None:
        """Learns that the hooks which start a `fit` have run."""
        self._trainable_at_start = self._trainable()

    def end_epoch(self) -> None:
        self.epoch_rng, self.is_moved, self._totals = None, False, {}

    def forget_epoch_totals(self) -> None:
        self._totals = {}
        for metric in self._metrics().values():
            metric.reset()

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        epochs, data = trainer.fit_loop.epoch_loop, trainer.datamodule
        timers = (each.time_remaining() for each in trainer.callbacks if isinstance(each, Timer))
        is_timed_out = any(left is not None and left <= 0 for left in timers)
        totals = {key: _state_of(each) for key, each in epochs._results.items() if each.is_tensor}
        return {
            "progress": {name: each.state_dict() for name, each in _progress(trainer.fit_loop)},
            "batches_that_stepped": epochs._batches_that_stepped,
            "has_validated": self.has_validated or epochs.val_loop.batch_progress.total.ready > 0,
            "should_stop": bool(trainer.should_stop) and not is_timed_out,  # A timer decides anew.
            "layout": self._layout(),
            "is_moved": self.is_moved,
            "epoch_rng": self.epoch_rng,
            "loaded_at": self.loaded_at,
            "schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "precision": trainer.precision_plugin.state_dict(),
            "callbacks": {c.state_key: own for c in trainer.callbacks if (own := c.state_dict())},
            "data": data.state_dict() if data else {},
            "added": self._added_by_hooks(),
            "requires_grad": dict(self._trainable().items() - self._trainable_at_start.items()),
            "reported": [dict(getattr(trainer._logger_connector, name)) for name in _METRICS],
            "totals": totals | self._totals,
            "metrics": {name: _state_of(each) for name, each in self._metrics().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        epochs, schedulers = trainer.fit_loop.epoch_loop, trainer.lr_scheduler_configs
        if len(schedulers) != len(state["schedulers"]):
            raise ValueError(f"it had {len(state['schedulers'])} schedulers, not {len(schedulers)}")
        for name, progress in _progress(trainer.fit_loop):
            progress.load_state_dict(state["progress"][name])
        for loop in _loops(trainer.fit_loop):
            loop.on_iteration_done()  # A `ckpt_path` has it restart in a way of its own.
        epochs._batches_that_stepped = state["batches_that_stepped"]
        trainer.should_stop, self.has_validated = state["should_stop"], state["has_validated"]
        self.epoch_rng, self.loaded_at = state["epoch_rng"], state["loaded_at"]
        self._saved_layout, self.is_moved = state["layout"], state["is_moved"]
        for config, own in zip(schedulers, state["schedulers"], strict=True):
            config.scheduler.load_state_dict(own)
        if state["precision"]:
            trainer.precision_plugin.load_state_dict(state["precision"])
        for name, parameter in trainer.lightning_module.named_parameters():
            parameter.requires_grad_(state["requires_grad"].get(name, parameter.requires_grad))
        self._give_to_hooks(state["added"])
        for callback in trainer.callbacks:
            if own := state["callbacks"].get(callback.state_key):
                callback.load_state_dict(own)
        if has_data_state := bool(state["data"] and trainer.datamodule):
            trainer.datamodule.load_state_dict(state["data"])
        self.has_data_state = has_data_state
        for name, values in zip(_METRICS, state["reported"], strict=True):
            setattr(trainer._logger_connector, name, dict(values))
        for name, metric in self._metrics().items():
            _load(metric, state["metrics"].get(name, {}))
        self._totals = dict(state["totals"])
        epochs._results.update_metrics = self._update_total

    def notice_new_layout(self) -> None:
        """Call it after a load, once the loader is that of the saved epoch."""
        self.is_moved |= self.epoch_rng is not None and self._saved_layout != self._layout()

    def _layout(self) -> list[float]:
        return [self._trainer.world_size, self._trainer.fit_loop.max_batches]

    def _trainable(self) -> dict[str, bool]:
        parameters = self._trainer.lightning_module.named_parameters()
        return {name: each.requires_grad for name, each in parameters}

    def _metrics(self) -> dict[str, Metric]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: module for name, module in modules if isinstance(module, Metric)}

    def _update_total(self, key: str, *args: Any) -> None:
        """A total exists only once its key has been logged."""
        results = self._trainer.fit_loop.epoch_loop._results
        _load(results[key], self._totals.pop(key, {}))
        type(results).update_metrics(results, key, *args)

    def _hooks(self, name: str) -> list[Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        hooked = (each for each in trainer.callbacks if is_overridden(name, each, Callback))
        hooks: list[Any] = [functools.partial(getattr(c, name), trainer, module) for c in hooked]
        return hooks + [getattr(module, name)] * is_overridden(name, module, LightningModule)

    def _checkpoint(self) -> dict[str, Any]:
        """What Lightning's own would have, for hooks that look."""
        trainer, module = self._trainer, self._trainer.lightning_module
        optimizers = (each for each in trainer.optimizers if not is_partitioned(each))
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": __version__,
            "state_dict": live_state_dict(module),
            "loops": {"fit_loop": trainer.fit_loop.state_dict()},
            "optimizer_states": [each.state_dict() for each in optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "callbacks": {c.state_key: own for c in trainer.callbacks if (own := c.state_dict())},
            module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams),
            module.CHECKPOINT_HYPER_PARAMS_NAME: getattr(module, "_hparams_name", None),
        }

    def _added_by_hooks(self) -> dict[str, Any]:
        """The module's own tensors are only named, since the checkpoint has them in deltas."""
        if not (hooks := self._hooks("on_save_checkpoint")):
            return {}
        checkpoint = dict(given := self._checkpoint())
        names = {_view(each): _MODULES_OWN + key for key, each in given["state_dict"].items()}
        for hook in hooks:
            hook(checkpoint)
        added = {key: each for key, each in checkpoint.items() if each is not given.get(key, given)}
        return tree_map_only(torch.Tensor, lambda each: names.get(_view(each), each), added)

    def _give_to_hooks(self, added: Mapping[str, Any]) -> None:
        if hooks := self._hooks("on_load_checkpoint"):
            checkpoint = self._checkpoint()
            own = {_MODULES_OWN + key: each for key, each in checkpoint["state_dict"].items()}
            checkpoint |= tree_map_only(str, lambda text: own.get(text, text), added)
            for hook in hooks:
                hook(checkpoint)


def _view(value: Any) -> object:
    """The same for each `detach()` of a tensor."""
    if not (torch.is_tensor(value) and is_dense(value)):
        return id(value)
    place = value.storage_offset(), value.shape, value.stride()
    return value.untyped_storage(), value.dtype, place


def _loops(loop: _Loop) -> Iterator[_Loop]:
    yield loop
    for value in vars(loop).values():
        if isinstance(value, _Loop):
            yield from _loops(value)


def _progress(fit_loop: _Loop) -> Iterator[tuple[str, _BaseProgress]]:
    for number, loop in enumerate(_loops(fit_loop)):
        kind = type(loop).__name__ if number else ""
        counts = ((n, each) for n, each in vars(loop).items() if isinstance(each, _BaseProgress))
        yield from ((f"{kind}.{name}", each) for name, each in counts)


def _state_of(metric: Metric) -> dict[str, Any]:
    """A list that is to be joined anyway is stored as one tensor."""
    state: dict[str, Any] = {"_update_count": metric._update_count}
    for name, reduction in metric._reductions.items():
        value = getattr(metric, name)
        is_joined = isinstance(value, list) and value and reduction is dim_zero_cat
        state[name] = [dim_zero_cat(value)] if is_joined else value
    return state


def _load(metric: Metric, state: Mapping[str, Any]) -> None:
    def place(value: Any) -> Any:
        return value.to(metric.device) if torch.is_tensor(value) else value

    for name, value in state.items():
        setattr(metric, name, list(map(place, value)) if isinstance(value, list) else place(value))
        metric._computed = None
