"""The planner and the partition, which are pure, on many cases."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchdelta.config import CONFIG
from torchdelta.coordination.rendezvous import Group
from torchdelta.snapshot.partition import ROWS, SavePlan, split_into_files, total_bytes
from torchdelta.snapshot.planner import (
    DONE,
    FAILED,
    RUNNING,
    Growth,
    RankReport,
    Sizes,
    plan_version,
)
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.tensors import Shard, Spec

MB, GB = 1 << 20, 1 << 30
SMALL = RankReport(sizes=Sizes(MB, MB, 9 * MB))  # Two of them make a model of 20 MB.
LARGE = RankReport(sizes=Sizes(10 * MB, 0, GB))


def plan(*reports, growth=Growth(), has_keep=False, lead=None):  # noqa: B008
    return plan_version(reports, growth, "name", has_keep=has_keep, lead=lead)


@pytest.mark.parametrize(
    ("odd", "action"),
    [
        ({}, "save"),
        ({"defers": True}, "defer"),
        ({"defers": True, "digest": "other"}, "defer"),
        ({"number": None}, "prepare"),
        ({"number": 7}, "prepare"),
        ({"number": 7, "head": "newer", "has_head": False}, "prepare"),
        ({"is_frozen": True}, "again"),
        ({"is_frozen": True, "number": 7}, "prepare"),
        ({"digest": "other"}, "reconcile"),
        ({"must_reconcile": True}, "reconcile"),
        ({"has_head": False}, "reconcile"),
        ({"from_log": True, "sizes": Sizes(5, 6, 7)}, "save"),
    ],
)
def test_one_rank_is_enough_to_hold_a_version_up(odd, action):
    other = SMALL._replace(**odd)
    for reports in ((other, SMALL), (SMALL, other)):
        assert plan(*reports)[:2] == (action, other.has_head)


@pytest.mark.parametrize(
    ("report", "growth", "has_keep", "expected"),
    [
        (SMALL, Growth(), False, Growth(1, 2 * MB, 4 * MB)),
        (SMALL._replace(has_head=False), Growth(3), False, Growth()),
        (RankReport(sizes=Sizes(0, GB, 0)), Growth(3), False, Growth()),
        (RankReport(sizes=Sizes(0, GB, MB)), Growth(3), False, Growth()),
        (SMALL, Growth(4, 18 * MB), False, Growth(5, 20 * MB, 4 * MB)),
        (SMALL, Growth(4, 18 * MB + 1), False, Growth()),
        (SMALL, Growth(999), False, Growth(1000, 2 * MB, 4 * MB)),
        (SMALL, Growth(1000), False, Growth()),
        (SMALL, Growth(4, 0, 37 * MB), False, Growth(5, 2 * MB, 41 * MB)),
        (SMALL, Growth(4, 0, 37 * MB), True, Growth()),
    ],
)
def test_a_small_model_gets_its_base_at_once(report, growth, has_keep, expected):
    found = plan(report, report, growth=growth, has_keep=has_keep)
    assert (found.growth, found.starts_rebase, found.id) == (expected, False, "name")


@pytest.mark.parametrize(
    ("patches", "lead", "starts"),
    [
        (1500 * MB, None, False),
        (1520 * MB, None, True),  # With no copy to go by, a quarter of the model is allowed for.
        (1950 * MB, 50 * MB, False),
        (1960 * MB, 50 * MB, True),
        (1500 * MB, 10 * GB, False),
        (10 * GB, 0, True),
    ],
)
def test_a_large_ones_copy_is_timed_to_end_when_the_patches_are_as_large(patches, lead, starts):
    found = plan(LARGE, LARGE, growth=Growth(9, patches), lead=lead)
    assert (found.growth.depth, found.starts_rebase) == (10, starts)


@pytest.mark.parametrize(
    ("states", "whole"),
    [
        ((DONE, DONE), DONE),
        ((DONE, RUNNING), RUNNING),
        ((FAILED, DONE), FAILED),
        ((DONE, None), FAILED),
    ],
)
def test_a_copy_is_as_far_as_the_slowest_ranks_and_no_second_starts(states, whole):
    found = plan(*(LARGE._replace(rebase=state) for state in states), growth=Growth(9, 10 * GB))
    assert (found.rebase, found.starts_rebase) == (whole, False)


def test_a_first_version_patches_a_copy_only_if_all_ranks_have_ended_the_same():
    copied = LARGE._replace(first_copy="users", rebase=DONE)
    assert plan(copied, copied).rebase == DONE
    assert plan(copied, copied._replace(rebase=None)).growth.depth == 0
    assert plan(copied, copied._replace(first_copy="items"))[:2] == ("reconcile", False)


def test_one_ranks_hashes_make_all_copy_from_the_log():
    assert plan(LARGE, LARGE._replace(from_log=True)).rebases_from_log
    assert not plan(LARGE, LARGE).rebases_from_log


def test_all_ranks_get_every_ranks_rules():
    reports = (SMALL._replace(rules=rules) for rules in ({"a": "1"}, None, {"b": "2"}))
    assert plan(*reports).rules == {"a": "1", "b": "2"}


def test_the_chain_of_any_run_stays_within_two_models():
    """Each copy takes five versions."""
    growth, lead, start, age, longest = Growth(), None, None, 0, 0
    for _ in range(2000):
        state = start and (DONE if age >= 5 else RUNNING)
        found = plan(*[LARGE._replace(rebase=state)] * 2, growth=growth, lead=lead)
        growth, age, longest = found.growth, age + 1, max(longest, growth.patches)
        if found.rebase == DONE:
            growth, start = growth.since(start), None
            lead = growth.patches
        elif found.starts_rebase:
            start, age = growth, 0
    assert 1.9 * GB < longest <= 2 * GB and lead == 6 * 20 * MB


@given(st.data())
def test_the_ranks_write_each_dirty_row_once(data):
    size, tables = data.draw(st.integers(1, 9)), range(data.draw(st.integers(1, 3)))
    entries, rows = {}, {}
    for table in map(str, tables):
        weight = torch.empty(50, data.draw(st.integers(4, 9)))
        entries[table] = TensorEntry(
            Spec.of(weight), (Shard.whole(weight),), True, False, weight, (table,)
        )
        rows[table] = np.array(
            sorted(data.draw(st.sets(st.integers(0, 49), max_size=20))), np.int64
        )
    written = {name: [] for name in entries}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CONFIG, "share_bytes", least := data.draw(st.sampled_from([1, 300, MB])))
        file_bytes = data.draw(st.integers(1, 500))
        shares = [
            SavePlan(entries, rows, set(rows), Group(tuple(range(size)), n)) for n in range(size)
        ]
        for share in shares:
            for item in itertools.chain(*split_into_files(share.items[ROWS], file_bytes)):
                written[next(iter(item.shards))] += item.ids[item.start : item.stop].tolist()
    assert written == {name: ids.tolist() for name, ids in rows.items()}
    sizes = [total_bytes(share.items[ROWS]) for share in shares]
    writers = max(1, min(size, sum(sizes) // least))
    assert max(sizes) <= sum(sizes) / writers + 45 and not any(sizes[writers:])
