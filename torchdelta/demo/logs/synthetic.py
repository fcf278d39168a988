"""A made-up log with something in it to learn."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from torchdelta.demo.logs.interactions import Interactions

# At the default size, about 20,000 of these users and 10,000 of these items are drawn.
_USERS, _ITEMS = 40_000, 11_500
_RANK = 4


def synthetic_log(rows: int = 60_000, seed: int = 0) -> Interactions:
    """Ratings from 1 to 10, made of a user's bias, an item's bias, low-rank taste and noise."""
    if rows < 1:
        raise ValueError(f"rows must be at least 1, not {rows}")
    rng = np.random.default_rng(seed)
    users, raw_users = _draw_skewed(rng, _USERS, rows)
    items, raw_items = _draw_skewed(rng, _ITEMS, rows)
    num_users, num_items = len(raw_users), len(raw_items)
    bias = rng.normal(0, 1.0, num_users)[users] + rng.normal(0, 1.2, num_items)[items]
    tastes = rng.normal(0, 0.5, (num_users, _RANK))[users]
    traits = rng.normal(0, 0.5, (num_items, _RANK))[items]
    scores = 5.8 + bias + (tastes * traits).sum(axis=1) + rng.normal(0, 1.5, rows)
    ratings = scores.round().clip(1, 10).astype(np.float32)
    return Interactions(users, items, ratings, raw_users, raw_items)


def _draw_skewed(
    rng: np.random.Generator, size: int, rows: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Dense codes with power-law popularity, and the id behind each."""
    # Shuffled, so that the popular rows of a table do not all fall in its first shard.
    weights = rng.permutation(np.arange(10, size + 10) ** -0.85)
    drawn = rng.choice(size, rows, p=weights / weights.sum())
    distinct, codes = np.unique(drawn, return_inverse=True)
    return codes.astype(np.int64), distinct.astype(np.int64)
