"""The memory in which one hook stages its versions."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchdelta.config import CONFIG
from torchdelta.memory import spare_bytes
from torchdelta.storage.buffers import StagingBuffer, bytes_held


class Budget:
    """Two buffers that share a limit: for the copies made before a plan, and for those after it.

    Args:
        most_bytes: The user's limit, in place of a share of the free memory.
    """

    def __init__(self, most_bytes: int | None) -> None:
        self.whole, self.rows = StagingBuffer(), StagingBuffer()
        self._most_bytes = most_bytes

    def measure(self, ranks: int) -> int:
        """What both may have for one version: at least a file. It frees them if they have more."""
        own, most = self.whole.held + self.rows.held, self._most_bytes
        if most is None:
            held = bytes_held()
            most = spare_bytes(ranks, held) - (held - own)
        if own > (most := max(most, CONFIG.file_bytes)):
            self.release()
        return most

    def pin_for(self, devices: Sequence[torch.device]) -> None:
        self.whole.pin_for(devices)
        self.rows.pin_for(devices)

    def release(self) -> None:
        self.whole.release()
        self.rows.release()
