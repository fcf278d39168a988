"""The publishing hook."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchdelta.checkpoint.base import VersionHook
from torchdelta.pipeline.hooks import Boundary
from torchdelta.snapshot.local_plan import PUBLICATION
from torchdelta.storage.codecs import CODECS
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.tensors import dtype_name
from torchdelta.tracking.base import ModelDeltaTracker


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
    ) -> None:
        codec: Any = dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype
        if codec not in (None, *CODECS):
            raise ValueError(f"`dtype` must be None or one of {list(CODECS)}, not {dtype!r}.")
        super().__init__(
            *(path, tracker, replace(PUBLICATION, codec=codec)),
            every=every,
            keep=keep,
            storage_options=storage_options,
            group=group,
            timeout=timeout,
            memory_budget=memory_budget,
        )

    def publish(self, step: int | None = None) -> None:
        """Publishes now, and writes behind training.

        Collective, from the training thread; from another, it waits for the step to end. With no
        stage, `step` names the version, and is by default one more than the last.
        Raises CheckpointError on all ranks if the write before it failed.
        """
        self._write("publishing", self._checked_step(step))

    def maybe_publish(self, step: int) -> bool:
        """Does what a stage's boundary would, for a loop that has none. Returns whether it did.

        Call it on all ranks after each step, on the training thread. Raises CheckpointError on all
        of them if the write before it failed.
        """
        return self._maybe_write(step)

    def _at_boundary(self, boundary: Boundary) -> bool:
        return self._write("publishing", boundary.step)
