"""Going on with a DistributedSampler's epoch on another number of ranks.

Its order depends on its seed, the epoch and the length alone, and rank r of N takes every Nth
entry. The stage keeps the ranks in step, so what they have trained is a prefix of that order.
"""

from __future__ import annotations

import copy
from typing import Any, TypedDict

from torch.utils.data import DistributedSampler

from torchdelta.errors import PositionError

_ITERATED_ALIKE = (DistributedSampler.__module__, "torchdata.stateful_dataloader.sampler")


class ShardRecord(TypedDict):
    """This `rank` of `replicas` takes its share of the order from entry `base` on."""

    order: dict[str, int]
    replicas: int
    rank: int
    base: int


def record_of(sampler: Any, base: int = 0) -> ShardRecord | None:
    if not isinstance(sampler, DistributedSampler):
        return None
    if type(sampler).__iter__.__module__ not in _ITERATED_ALIKE:
        return None
    order = {"length": len(sampler.dataset), "shuffle": int(sampler.shuffle)}  # type: ignore[arg-type]
    if sampler.shuffle:
        order |= {"seed": int(sampler.seed), "epoch": int(sampler.epoch)}
    return ShardRecord(
        order=order, replicas=int(sampler.num_replicas), rank=int(sampler.rank), base=base
    )


def go_on(
    saved: ShardRecord, done: int, sampler: Any, *, is_foreign: bool
) -> tuple[ShardRecord | None, bool]:
    """The sampler's record, and whether it has a new share, which begins after all that is done."""
    own = record_of(sampler, saved["base"])
    is_moved = is_foreign or bool(own and own["replicas"] != saved["replicas"])
    if not (is_moved or saved["base"]):
        return own, False
    if own is None or own["order"] != saved["order"]:
        raise PositionError(
            f"the position is in the order of a DistributedSampler with {saved['order']}, and the "
            f"loader has {own['order'] if own else 'no such sampler'}. Build it as it was, with "
            "`num_replicas=1, rank=0` in a single process. To train this epoch again "
            "instead, call `restart_epoch()` on the stage after restoring."
        )
    own["base"] += done * saved["replicas"] if is_moved else 0
    return own, is_moved


def remainder(sampler: Any, record: ShardRecord | None) -> Any:
    """This rank's indices, padded or cut at the tail as the sampler would."""
    if not (record and record["base"]):
        return sampler
    whole, length = copy.copy(sampler), len(sampler.dataset)
    whole.num_replicas, whole.rank, whole.num_samples, whole.total_size = 1, 0, length, length
    order = list(DistributedSampler.__iter__(whole))
    left, size = max(0, length - record["base"]), record["replicas"]
    count = left // size if sampler.drop_last else -(-left // size)
    first = record["base"] + record["rank"]
    own = order[first::size][:count]
    return own if len(own) == count else [*own, order[(first + len(own) * size) % length]]
