"""TorchRec's train pipelines, which pull batches ahead of the one that they train."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torchrec.distributed.train_pipeline import TrainPipeline

from torchdelta.pipeline.stage import Stage, controller_of


def progress(pipeline: TrainPipeline, batches: Stage) -> Iterator[Any]:
    """Trains one epoch, and yields each step's output. A step ends when the next is asked for.

    Collective, on the training thread. `batches` must have `auto_boundary=False`, or it raises
    ValueError. After a restore inside the loop, it goes on from the step restored.
    """
    if not isinstance(batches, Stage):
        raise TypeError(f"`batches` must be the FullSync stage, not {type(batches).__name__}.")
    if controller_of(batches).auto_boundary:
        raise ValueError(
            "A pipeline pulls batches ahead, and a checkpoint would count them as trained. Build "
            "the stage with `auto_boundary=False`."
        )
    return _outputs(pipeline, batches)


def _outputs(pipeline: TrainPipeline, batches: Any) -> Iterator[Any]:
    pipeline.reset()  # It may hold batches of a pass that was given up, or think the data ended.
    source, rewinds = iter(batches), controller_of(batches).rewinds
    while True:
        try:
            output = pipeline.progress(source)
        except StopIteration:
            return
        yield output
        if rewinds == controller_of(batches).rewinds:
            batches.step_done()
        if rewinds != (now := controller_of(batches).rewinds):  # What it pulled ahead is void.
            pipeline.reset()
            source, rewinds = iter(batches), now
