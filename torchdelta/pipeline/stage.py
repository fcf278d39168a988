"""FullSync, and the public face that it shares with its torchdata forms."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypedDict, TypeVar

import torch.distributed as dist
from torch.utils.data import IterDataPipe

from torchdelta import interrupts
from torchdelta.arguments import (
    DataId,
    optional_data_id,
    optional_group,
    timeout_seconds,
    whole_number,
)
from torchdelta.coordination.coordinator import DEFAULT_TIMEOUT, Coordinator
from torchdelta.errors import TorchDeltaError
from torchdelta.pipeline.controller import Controller
from torchdelta.pipeline.hooks import Boundary, named_hooks
from torchdelta.tracking.base import ModelDeltaTracker

S = TypeVar("S", bound="Stage")


class Stats(TypedDict):
    """Totals since the stage was built. The slow rank waits most for data and least for peers."""

    rank: int
    step: int
    data_wait_seconds: float
    peer_wait_seconds: float
    paused_seconds: float
    hook_seconds: dict[str, float]
    dropped_batches: int


class Stage:
    """All of FullSync but the way it is iterated. Calls are local unless they say otherwise."""

    source: Any
    _controller: Controller

    def __init__(
        self,
        source: Any,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        *,
        tracker: ModelDeltaTracker | None = None,
        hooks: Iterable[Callable[[Boundary], object]] = (),
        prefetch: int | None = None,
        group: dist.ProcessGroup | None = None,
        pause_timeout: float | timedelta = DEFAULT_TIMEOUT,
        auto_boundary: bool = True,
        data_id: DataId = None,
    ) -> None:
        if not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
            raise TypeError(f"`source` must be iterable, like a DataLoader, not {source!r}.")
        if tracker is not None and not isinstance(tracker, ModelDeltaTracker):
            raise TypeError(f"`tracker` must be a ModelDeltaTracker, not {type(tracker).__name__}.")
        prefetch = None if prefetch is None else whole_number("prefetch", prefetch, low=0)
        data_id = optional_data_id(data_id)
        timeout = timeout_seconds("timeout", timeout)
        pause_timeout = timeout_seconds("pause_timeout", pause_timeout)
        coordinator = Coordinator(
            *(optional_group(group), "stage", timeout, pause_timeout),
            exchange_timeout=2 * (timeout + pause_timeout),  # For when the rounds cannot time it.
            is_supervised=True,
        )
        named = named_hooks(hooks)
        self.source = source
        self._controller = Controller(
            source,
            coordinator,
            tracker,
            named,
            prefetch=prefetch,
            auto_boundary=auto_boundary,
            data_id=data_id,
        )
        for hook in named.values():
            hook.attach(self)

    @property
    def step(self) -> int:
        """The batches handed over in all epochs, or the `step_done()` calls."""
        return self._controller.position.step

    @property
    def epoch(self) -> int:
        """The epochs of this data that have run to their end."""
        return self._controller.position.epoch

    def step_done(self) -> None:
        """With `auto_boundary=False`: the oldest batch pulled is trained. Runs the hooks.

        Collective, on the training thread. Raises what a hook raises, or PeerFailedError.
        """
        self._controller.step_done()

    def pause(self) -> None:
        """Stops fetching and hand-overs on this rank, and the clocks on all. From any thread.

        Returns once no fetch is in flight, or raises SyncTimeoutError after `timeout`.
        """
        self._controller.runtime.pause()

    def resume(self) -> None:
        """Undoes `pause()`, however often it was called. From any thread; never blocks."""
        self._controller.runtime.resume()

    def paused(self) -> AbstractContextManager[None]:
        """A pause for the length of a `with` block. Blocks may nest, and `resume()` ends none."""
        return self._controller.runtime.paused()

    def state_dict(self) -> dict[str, Any]:
        """This rank's position and RNG, as a copy that counts the batch in hand as done."""
        return self._controller.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from `state`. Raises TorchDeltaError inside a pass."""
        if self._controller.in_loop:
            raise TorchDeltaError(
                "the state was loaded after `iter()`, and that pass has not ended. Call "
                "`load_state_dict` before the loop, or drop the iterator first."
            )
        self._controller.load(state)

    def restart_epoch(self) -> None:
        """Forgets the place within the epoch, keeping `step` and `epoch`. Call it on all ranks."""
        self._controller.restart_epoch()

    def stats(self) -> Stats:
        """This rank's waits, hook times and dropped batches. From any thread; never blocks."""
        runtime = self._controller.runtime
        return Stats(
            rank=runtime.coordinator.group.rank,
            step=self.step,
            data_wait_seconds=runtime.data_wait,
            peer_wait_seconds=runtime.peer_wait + runtime.coordinator.wait_seconds,
            paused_seconds=runtime.queue.paused_seconds,
            hook_seconds=dict(self._controller.runner.seconds),
            dropped_batches=runtime.dropped,
        )

    def gather_stats(self) -> list[Stats]:
        """Every rank's `stats()`. Collective, on the training thread, before shutdown."""
        with interrupts.deferred():
            return list(self._controller.runtime.exchange("gather_stats()", self.stats()))

    def shutdown(self) -> None:
        """Ends the helper threads, and closes the hooks, which wait for their last writes.

        From any thread, any number of times. Raises CheckpointError if a last write failed.
        """
        self._controller.shutdown()

    def __len__(self) -> int:
        """The source's length. Raises TypeError if it has none."""
        try:
            return len(self.source)
        except NotImplementedError as error:
            raise TypeError(f"a {type(self.source).__name__} has no len()") from error

    def __bool__(self) -> bool:
        return True

    def __enter__(self: S) -> S:
        self._controller.adopt_thread()
        self._controller.runtime.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._controller.shutdown(error)
        if error is None:
            self._controller.warn_if_unused()


class FullSync(Stage, IterDataPipe[Any]):
    """The last stage of an input pipeline: all ranks get a batch, or none does.

    Iterating is collective. It raises SyncTimeoutError or PeerFailedError alike on all ranks.

    Args:
        source: Any iterable. A map-style DataLoader, or one with `state_dict`, needs no replay.
        timeout: The seconds that ranks wait for each other's batch, pauses and hooks aside.
            By default 1800, as is `pause_timeout`.
        tracker: Sees each batch as it is handed over.
        hooks: Run in order at each boundary for which they are due.
        prefetch: How many batches to fetch ahead. With 0, each is fetched on demand. By default it
            is 4 for a source where that cannot change what the loop sees, and else 0.
        group: The ranks that take part; by default all. Only they build the stage.
        pause_timeout: The seconds for which pauses and hooks may hold up one step.
        auto_boundary: False for a trainer that pulls batches ahead and calls `step_done()`.
        data_id: Names this run's data, such as a date. A restore under a new name starts epoch 0
            of it, and one under a name that was finished trains nothing.

    Examples:
        >>> with td.FullSync(loader, timeout=60) as batches:
        ...     for batch in batches:
        ...         train_step(batch)
        >>> batches.step, batches.epoch
        (4, 1)
    """

    def __iter__(self) -> Iterator[Any]:
        return self._controller.begin(self.source)


def controller_of(stage: Stage) -> Controller:
    """For this library's own hooks and adapters."""
    return stage._controller
