"""Noticing that a source draws from the global RNG, when the user has it fetched ahead."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torchdelta.pipeline import rng

logger = logging.getLogger("torchdelta")

_PROBES = 16  # Each costs some tens of microseconds.


class RaceProbe:
    """While the trainer waits, any draw must be the source's."""

    def __init__(self, *, enabled: bool) -> None:
        self._left = _PROBES if enabled else 0

    @property
    def is_untried(self) -> bool:
        return self._left == _PROBES

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._left:
            yield
            return
        self._left -= 1
        before = rng.global_digest()
        yield
        if rng.global_digest() != before:
            self._left = 0
            logger.warning(
                "The source draws from the global RNG while it is prefetched, which races with the "
                "trainer's own draws, such as dropout. For runs that repeat exactly, leave "
                "`prefetch` out, or give the source its own generator or workers."
            )
