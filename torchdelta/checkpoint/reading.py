"""Reading a model out of a log, with no trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import torch

from torchdelta.arguments import optional_step
from torchdelta.checkpoint.choosing import choose
from torchdelta.errors import CheckpointError
from torchdelta.pipeline.meeting import Meeting
from torchdelta.snapshot.stored import StoredModel
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.log import SearchedLog, VersionLog
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.tensors import Spec, blank

T = TypeVar("T")


def load_state_dict(
    path: PathLike, step: int | None = None, *, storage_options: StorageOptions = None
) -> dict[str, Any]:
    """The model's plain state dict at `step`, or the newest, on the CPU, with rank 0's buffers.

    Local: it needs no process group. It reads published versions too. A KV table's rows come as
    its `ids` and `records`. Raises CheckpointError if there is no such step or it is damaged.
    """
    stored = open_version(
        VersionLog(path, storage_options), step, partial(StoredModel, pinned=True)
    )
    state, first_keys = dict(stored.state), dict[object, str]()
    for key, (spec, blocks) in stored.tensors().items():
        first = first_keys.setdefault(id(stored.state[key]) if key in stored.state else key, key)
        state[key] = _joined(spec, blocks) if first == key else state[first]  # Tied, as they were.
    return state


def open_version(log: VersionLog, step: int | None, read: Callable[[VersionLog, int], T]) -> T:
    """What `read` makes of the number of the newest version, or of the newest at `step`."""
    step, log = optional_step(step), SearchedLog(log)
    opened = choose(Meeting.alone(), log, step, partial(read, log), fallback=None)
    if opened is None:
        raise CheckpointError(f"{log} has no versions. Check the path.")
    return opened


def open_manifest(log: VersionLog, step: int | None) -> Manifest:
    return open_version(log, step, lambda searched, number: searched.manifest(number))


def _joined(spec: Spec, blocks: Iterable[torch.Tensor]) -> torch.Tensor:
    """As `torch.cat`, but with only one block in memory at a time."""
    whole, filled = blank(spec), 0
    for block in blocks:
        whole.view(-1)[filled : filled + block.numel()] = block.flatten()
        filled += block.numel()
    return whole
