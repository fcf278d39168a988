"""The publishing hook."""

from __future__ import annotations

from datetime import timedelta
from functools import partial
from typing import Any

import torch

from torchdelta import interrupts
from torchdelta.pipeline import Boundary
from torchdelta.publish.recorder import PublishRecorder
from torchdelta.snapshot.hook import VersionHook
from torchdelta.storage.codecs import CODECS
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.tensors import dtype_name
from torchdelta.tracking import ModelDeltaTracker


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
    ) -> None:
        codec: Any = dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype
        if codec not in (None, *CODECS):
            raise ValueError(f"`dtype` must be None or one of {list(CODECS)}, not {dtype!r}.")
        recorder = partial(PublishRecorder, codec=codec)
        super().__init__(
            path, tracker, recorder, every=every, keep=keep, storage_options=storage_options
        )

    def __call__(self, boundary: Boundary) -> None:
        self._publish(boundary.step)

    def publish(self, step: int | None = None) -> None:
        """Publishes now, and writes behind training.

        Collective, from the training thread; from another, it waits for the step to end. With no
        stage, `step` names the version, and is by default one more than the last.
        Raises CheckpointError on all ranks if the write before it failed.
        """
        self._publish(step)

    def _publish(self, step: int | None) -> None:
        with interrupts.deferred(), self._together("publishing") as meeting:
            self._settle()
            self._capture(meeting, self._step_for(step), {})
