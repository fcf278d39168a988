"""Joining a gloo job in which sparse gradients cannot corrupt the heap.

Each of gloo's two worker threads notes the name of its last operation in one string, without a
lock. A sparse all-reduce has a name long enough to live on the heap, where both may free it.
"""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch.distributed as dist


class _OneWorkerGloo(dist.ProcessGroupGloo):
    def __init__(self, store: dist.Store, rank: int, size: int, **settings: Any) -> None:
        # A group of one yields torch's own choice of network devices.
        options: Any = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, **settings).options
        options._threads = 1
        super().__init__(store, rank, size, options)


def init_gloo(init_method: str | None = None, **settings: Any) -> None:
    """`init_process_group("gloo", ...)` with one worker thread, for which it has no argument."""
    with mock.patch.object(dist.distributed_c10d, "ProcessGroupGloo", _OneWorkerGloo):
        dist.init_process_group("gloo", init_method, **settings)
