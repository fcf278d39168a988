"""Where one rank's time went."""

from __future__ import annotations

from typing import TypedDict


class Stats(TypedDict):
    """Totals since the stage was built. The slow rank waits most for data and least for peers."""

    rank: int
    step: int
    data_wait_seconds: float
    peer_wait_seconds: float
    paused_seconds: float
    hook_seconds: dict[str, float]
    dropped_batches: int
