"""What Accelerate has prepared, as a source and a state. Only this uses its private names."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, SeedableRandomSampler
from accelerate.utils import send_to_device, synchronize_rng_states
from torch.utils.data import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from torchdelta.errors import PositionError
from torchdelta.pipeline import replay, rng, stateful
from torchdelta.pipeline.generators import GLOBALS, Generators, set_state
from torchdelta.pipeline.position import Fetched, Opening, Phase, Position, SourceState
from torchdelta.pipeline.sources import Source

_REPEATABLE = (
    RandomSampler,
    SeedableRandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
# The epochs that a stage has counted of each loader that one reads.
_STAGED: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class AcceleratorState:
    """Its count towards the next sync, its scaler, and what was prepared or registered with it."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._generators = functools.cache(functools.partial(Generators, follows_all=True))

    def state_dict(self) -> dict[str, Any]:
        accelerator = self._accelerator
        return {
            "step": accelerator.step,
            "sync_gradients": accelerator.sync_gradients,
            "scaler": accelerator.scaler.state_dict() if accelerator.scaler else None,
            "loaders": list(map(self._state_of, accelerator._dataloaders)),
            "objects": [each.state_dict() for each in self._objects()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        accelerator, objects = self._accelerator, self._objects()
        if len(objects) != len(state["objects"]):
            raise ValueError(
                f"it had {len(state['objects'])} schedulers and registered objects, and now has "
                f"{len(objects)}"
            )
        accelerator.step, accelerator.sync_gradients = state["step"], state["sync_gradients"]
        if accelerator.scaler and state["scaler"]:
            accelerator.scaler.load_state_dict(state["scaler"])
        for each, own in zip(objects, state["objects"], strict=True):
            each.load_state_dict(own)
        for loader, own in zip(accelerator._dataloaders, state["loaders"], strict=False):
            inner = loader.base_dataloader
            loader.iteration = own["passes"] + _STAGED.get(inner, 0)
            if inner not in _STAGED:
                # A stateful or persistent one draws for its first pass at another time.
                if own["is_open"] and not _was_iterated(inner):
                    iter(inner)
                self._generators(inner).set(own["generators"])

    def _state_of(self, loader: Any) -> dict[str, Any]:
        """What its next order depends on, and no stage's position has."""
        inner = loader.base_dataloader
        return {
            "passes": loader.iteration - _STAGED.get(inner, 0),
            "is_open": _was_iterated(inner),
            "generators": {} if inner in _STAGED else self._generators(inner).get(),
        }

    def _objects(self) -> list[Any]:
        return [*self._accelerator._schedulers, *self._accelerator._custom_objects]


def source_for(loader: Any) -> Source:
    if getattr(loader, "skip_batches", 0):
        raise ValueError("The stage finds its own place in the data. Remove `skip_first_batches`.")
    _STAGED.setdefault(loader.base_dataloader, 0)
    return _Shard(loader) if isinstance(loader, DataLoaderShard) else _Dispatcher(loader)


class _Dispatcher(Source):
    """Its fetches are collective and set `end_of_dataloader`, so they are made on demand."""

    def depth(self, prefetch: int | None) -> int:
        return 0

    def load(self, position: Position, resumed: rng.RngState) -> None:
        _count_epochs(self.given, position.epoch)
        if self.given.use_stateful_dataloader and not _is_in_first_pass(position):
            self.given.load_state_dict({})  # Preparing it opened it, which was for the first.
        super().load(position, resumed)

    def after_epoch(self) -> None:
        _STAGED[self.given.base_dataloader] += 1


class _Shard(Source):
    """Reads the loader inside, and does on the training thread what the outer one would.

    All ranks deal batches from one order. Each state's `shared` has its `length`, the samples in a
    `step` of all ranks, and how many were done on another number of ranks, as `base`. From then on
    it also has the `draws` that give the order.
    """

    reads_ahead = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader.base_dataloader)
        self.given, self._dealer = loader, self.iterable.batch_sampler
        self.is_even = isinstance(self._dealer, BatchSamplerShard) and self._dealer.even_batches

    def load(self, position: Position, resumed: rng.RngState) -> None:
        _count_epochs(self.given, position.epoch)
        saved = position.source_state
        if saved and (saved.indices or not _is_in_first_pass(position)):
            self._drop_first_iterator()
        super().load(position, resumed)

    def before_pass(self, *, is_resumed: bool) -> None:
        loader = self.given
        if loader.rng_types is not None and not is_resumed:
            synchronize_rng_states(loader.rng_types, loader.synchronized_generator)
        loader.begin()
        loader.set_epoch(loader.iteration)

    def hand_over(self, batch: Any, *, is_last: bool) -> Any:
        loader = self.given
        loader.end_of_dataloader = is_last
        if loader.device is None:
            return batch
        return send_to_device(batch, loader.device, non_blocking=loader._non_blocking)

    def after_epoch(self) -> None:
        _count_epochs(self.given, _STAGED[self.iterable] + 1)
        self.given.end()

    @property
    def _has_first_iterator(self) -> bool:
        """Preparing a stateful loader opens it. A dataset with no state can do without that."""
        is_open = getattr(self.iterable, "_initial_iter_for_state_dict", False)
        return is_open and bool(self._samplers) and not stateful.is_stateful(self.iterable.dataset)

    def _drop_first_iterator(self) -> None:
        if self._has_first_iterator:
            self.iterable.load_state_dict({})

    def _begin(self, epoch: int, *, is_ahead: bool) -> Iterator[Fetched]:
        if not self._has_first_iterator:
            batches = super()._begin(epoch, is_ahead=is_ahead)
        elif self.iterable.num_workers:  # They have drawn the order already.
            length = len(self.iterable)
            return replay.begin(self.iterable, self.generators, length, is_watched=not is_ahead)
        else:
            self._drop_first_iterator()
            with rng.preserved(self.generators):
                batches = super()._begin(epoch, is_ahead=is_ahead)
        return _with_shared(batches, self._shared())

    def _resume(self, saved: SourceState, *, is_ahead: bool) -> Opening:
        then, now = saved.shared, self._shared()
        is_moved = bool(then and now and (saved.is_foreign or then["step"] != now["step"]))
        if not (then and now and saved.indices and (is_moved or then["base"])):
            return (yield from super()._resume(saved, is_ahead=is_ahead))
        if then["length"] != now["length"]:
            raise PositionError(
                f"the position is in an order of {then['length']:,} samples, and the loader has "
                f"{now['length']:,}. Use the same data, or call `restart_epoch()` after restoring."
            )
        first = [(name, state) for *_, name, state in saved.indices["current"]["draws"]["states"]]
        now["draws"] = then.get("draws") or dict(reversed(first))
        now["base"] = then["base"] + saved.offset * then["step"] * is_moved
        rest = Source(self._loader_of(self._order(now["draws"])[now["base"] :]))
        if is_moved:
            return _with_shared(rest._begin(0, is_ahead=is_ahead), now)
        return (yield from rest._resume(saved, is_ahead=is_ahead))

    @property
    def _batches(self) -> Any:
        return (
            self._dealer.batch_sampler if type(self._dealer) is BatchSamplerShard else self._dealer
        )

    def _shared(self) -> dict[str, Any] | None:
        batches = self._batches
        if type(batches) is not BatchSampler or type(batches.sampler) not in _REPEATABLE:
            return None
        return {"length": len(batches.sampler), "step": self.given.total_batch_size, "base": 0}  # type: ignore[arg-type]

    def _order(self, draws: Mapping[str, str]) -> list[int]:
        """One process shuffles by the global RNG, and several by a generator that they share."""
        sampler = copy.copy(self._batches.sampler)
        sampler.generator = None
        with rng.preserved(self.generators):
            for name, state in draws.items():
                if name not in GLOBALS:
                    sampler.generator = torch.Generator()
                set_state(GLOBALS.get(name) or sampler.generator, state)
            return list(sampler)

    def _loader_of(self, order: list[int]) -> Any:
        dealer = BatchSampler(order, self._batches.batch_size, self._batches.drop_last)
        if type(outer := self._dealer) is BatchSamplerShard:
            how = outer.num_processes, outer.process_index, outer.split_batches, outer.even_batches
            dealer = BatchSamplerShard(dealer, *how)
        loader = copy.copy(self.iterable)
        own = {"batch_sampler": list(dealer) if order else [], "persistent_workers": False}
        vars(loader).update(own, _iterator=None)
        return loader


def _count_epochs(loader: Any, epochs: int) -> None:
    loader.iteration += epochs - _STAGED[loader.base_dataloader]
    _STAGED[loader.base_dataloader] = epochs


def _was_iterated(loader: Any) -> bool:
    is_waiting = getattr(loader, "_initial_iter_for_state_dict", False)
    return loader._iterator is not None and not is_waiting


def _is_in_first_pass(position: Position) -> bool:
    return position.passes <= (position.phase is Phase.WITHIN)


def _with_shared(batches: Iterator[Fetched], shared: dict[str, Any] | None) -> Iterator[Fetched]:
    return (Fetched(batch, state._replace(shared=shared)) for batch, state in batches)
