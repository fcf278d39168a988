"""What a log becomes, and the error for one that cannot be used."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchdelta.errors import TorchDeltaError


class LogError(TorchDeltaError):
    """An interaction log is unreadable, ambiguous or of no use for training."""


@dataclass(frozen=True, eq=False)
class Interactions:
    """Ratings in time order. Users and items are numbered from 0, without gaps."""

    users: NDArray[np.int64]
    items: NDArray[np.int64]
    ratings: NDArray[np.float32]
    raw_users: NDArray[np.int64]  # Each user's id in the log, or its hash if that is text.
    raw_items: NDArray[np.int64]
    skipped: int = 0  # rows without a user or an item

    @property
    def rows(self) -> int:
        return len(self.ratings)

    @property
    def num_users(self) -> int:
        return len(self.raw_users)

    @property
    def num_items(self) -> int:
        return len(self.raw_items)

    def labels(self, threshold: float | None = None) -> NDArray[np.float32]:
        """1 where the rating is at least `threshold` (by default the median), else 0.

        Raises LogError if all labels are the same, which leaves nothing to learn.
        """
        # In the ratings' own precision, or a rating of 3.3 would miss a threshold of 3.3.
        cutoff = np.float32(np.median(self.ratings) if threshold is None else threshold)
        liked = self.ratings >= cutoff
        low, high = self.ratings.min(), self.ratings.max()
        if low == high:
            raise LogError(
                f"every rating is {low:g}, so no --threshold gives two kinds of label. "
                "Choose another column with --rating."
            )
        if liked.all() or not liked.any():
            raise LogError(
                f"{'every' if liked.any() else 'no'} rating is at or above {cutoff:g}, so all "
                f"labels are the same. Pass a --threshold above {low:g} and at most {high:g}."
            )
        return liked.astype(np.float32)
