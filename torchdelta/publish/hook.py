"""The publishing hook."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchdelta import interrupts
from torchdelta.arguments import magnitude
from torchdelta.checkpoint.base import VersionHook
from torchdelta.errors import Unwinding
from torchdelta.pipeline import rng
from torchdelta.pipeline.hooks import Boundary
from torchdelta.pipeline.stage import controller_of
from torchdelta.snapshot.local_plan import PUBLICATION
from torchdelta.snapshot.quota import RowQuota
from torchdelta.storage.codecs import CODECS
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.tensors import dtype_name
from torchdelta.tracking.base import ModelDeltaTracker

logger = logging.getLogger("torchdelta")


class DeltaPublish(VersionHook):
    """A hook that writes the model's changes for Subscribers, behind training.

    A version with NaN or infinite weights is not committed, and fails as any write does.

    Args:
        path: A directory or an fsspec URL that all ranks share. It may have versions already.
        tracker: Its model is what is published, with rank 0's buffers.
        every: A number of steps or a timedelta. An epoch's end is published too.
        dtype: "float16", "bfloat16" or row-wise "int8", for table rows. None loses nothing.
        keep: How many of the newest versions stay readable; None for all.
        storage_options: For fsspec, and `retry_seconds`: how long to try a store that is down.
        group: With no stage, the ranks that publish together; by default all.
        timeout: With no stage, the seconds to wait for a rank or for a write; by default 1800.
        memory_budget: The bytes that this rank may take for copies, to write them behind training.
            By default, its share of half the free memory.
        gate: Called on all ranks with the Boundary, before each version. If any returns False,
            nothing is published, and the rows stay dirty.
        budget: The share of each table's rows that a delta may have, those that moved most. The
            others wait. Closing the publisher sends them all, and so is collective.

    Examples:
        >>> publisher = td.DeltaPublish("runs/serve", tracker, every=1, dtype="int8", keep=20)
        >>> with td.FullSync(loader, tracker=tracker, hooks=[publisher]) as batches:
        ...     for batch in batches:
        ...         train_step(batch)
        >>> publisher.stats()["versions"]
        4
    """

    catches_up = True

    def __init__(
        self,
        path: PathLike,
        tracker: ModelDeltaTracker,
        *,
        every: int | timedelta,
        dtype: str | torch.dtype | None = None,
        keep: int | None = None,
        storage_options: StorageOptions = None,
        group: dist.ProcessGroup | None = None,
        timeout: float | timedelta | None = None,
        memory_budget: int | None = None,
        gate: Callable[[Boundary], bool] | None = None,
        budget: float | None = None,
    ) -> None:
        if gate is not None and not callable(gate):
            raise TypeError(f"`gate` must be a function of a Boundary, not {gate!r}.")
        if budget is not None and not 0 < magnitude("budget", budget) <= 1:
            raise ValueError(f"`budget` must be a share above 0 and up to 1, not {budget!r}.")
        self._gate, self._is_shut, self._is_done = gate, False, False
        self._is_unwinding = Unwinding()
        codec: Any = dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype
        if codec not in (None, *CODECS):
            raise ValueError(f"`dtype` must be None or one of {list(CODECS)}, not {dtype!r}.")
        super().__init__(
            *(path, tracker, replace(PUBLICATION, codec=codec, share=budget)),
            every=every,
            keep=keep,
            storage_options=storage_options,
            group=group,
            timeout=timeout,
            memory_budget=memory_budget,
        )

    def publish(self, step: int | None = None) -> bool:
        """Publishes now, and writes behind training. Returns False if the gate said no.

        Collective, from the training thread; from another, it waits for the step to end. With no
        stage, `step` names the version, and is by default one more than the last.
        Raises CheckpointError on all ranks if the write before it failed.
        """
        return self._publish(self._checked_step(step))

    def maybe_publish(self, step: int) -> bool:
        """Does what a stage's boundary would, for a loop that has none. Returns whether it did.

        Call it on all ranks after each step, on the training thread. Raises CheckpointError on all
        of them if the write before it failed.
        """
        return self._maybe_write(step)

    def close(self) -> None:
        """Sends any rows that a budget has held back, and then waits for the last write."""
        has_peers = self._stage is None or controller_of(self._stage).runtime.is_live
        try:
            if has_peers and not self._is_unwinding:
                self._finish()
        finally:
            self._is_done = True
            super().close()

    def _at_boundary(self, boundary: Boundary) -> bool:
        return self._publish(boundary.step, boundary)

    @property
    def _has_last_version(self) -> bool:
        return self._engine.quota is not None and not self._is_done

    def _finish(self) -> None:
        if self._engine.quota and self._has_last_version:
            self._send_waiting_rows(self._engine.quota)
        if self._has_named_data:  # Its job is not done until this is durable.
            self.wait()

    def _send_waiting_rows(self, quota: RowQuota) -> None:
        with interrupts.deferred(), self._together("the last version", confirm=False) as ranks:
            self._wait_for_write()
            step = self._step_for(self._step)
            is_behind = quota.has_waiting_rows or self._is_shut or not self._schedule.is_done(step)
            is_needed = ranks.exchange(bool(self._engine.head) and is_behind, any)
        quota.is_lifted = True
        try:
            if is_needed:
                self._publish(step)
                self.wait()
        finally:
            quota.is_lifted = False

    def _write_now(self, step: int) -> None:
        self._publish(step)

    def _publish(self, step: int | None, at: Boundary | None = None) -> bool:
        self._is_done = False
        if self._gate is None:
            return self._write("publishing", step)
        with interrupts.deferred(), self._together("the gate", confirm=False) as coordinator:
            if step is None and not self._stage:
                self._wait_for_write()
            step, epoch = self._step_for(step), self._stage.epoch if self._stage else 0
            # It may run again after a resume, so training must not see what it draws.
            with rng.preserved(), interrupts.allowed():
                verdict = self._gate(replace(at or Boundary(step, epoch), step=step))
            if verdict is None:
                raise TypeError("`gate` returned None. Have it return True to publish, or False.")
            is_open = coordinator.exchange(bool(verdict), all)
        if not (is_open or self._is_shut):
            logger.warning("The gate has stopped step %d. Replicas keep their last version.", step)
        self._is_shut = not is_open
        if is_open:
            return self._write("publishing", step)
        self._step, self._overdue = step, False
        self._stored(step)
        return False
