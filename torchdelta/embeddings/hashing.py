"""What an id and a seed alone decide. Stored tables depend on these bits: never change them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from torchdelta.arrays import Floats, Ints

_GOLDEN = 0x9E3779B97F4A7C15


def scramble(ids: Ints, seed: int = 0) -> NDArray[np.uint64]:
    """A one-to-one hash, which spreads consecutive ids as well as random ones."""
    return _mix(ids.view(np.uint64) + np.uint64((seed + 1) * _GOLDEN % 2**64))


def buckets_of(ids: Ints, seed: int, num_buckets: int) -> Ints:
    high = scramble(ids, seed) >> np.uint64(32)
    return (high * np.uint64(num_buckets) >> np.uint64(32)).view(np.int64)


def split_evenly(total: int, parts: int) -> Ints:
    """The `parts + 1` edges of consecutive ranges whose sizes differ by at most one."""
    return np.arange(parts + 1, dtype=np.int64) * total // parts


def initial_rows(ids: Ints, seed: int, width: int, bound: float) -> Floats:
    """Uniform within `bound` of zero: a normal draw needs a logarithm, whose bits vary by CPU."""
    words = np.arange(1, (width + 3) // 4 + 1, dtype=np.uint64) * np.uint64(_GOLDEN)
    bits = _mix(scramble(ids, seed)[:, None] + words).astype("<u8", copy=False)
    rows = bits.view("<i2")[:, :width].astype(np.float32)
    rows *= np.float32(bound / 2**15)
    return rows


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
