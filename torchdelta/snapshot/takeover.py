"""Becoming a log's one writer. The leader does it for all ranks."""

from __future__ import annotations

import logging
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from torchdelta.errors import CheckpointError, Damaged, Unusable
from torchdelta.snapshot.local_plan import Policy
from torchdelta.snapshot.planner import Growth
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.read_plan import ReadPlan

logger = logging.getLogger("torchdelta")


def take_over(
    log: VersionLog, token: str, policy: Policy, head: Manifest | None, *, has_restored: bool
) -> tuple[int, bool, bytes | None, int | None]:
    """Returns the next number, whether the head is there, what it joins, and the highest step.

    What it joins, if anything, is a Manifest and its Growth, as JSON.
    """
    with log.writing():
        newest = next(log.newest_first(), 0)
        joined = _join(log, policy, newest) if newest and not has_restored else None
        head, highest = joined[0] if joined else head, _highest_step(log)
        log.take_over(token, newest, head.number if head else None)
        # Until now the writer before us may have been deleting old versions.
        has_head = head is not None and log.has(head.number)
    encoded = msgspec.json.encode(joined) if joined and has_head else None
    return newest + 1, has_head, encoded, highest


def growth_of(plan: ReadPlan) -> Growth:
    """For a chain that another run wrote."""
    return Growth(plan.depth, plan.patch_bytes, plan.patch_bytes)


def _highest_step(log: VersionLog) -> int | None:
    for number in log.newest_first():
        with suppress(Unusable):
            manifest = log.manifest(number)
            return max(manifest.step, manifest.highest_step or 0)
    return None


def _join(log: VersionLog, policy: Policy, newest: int) -> tuple[Manifest, Growth] | None:
    """Meets versions that this writer has not restored. Returns the one to build on, if any."""
    try:
        manifest = log.manifest(newest)
        if manifest.purpose != policy.purpose:
            raise CheckpointError(
                f"{log} holds {manifest.purpose} versions. Give checkpoints and publishing a "
                "directory each."
            )
        if not policy.joins_log:
            raise CheckpointError(
                f"{log} holds another run's checkpoints, up to step {manifest.step:,}. "
                "Call `restore` to go on from them, or choose an empty directory."
            )
        growth = growth_of(ReadPlan(log, manifest, manifest.tensors))
    except Damaged as error:
        if not policy.joins_log:
            raise
        logger.warning("%s Publishing starts again from a base.", error)
        return None
    return replace(manifest, parts=(), base_parts=None), growth
