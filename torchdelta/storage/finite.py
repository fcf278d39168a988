"""Telling whether a model has diverged: whether a parameter has a NaN or an infinity."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch

from torchdelta.errors import Unusable
from torchdelta.storage.blocks import blocks_of, read_block
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest, is_of_model


def is_finite(values: torch.Tensor) -> bool:
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    if not values.is_floating_point() or not values.numel():
        return True
    values = values if values.itemsize > 1 else values.float()
    # Neither takes a temporary of the tensor's size. The sum is quicker, but can overflow.
    return math.isfinite(values.sum()) or all(map(math.isfinite, torch.aminmax(values)))


def count_non_finite(log: VersionLog, manifest: Manifest) -> float:
    """How many parameters have any. Where the manifest does not say, this reads the model.

    A version that is damaged counts as worse than any other.
    """
    if manifest.non_finite is not None:
        return len(manifest.non_finite)
    try:
        chain = Chain(log, manifest, wanted=is_of_model, pinned=False)
        return sum(not _is_finite_in(chain, name) for name in chain.specs)
    except Unusable:
        return math.inf


def last_finite(newest_first: Iterable[int], count: Callable[[int], float]) -> int | None:
    """The newest of these versions that is finite, or else the newest of those that come closest.

    A model may hold an infinity on purpose, as in a mask, and still diverge.
    """
    best, least = None, math.inf
    for number in newest_first:
        if (found := count(number)) < least:
            best, least = number, found
        if not least:
            break
    return best


def way_back(log: VersionLog, diverged: Manifest) -> Manifest | None:
    """The last finite version, unless it is no better than `diverged`."""

    def count(number: int) -> float:
        try:
            return count_non_finite(log, log.manifest(number))
        except Unusable:
            return math.inf

    best = last_finite(log.newest_first(), count)
    is_better = best is not None and count(best) < len(diverged.non_finite or ())
    return log.manifest(best) if best and is_better else None


def _is_finite_in(chain: Chain, name: str) -> bool:
    return all(is_finite(read_block(chain, name, *block)[1]) for block in blocks_of(chain, name))
