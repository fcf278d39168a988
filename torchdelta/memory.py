"""How much memory this rank may take, beyond what it has, with no risk of being killed for it."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_SHARE = 0.5  # Of what is free. The program's own needs vary too.
_FRESH_SECONDS = 10

# For cgroups 2 and 1: the folder, the limit, the use, and the part of it that can be reclaimed.
_CGROUPS = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def spare_bytes(ranks: int, held: int = 0) -> int:
    """This rank's share of what is free, or would be without the bytes that it has `held`.

    Unless the launcher says otherwise, all `ranks` may be on this host.
    """
    given = os.environ.get("LOCAL_WORLD_SIZE", "")
    sharing = max(1, int(given) if given.isdecimal() else ranks)
    free = _free_bytes(time.monotonic() // _FRESH_SECONDS, held)
    return int(_SHARE * (free / sharing + held))


@functools.lru_cache(maxsize=4)
def _free_bytes(*_fresh_for: float) -> int:
    return max(0, min([psutil.virtual_memory().available, *_free_in_cgroups()]))


def _free_in_cgroups() -> Iterator[int]:
    """Under each limit of this process's container or job, and of those around it."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    own = {Path(line.rpartition(":/")[2]) for line in lines}
    for top, limit, used, reclaimable in _CGROUPS:
        for folder in {_CGROUP_ROOT / top / each for path in own for each in (path, *path.parents)}:
            with suppress(OSError, ValueError):  # It has no such limit.
                most, now = (int((folder / name).read_text()) for name in (limit, used))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield most - now + int(counts.get(reclaimable, 0))
