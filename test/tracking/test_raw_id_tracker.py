"""What RawIdTracker tells of ZCH and KV tables."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchdelta as td
from test.support.keyed import EVERY_ID, MixedRun, fill, mixed_batch, mixed_ids
from test.support.ranks import run_ranks

IDS = torch.tensor([-(2**63), -5, -1, 0, 1, 2, 7, 2**40, 2**63 - 1])


def train(table, optimizer, ids):
    table(torch.as_tensor(ids, dtype=torch.int64)).sum().backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()


def small(**options):
    model = nn.ModuleDict({"zch": td.ZchEmbedding(4, 2)})
    optimizer = torch.optim.Adagrad(model.parameters())
    return model.zch, optimizer, td.RawIdTracker(model, optimizer, **options)


def listed(tracker, consumer="default", table="zch"):
    return tuple(part.tolist() for part in tracker.get_raw_ids(consumer)[table])


def live_rows(table):
    rows = table.eval()(IDS)
    table.train()
    return {id: row for id, row in zip(IDS.tolist(), rows.tolist(), strict=True) if any(row)}


@settings(max_examples=60)
@given(
    st.lists(
        st.lists(st.sampled_from(IDS.tolist()), max_size=4) | st.sampled_from(["clear", "abort"]),
        max_size=12,
    )
)
def test_ids_slots_evictions_and_first_values_are_those_of_a_dictionary(script):
    table, optimizer, tracker = small(mode=td.TrackingMode.EMBEDDING, audit=True)
    seen, at_start = set(), {}
    for action in script:
        if action == "clear":
            tracker.clear()
            seen, at_start = set(), live_rows(table)
        elif action == "abort":
            tracker.abort(tracker.take("default"))
        else:
            train(table, optimizer, action)
            seen.update(action)
        live = live_rows(table)
        ids = sorted(seen & live.keys())
        slots = table.slots_of(torch.tensor(ids, dtype=torch.int64)).tolist()
        assert listed(tracker) == (ids, slots, sorted(at_start.keys() - live.keys()))
        unique = tracker.get_unique()["zch"]
        assert unique.ids.tolist() == tracker.get_unique_ids()["zch"].tolist() == ids
        assert unique.states.tolist() == [at_start.get(id, [0, 0]) for id in ids]


def test_consumers_have_windows_of_their_own_and_marks_are_by_raw_id():
    table, optimizer, tracker = small(consumers=("slow", "fast"))
    for id in 10, 20, 30, 40:
        train(table, optimizer, [id])
    tracker.clear("fast")
    train(table, optimizer, [-50])
    tracker.mark("zch", [30, 999])
    assert listed(tracker, "fast") == ([-50, 30], [0, 2], [10])
    assert listed(tracker, "slow") == ([-50, 20, 30, 40], [0, 1, 2, 3], [])


def test_ids_that_a_load_takes_away_count_as_evicted(tmp_path):
    table, optimizer, tracker = small()
    checkpoints = td.DeltaCheckpointing(tmp_path, tracker, every=1)
    train(table, optimizer, [1, 2, 3])
    checkpoints.save(1)
    state = {key: value.clone() for key, value in table.state_dict().items()}
    for load in checkpoints.restore, lambda: table.load_state_dict(state):
        train(table, optimizer, [3, 8, 9])
        tracker.clear()
        load()
        assert listed(tracker) == ([1, 2, 3], [0, 1, 2], [8, 9])


@pytest.mark.parametrize("kind", [td.DeltaTracker, td.RawIdTracker])
def test_a_kv_table_goes_by_raw_id_with_either_tracker(tmp_path, kind):
    model = nn.ModuleDict({"kv": td.KVEmbedding(tmp_path, 2, cache_rows=2)})
    train(model.kv, None, [5, -7, 6])
    first = model.kv.read_records(torch.tensor([-7]))[0, :2].tolist()
    tracker = kind(model, mode=td.TrackingMode.EMBEDDING, audit=True)
    train(model.kv, None, [9, -7, 9])
    tracker.abort(tracker.take("default"))
    train(model.kv, None, [-7])
    ids, states = tracker.get_unique()["kv"]
    assert (ids.tolist(), states.tolist()) == ([-7, 9], [first, [0, 0]])
    tracker.clear()
    tracker.mark("kv", [5, 999])
    assert tracker.get_unique_ids()["kv"].tolist() == [5]
    model.kv.write_records(torch.tensor([1]), torch.ones(1, 2))
    assert tracker.get_unique_ids()["kv"].tolist() == [-7, 1, 5, 6, 9]


def one_step(rank, folder):
    run = MixedRun(folder, lambda *args: td.RawIdTracker(*args, ids=mixed_ids))
    users = fill(run.bare).zch.users
    run.train().tracker.clear()
    had_rows = users.slots_of(EVERY_ID) >= 0
    run.tracker.observe(mixed_batch(77))  # A raw id has no row until it is looked up.
    ids, slots, evicted = run.train().tracker.get_raw_ids()["zch.users"]
    assert torch.equal(slots, users.slots_of(ids) + users.row_offset)
    lost = EVERY_ID[had_rows & (users.slots_of(EVERY_ID) < 0)]
    assert len(lost) and torch.equal(evicted, lost.sort().values)
    return run.tracker.get_unique_ids()


def test_each_rank_tells_of_the_ids_that_it_owns(tmp_path):
    told = run_ranks(2, one_step, tmp_path)
    for table, column in ("zch.users", "user"), ("zch.tags", "tags"), ("items", "item"):
        asked = torch.cat([mixed_batch(seed)[column] for seed in (2, 1002)]).unique()
        assert torch.equal(torch.cat([own[table] for own in told]).sort().values, asked)
