"""Which sources can be read ahead of the loop without changing what it sees."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import data
from torch.utils.data.dataloader import _InfiniteConstantSampler

from torchdelta.pipeline.rng import generators_of

_DEFAULT_DEPTH = 4

# Types match exactly, because a subclass may do anything.
_SEQUENCES = (list, tuple, range, torch.Tensor)
# From the global RNG, these draw only when the loader is opened, while the trainer waits.
_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    _InfiniteConstantSampler,
)


def default_prefetch(source: Any) -> int:
    """How many batches to fetch ahead when the user has not said.

    An unknown source may refill a buffer that the loop still holds, draw from a generator that the
    loop draws from too, or depend on what the loop has done. It gets 0.
    """
    if type(source) is data.DataLoader:
        # Persistent workers would carry the draws for batches that a `break` gives up.
        has_own_workers = source.num_workers > 0 and not source.persistent_workers
        sampler = source.sampler if source.batch_sampler is None else source.batch_sampler
        is_safe = has_own_workers and _draws_at_once(sampler) and not generators_of(source)
    else:
        is_safe = type(source) in _SEQUENCES
    return _DEFAULT_DEPTH if is_safe else 0


def _draws_at_once(sampler: Any) -> bool:
    if type(sampler) is data.BatchSampler:
        return _draws_at_once(sampler.sampler)
    return type(sampler) in (*_SAMPLERS, *_SEQUENCES)
