"""Finding the rows of lowest score in each bucket, without a scan of the table at each step."""

from __future__ import annotations

import math

import numpy as np

from torchdelta.arrays import Ints, group_order, no_ints

_ABSENT, _QUEUED, _DRAWN, _LATE = range(4)


class Victims:
    """Answers exactly as a sort by (score, row) would, so its own state never shows in a result.

    Each bucket queues its lowest half, and sorts again when that is used up. A row that is
    rescored leaves the queue. If it still lies below the queue's last score, as a newcomer does
    under LFU, it joins a short list of late rows that compete with the queue's head.
    """

    def __init__(self, edges: Ints) -> None:
        rows, buckets = int(edges[-1]), len(edges) - 1
        self._edges = edges
        self._queue = np.zeros(rows, np.int32 if rows < 2**31 else np.int64)
        self._states = np.zeros(rows, np.uint8)
        self._spared = np.zeros(rows, np.bool_)
        self._heads, self._ends, self._limits = np.zeros((3, buckets), np.int64)
        self._drawn, self._late = no_ints(), no_ints()
        self._batch = 0  # The size of the largest recent batch.

    def forget(self) -> None:
        """For when scores were written from outside. Queues are sorted again as they are needed."""
        self._heads[:] = self._ends[:] = self._limits[:] = 0
        self._drawn, self._late = no_ints(), no_ints()

    def rescored(self, rows: Ints, scores: Ints) -> None:
        """Notes distinct rows' new scores, which no row may have had before."""
        self._states[rows] = _ABSENT
        if not len(rows) or scores.min() >= self._limits.max():
            return
        late = rows[scores < self._limits[self._buckets(rows)]]
        self._late = np.concatenate([self._late[self._states[self._late] == _LATE], late])
        self._states[late] = _LATE
        self._batch = max(self._batch - self._batch // 64, len(rows))
        if len(self._late) > 4 * self._batch + 8 * math.isqrt(len(self._states)):
            self.forget()

    def lowest(self, scores: Ints, wanted: Ints, spared: Ints) -> tuple[Ints, Ints]:
        """Up to `wanted[b]` rows of each bucket b that are not in `spared`, and how many of each.

        The rows come by bucket, then score, then row.
        """
        self._spared[spared] = True
        try:
            self._draw(scores, wanted, spared)
            rows, late = self._eligible(self._drawn), self._eligible(self._late)
        finally:
            self._spared[spared] = False
        if len(late):
            rows = np.sort(np.concatenate([rows, late]))
            rows = rows[np.argsort(scores[rows], kind="stable")]
        buckets = self._buckets(rows)
        counts = np.bincount(buckets, minlength=len(wanted))
        given = np.minimum(counts, wanted)
        by_bucket = rows[group_order(buckets, len(wanted))]
        return by_bucket[_ranges(counts.cumsum() - counts, given)], given

    def _draw(self, scores: Ints, wanted: Ints, spared: Ints) -> None:
        """Moves rows from the queues' heads to `_drawn`, until the answer is among those seen."""
        self._drawn = self._drawn[self._states[self._drawn] == _DRAWN]
        self._late = self._late[self._states[self._late] == _LATE]
        missing = wanted - self._count(self._drawn)
        self._draw_queued(missing)
        short = missing > self._count(self._late)
        if not short.any():
            return
        lengths = wanted + np.bincount(self._buckets(spared), minlength=len(wanted))
        for bucket in short.nonzero()[0]:
            self._sort(int(bucket), scores, int(lengths[bucket]))
        self._drawn = self._drawn[~short[self._buckets(self._drawn)]]
        self._late = self._late[~short[self._buckets(self._late)]]
        missing[short] = wanted[short]
        self._draw_queued(missing)

    def _draw_queued(self, missing: Ints) -> None:
        """Draws no more than is missing, or every later call would have the surplus to look at."""
        extra = 4
        while True:
            counts = np.minimum(missing + missing // 2 + extra, self._ends - self._heads)
            counts[missing <= 0] = 0
            if not counts.any():
                return
            rows = self._queue.take(_ranges(self._heads, counts)).astype(np.int64)
            queued = self._states.take(rows) == _QUEUED
            tally = np.concatenate([[0], (queued & ~self._spared.take(rows)).cumsum()])
            starts = counts.cumsum() - counts
            stops = np.clip(tally.searchsorted(tally[starts] + missing), starts, starts + counts)
            self._heads += stops - starts
            missing -= tally[stops] - tally[starts]
            passed = _ranges(starts, stops - starts)
            rows = rows[passed[queued[passed]]]
            self._states[rows] = _DRAWN
            self._drawn = np.concatenate([self._drawn, rows])
            extra *= 4

    def _sort(self, bucket: int, scores: Ints, at_least: int) -> None:
        start, stop = self._edges[bucket : bucket + 2]
        own = scores[start:stop]
        length = min(len(own), at_least + len(own) // 2)
        limit = np.partition(own, length - 1)[length - 1]
        below = (own < limit).nonzero()[0]
        below = below[np.argsort(own[below], kind="stable")]
        rows = np.concatenate([below, (own == limit).nonzero()[0][: length - len(below)]]) + start
        self._queue[start : start + length] = rows
        self._states[start:stop] = _ABSENT
        self._states[rows] = _QUEUED
        self._heads[bucket], self._ends[bucket] = start, start + length
        self._limits[bucket] = limit

    def _eligible(self, rows: Ints) -> Ints:
        return rows[~self._spared[rows]]

    def _count(self, rows: Ints) -> Ints | int:
        if not len(rows):
            return 0
        return np.bincount(self._buckets(self._eligible(rows)), minlength=len(self._heads))

    def _buckets(self, rows: Ints) -> Ints:
        # Buckets are of nearly one size, so a division misses by at most one. It beats a search.
        guess = rows * len(self._heads) // len(self._states)
        return guess + (rows >= self._edges[guess + 1]) - (rows < self._edges[guess])


def _ranges(starts: Ints, lengths: Ints) -> Ints:
    ends = lengths.cumsum()
    return np.arange(ends[-1]) + np.repeat(starts - ends + lengths, lengths)
