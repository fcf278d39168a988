"""FullSync in DataLoader2 graphs. It needs torchdata 0.9, the last release that has them."""

from __future__ import annotations

import logging
import secrets
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.graph_settings import apply_sharding

from torchdelta import interrupts
from torchdelta.arguments import is_whole
from torchdelta.errors import PositionError, TorchDeltaError
from torchdelta.pipeline import stage
from torchdelta.pipeline.controller import WRONG_PROCESS, Controller

try:
    from torchdata import dataloader2 as upstream
    from torchdata.datapipes.iter import FullSync as UpstreamFullSync
except ImportError as error:
    raise ImportError(
        "DataLoader2 needs torchdata 0.9: pip install 'torchdelta[dataloader2]'. With a later "
        "torchdata, use StatefulDataLoader or `torchdelta.nodes`."
    ) from error

__all__ = ["FullSync", "ReadingService"]

logger = logging.getLogger("torchdelta")

_SEEDS = 1 << 63

# DataLoader2 pickles its graph, and iterates the copy. A copy of the stage finds the live
# controller here, so that its hooks see the live model and no model is copied.
_CONTROLLERS: weakref.WeakValueDictionary[str, Controller] = weakref.WeakValueDictionary()


class FullSync(stage.FullSync, UpstreamFullSync):
    """What `.delta_sync(...)` returns. Keep it, for `restore`, `epoch`, `pause()` and the rest.

    Because it is also upstream's FullSync, the distributed service does not add that behind it.

    Examples:
        >>> stage = IterableWrapper(range(4)).batch(2).delta_sync(timeout=60)
        >>> with stage:
        ...     list(DataLoader2(stage)), stage.step
        ([[0, 1], [2, 3]], 2)
    """

    def __iter__(self) -> Iterator[Any]:
        if "_controller" not in vars(self):
            raise TorchDeltaError(WRONG_PROCESS)
        controller, rewinds = self._controller, self._controller.rewinds

        def refuse_if_restored() -> None:
            if controller.rewinds != rewinds:
                raise PositionError(
                    "the position was restored after `iter()`, when this loader had seeded the "
                    "pass. Restore before the loop, or leave it and start another."
                )

        controller.leave_pass()  # The reading service has reset the graph under it.
        return controller.begin(self.source, refuse_if_restored)

    def is_replicable(self) -> bool:
        """Keeps DataLoader2 from moving the stage into its workers."""
        return False

    @property
    def datapipe(self) -> IterDataPipe[Any]:
        return self.source

    def reset(self) -> None:
        """A pass begins in `__iter__`."""

    def __getstate__(self) -> Any:
        state = dict(vars(self))
        controller = state.pop("_controller", None)
        if controller:
            state["_key"] = self._key = vars(self).get("_key") or secrets.token_hex(8)
            _CONTROLLERS[self._key] = controller
        if IterDataPipe.getstate_hook is None:
            return state
        # A service walks the graph before it seeds, pauses or resets it, and meets this stage
        # first. None of that is safe beside a fetch.
        if controller and (runtime := controller.runtime).is_in_own_process:
            with interrupts.deferred():
                runtime.queue.rest(runtime.coordinator.timeout)
        return IterDataPipe.getstate_hook(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # In another process there is none, and `__iter__` says why.
        if controller := _CONTROLLERS.get(state["_key"]):
            self._controller = controller

    def __del__(self) -> None:
        """A copy that goes away must not shut down the controller that it shares."""


class ReadingService(upstream.SequentialReadingService):
    """Runs upstream's services in order, for a graph that ends in `.delta_sync(...)`.

    It shards among the stage's ranks, gives each pass a new order that a resumed run can find
    again, makes pause and `limit` reach the stage, and shuts the stage down with the loader.

    Args:
        services: By default the in-process one. No distributed one is needed.
        seed: Decides every pass's order. By default it comes from `DataLoader2.seed`, or else from
            torch's RNG, at the first pass. A restored run uses the saved one.

    Examples:
        >>> from torchdelta.dataloader2 import ReadingService
        >>> stage = IterableWrapper(range(4)).shuffle().sharding_filter().delta_sync()
        >>> with DataLoader2(stage, reading_service=ReadingService(seed=1)) as loader:
        ...     sorted(loader)
        [0, 1, 2, 3]
    """

    def __init__(
        self, *services: upstream.ReadingServiceInterface, seed: int | None = None
    ) -> None:
        super().__init__()
        self._controller: Controller | None = None
        for service in services:
            if not isinstance(service, upstream.ReadingServiceInterface):
                raise TypeError(f"ReadingService takes reading services, not {service!r}.")
        if seed is not None and not is_whole(seed):
            raise TypeError(f"`seed` must be a whole number, not {seed!r}.")
        services = services or (upstream.InProcessReadingService(),)
        self.reading_services = tuple(leaf for service in services for leaf in _leaves(service))
        self._seed, self._paused = None if seed is None else int(seed), False

    def initialize(self, datapipe: Any) -> Any:
        self._bind(datapipe)
        return super().initialize(datapipe)

    def restore(self, datapipe: Any, serialized_state: bytes) -> Any:
        self._bind(datapipe)
        return super().restore(datapipe, serialized_state)

    def initialize_iteration(self, seed_generator: Any, iter_reset_fn: Any = None) -> Any:
        controller = self._bound()
        controller.leave_pass()
        if self._paused:
            logger.warning(
                "The loader is paused. It yields nothing until its iterator's `resume()`."
            )
            self._resume()
        seed = controller.position.seed
        if seed is None:
            seed = seed_generator.generate_shared_seed() if self._seed is None else self._seed
        # Upstream's own broadcast would know nothing of the timeout, or of a rank that is gone.
        seed = int(controller.runtime.exchange("a new pass", str(seed), lambda seeds: seeds[0]))
        controller.set_seed(seed)
        # Hashed, or runs with neighbouring seeds would share their epochs' orders.
        seed_generator.seed(hash((seed, controller.upcoming_pass)) % _SEEDS)
        if not self._has_distributed:
            seed_generator.spawn(controller.runtime.coordinator.group.index, inplace=True)
        reset_fn = super().initialize_iteration(seed_generator, iter_reset_fn)
        for service in self.reading_services:
            # What workers answered during a pause would otherwise turn up in the new pass.
            consumer = getattr(service, "_worker_consumer_datapipe", None)
            for answers in getattr(consumer, "res_buffers", ()):
                answers.clear()
        return reset_fn

    def finalize(self) -> None:
        controller, self._controller = self._controller, None
        if controller is not None and controller.runtime.is_in_own_process:
            try:
                controller.shutdown(sys.exc_info()[1])
            finally:
                super().finalize()

    def _pause(self, pause_fn: Callable[[Any], Any] | None = None) -> Any:
        self._bound().runtime.pause()
        was_paused, self._paused = self._paused, True
        return pause_fn if was_paused else super()._pause(pause_fn)

    def _resume(self, resume_fn: Callable[[Any], Any] | None = None) -> Any:
        if self._paused:
            self._paused, resume_fn = False, super()._resume(resume_fn)
        self._bound().runtime.resume()
        return resume_fn

    def _bind(self, datapipe: Any) -> None:
        if not isinstance(datapipe, FullSync):
            raise TypeError(
                "ReadingService needs a graph that ends in `.delta_sync(...)`, not in "
                f"{type(datapipe).__name__}."
            )
        controller = stage.controller_of(datapipe)
        group = controller.runtime.coordinator.group
        if self._has_distributed and dist.is_initialized() and group.size < dist.get_world_size():
            raise ValueError(
                "DistributedReadingService needs every rank, and the stage has a `group`. Leave it "
                "out: ReadingService shards among the group's ranks by itself."
            )
        controller.runtime.exchange("the loader's start")
        self._controller = controller
        if not self._has_distributed:
            apply_sharding(datapipe, group.size, group.index, SHARDING_PRIORITIES.DISTRIBUTED)

    @property
    def _has_distributed(self) -> bool:
        return any(isinstance(s, upstream.DistributedReadingService) for s in self.reading_services)

    def _bound(self) -> Controller:
        if self._controller is None:
            raise RuntimeError("The loader has not started, or is shut down.")
        return self._controller


def _leaves(service: Any) -> list[Any]:
    if type(service) is upstream.SequentialReadingService:
        return [leaf for inner in service.reading_services for leaf in _leaves(inner)]
    return [service]
