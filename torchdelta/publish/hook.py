"""The publishing hook."""

from __future__ import annotations

from datetime import timedelta

from torchdelta.capture.hook import VersionHook
from torchdelta.capture.recorder import PUBLISH
from torchdelta.pipeline import Boundary
from torchdelta.storage.directory import PathLike
from torchdelta.tracking import ModelDeltaTracker


class DeltaPublish(VersionHook):
    """A hook that writes the model's changes for Subscribers, behind training.

    Args:
        path: A directory or an fsspec URL that all ranks share. It may have versions already.
        tracker: Its model is what is published, with rank 0's buffers.
        every: A number of steps or a timedelta. An epoch's end is published too.
        keep: How many of the newest versions stay readable; None for all.
    """

    def __init__(
        self,
        path: PathLike,
        tracker: ModelDeltaTracker,
        *,
        every: int | timedelta,
        keep: int | None = None,
    ) -> None:
        super().__init__(path, tracker, PUBLISH, every=every, keep=keep)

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
        with self._together("publishing") as meeting:
            self.wait()
            self._capture(meeting, self._step_for(step), {})
