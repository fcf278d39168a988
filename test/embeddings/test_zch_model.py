"""ZCH tables against a dictionary that sorts every bucket at every step."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdelta import ZchEmbedding
from torchdelta.embeddings.hashing import buckets_of, initial_rows
from torchdelta.embeddings.index import IdIndex
from torchdelta.errors import TorchDeltaError

EDGES = [0, -1, 1, 2**63 - 1, -(2**63)]
IDS = st.sampled_from(EDGES) | st.integers(-12, 12) | st.integers(-(2**63), 2**63 - 1)


class Dictionary:
    def __init__(self, size, buckets, eviction):
        self.size, self.buckets, self.eviction = size, buckets, eviction
        self.rows, self.scores, self.pending = {}, [(0, 0)] * size, set()
        self.clock = self.evictions = 0

    def look_up(self, ids):
        """Whether there was room."""
        rows, owners = dict(self.rows), {row: id_ for id_, row in self.rows.items()}
        spared = self.pending | {rows[id_] for id_ in ids if id_ in rows}
        for id_ in sorted(set(ids) - set(rows)):
            bucket = int(buckets_of(np.array([id_]), 0, self.buckets)[0])
            start, stop = (b * self.size // self.buckets for b in (bucket, bucket + 1))
            open_rows = set(range(start, stop)) - spared - set(() if self.eviction else owners)
            if not open_rows:
                return False
            rows[id_] = row = min(open_rows, key=lambda row: (self.scores[row], row))
            rows.pop(owners.get(row), None)
            spared.add(row)
        self.clock += 1
        for id_ in set(ids):
            uses = ids.count(id_) + (self.scores[rows[id_]][0] if id_ in self.rows else 0)
            self.scores[rows[id_]] = (uses if self.eviction == "lfu" else 0, self.clock)
            self.pending.add(rows[id_])
        self.evictions += len(set(self.rows) - set(rows))
        self.rows = rows
        return True


def follow(size, buckets, eviction, script):
    table = ZchEmbedding(size, 2, eviction=eviction, num_buckets=buckets)
    model, seen = Dictionary(size, buckets, eviction), set(EDGES)
    for ids, action in script:
        before, batch = copy.deepcopy(table.state_dict()), torch.tensor(ids, dtype=torch.int64)
        if model.look_up(ids):
            table(batch).sum().backward()
        else:
            with pytest.raises(TorchDeltaError, match="Nothing was changed"):
                table(batch)
            torch.testing.assert_close(table.state_dict(), before, rtol=0, atol=0)
        if action == "step":
            torch.optim.SGD(table.parameters(), lr=0.1).step()
            table.zero_grad()
            model.pending.clear()
        elif action == "resume":
            old, table = table, ZchEmbedding(size, 2, eviction=eviction, num_buckets=buckets)
            table.load_state_dict(old.state_dict())
            table.weight.grad = old.weight.grad
        seen |= set(ids)
        found = table.slots_of(torch.tensor(list(seen))).tolist()
        live = {id_: row for id_, row in zip(seen, found, strict=True) if row >= 0}
        assert live == model.rows
        assert len(set(live.values())) == len(live) == table.stats()["occupancy"]
    return model


@settings(max_examples=120)
@given(
    st.integers(4, 17),
    st.integers(1, 4),
    st.sampled_from(["lru", "lfu", None]),
    st.lists(
        st.tuples(st.lists(IDS, max_size=7), st.sampled_from(["step", "step", "resume", "keep"])),
        max_size=25,
    ),
)
def test_no_two_live_ids_share_a_row(size, buckets, eviction, script):
    follow(size, buckets, eviction, script)


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
@pytest.mark.parametrize(("size", "buckets"), [(203, 1), (203, 3), (64, 2)])
def test_victims_are_exact_through_many_queues(eviction, size, buckets):
    random = np.random.default_rng(size + buckets)
    actions = random.choice(["step", "keep", "resume"], 300, p=[0.79, 0.2, 0.01])
    script = [
        ((600 ** random.random(random.integers(25))).astype(int).tolist(), a) for a in actions
    ]
    assert follow(size, buckets, eviction, script).evictions > 2 * size


def test_the_index_stays_right_under_endless_churn():
    random, index = np.random.default_rng(0), IdIndex(85)
    owners = np.arange(85) + 10**6
    index.assign(np.arange(85), owners)
    for step in range(500):
        rows, ids = random.permutation(85)[:40], np.arange(40) + 40 * step
        gone, owners[rows] = owners[rows], ids
        index.assign(rows, ids)
        assert (index.find(owners) == np.arange(85)).all() and (index.find(gone) == -1).all()
    index.release(np.arange(85))
    assert not index._passed.any() and not index._cells.any()


def test_hashes_are_those_that_stored_tables_were_made_with():
    ids = np.array(EDGES)
    assert buckets_of(ids, 7, 1000).tolist() == [771, 251, 523, 547, 384]
    assert initial_rows(ids[:1], 7, 5, 2**15).tolist() == [[-31246, 24108, -30826, -5545, -10468]]
