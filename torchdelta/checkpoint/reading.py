"""Reading a model out of a log, with no trainer."""

from __future__ import annotations

from typing import Any

from torchdelta.capture.hook import checked_step
from torchdelta.capture.loading import is_of_model
from torchdelta.checkpoint.choosing import choose
from torchdelta.errors import CheckpointError
from torchdelta.pipeline.meeting import Meeting
from torchdelta.storage.chain import Chain
from torchdelta.storage.directory import PathLike
from torchdelta.storage.log import SearchedLog, VersionLog
from torchdelta.storage.tensors import Shard, blank


def load_state_dict(path: PathLike, step: int | None = None) -> dict[str, Any]:
    """The model's plain state dict at `step`, or the newest, on the CPU, with rank 0's buffers.

    Local: it needs no process group. It reads published versions too. Raises CheckpointError if
    there is no such step or it is damaged.
    """
    log, step = SearchedLog(VersionLog(path)), None if step is None else checked_step(step)

    def read(number: int) -> Chain:
        return Chain(log, log.manifest(number), wanted=is_of_model)

    chain = choose(Meeting.alone(), log, step, read, fallback=None)
    if chain is None:
        raise CheckpointError(f"{log} has no versions. Check the path.")
    tensors = {name: blank(spec) for name, spec in chain.specs.items()}
    chain.fill({name: [Shard.whole(tensor)] for name, tensor in tensors.items()})
    return dict(chain.state(tensors, "model")["model"])
