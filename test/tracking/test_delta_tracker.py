import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchdelta as td
from test.support.models import ROWS, Towers, ids_of, make_batch, train_step
from test.support.ranks import logged
from torchdelta.tracking.dirty import DirtyRows


def tracked(model=None, **options):
    model = model or Towers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return model, optimizer, td.DeltaTracker(model, optimizer, **options)


def listed(tracker, consumer="default"):
    return {name: ids.tolist() for name, ids in tracker.get_unique_ids(consumer).items()}


def rows_of(*batches):
    names = ("users", "items")
    return {n: torch.cat([ids_of(b)[n] for b in batches]).unique().tolist() for n in names}


@pytest.mark.parametrize("sparse", [True, False])
def test_lookups_are_seen_without_ids_and_each_consumer_has_its_own_pace(sparse):
    model, optimizer, tracker = tracked(Towers(sparse=sparse), consumers=["fast", "slow"])
    first, second = make_batch(1), make_batch(2)
    train_step(model, optimizer, first)
    assert listed(tracker, "fast") == listed(tracker, "fast") == rows_of(first)
    tracker.clear("fast")
    train_step(model, optimizer, second)
    assert listed(tracker, "fast") == rows_of(second)
    assert listed(tracker, "slow") == rows_of(first, second)
    assert tracker.get_unique("slow")["users"].ids.dtype == torch.int64


def test_evaluation_marks_nothing():
    model, _, tracker = tracked()
    with torch.no_grad():
        model(make_batch(1))
    assert listed(tracker) == {"users": [], "items": []}


def test_a_row_stays_dirty_until_a_take_that_follows_its_update():
    model, optimizer, tracker = tracked()
    model(make_batch(1)).backward()
    tracker.clear()
    optimizer.step()
    assert listed(tracker) == rows_of(make_batch(1))


def test_abort_puts_the_rows_back():
    _, _, tracker = tracked()
    tracker.mark("users", [5, 3])
    delta = tracker.take("default")
    tracker.mark("users", np.array([4], np.int32))
    assert (delta.ids["users"].tolist(), listed(tracker)["users"]) == ([3, 5], [4])
    tracker.abort(delta)
    assert listed(tracker)["users"] == [3, 4, 5]


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.load_state_dict(Towers().state_dict()),
        lambda model: model.users.weight.detach()[3].zero_(),
        lambda model: setattr(model.users.weight, "data", torch.zeros(ROWS, 8)),
        lambda model: setattr(model.users, "weight", nn.Parameter(torch.zeros(ROWS, 8))),
    ],
)
@pytest.mark.parametrize("then_steps", [False, True])
def test_a_write_from_outside_dirties_the_table(write, then_steps):
    model, optimizer, tracker = tracked()
    write(model)
    if then_steps:
        train_step(model, optimizer, make_batch(1))
    assert len(listed(tracker)["users"]) == ROWS


def test_audit_finds_a_row_that_a_mark_left_out():
    model, _, tracker = tracked(audit=True)
    model.users.weight.data[7] += 1
    tracker.mark("users", [7])
    tracker.clear()
    model.users.weight.data[[7, 9]] += 1
    tracker.mark("users", [7])
    with pytest.raises(td.TrackingError, match=r"'users'.*\[9\].*tracker\.mark"):
        tracker.take("default")
    assert listed(tracker)["users"] == [7, 9]


@pytest.mark.parametrize(
    ("build", "given_to_tracker", "cause"),
    [
        (lambda p: torch.optim.Adam(p), True, "Adam moves"),
        (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), True, "momentum=0"),
        (lambda p: torch.optim.Adagrad(p, weight_decay=0.1), True, "weight_decay=0"),
        (lambda p: torch.optim.SGD(p, 0.1), False, "not given its optimizer"),
    ],
)
def test_a_table_that_may_move_all_over_comes_with_the_reason(build, given_to_tracker, cause):
    model = Towers(sparse=False)
    optimizer = build(model.parameters())
    tracker = td.DeltaTracker(model, optimizer if given_to_tracker else None)
    for seed in range(3):
        tracker.clear()
        train_step(model, optimizer, make_batch(seed))
    assert len(listed(tracker)["users"]) == ROWS
    assert [cause in reason for reason in tracker.take("default").reasons.values()] == [True, True]


def test_names_have_no_wrappers():
    model = nn.ModuleDict({"a": torch.compile(Towers()), "module": Towers()})
    names = set(td.DeltaTracker(nn.DataParallel(model)).get_unique_ids())
    assert names == {"a.users", "a.items", "module.users", "module.items"}


def test_a_compiled_model_is_tracked():
    model, optimizer, tracker = tracked(Towers(sparse=False))
    train_step(torch.compile(model, backend="eager", fullgraph=True), optimizer, make_batch(1))
    assert listed(tracker) == rows_of(make_batch(1))


def test_a_copy_of_the_model_is_not_tracked():
    model, _, tracker = tracked()
    copy.deepcopy(model)(make_batch(1)).backward()
    assert listed(tracker) == {"users": [], "items": []}


def test_embedding_mode_keeps_each_rows_first_value_in_the_window():
    model, optimizer, tracker = tracked(mode=td.TrackingMode.EMBEDDING, consumers=["a", "b"])
    weights = {}
    for consumer in ("a", "b"):
        tracker.clear(consumer)
        weights[consumer] = model.users.weight.detach().clone()
        for seed in (1, 1, 2):
            train_step(model, optimizer, make_batch(seed))
    tracker.abort(tracker.take("a"))
    for consumer, weight in weights.items():
        ids, states = tracker.get_unique(consumer)["users"]
        assert ids.tolist() == rows_of(make_batch(1), make_batch(2))["users"]
        assert torch.equal(states, weight[ids])


@pytest.mark.parametrize(
    ("ids", "kind", "message"),
    [
        ({"user": [1]}, ValueError, r"no table 'user'.*\['users', 'items'\]"),
        ({"items": [ROWS]}, ValueError, f"{ROWS} is out of range for table 'items'"),
        ({"items": torch.tensor([-1])}, ValueError, "-1 is out of range"),
        ({"items": torch.tensor([1.0])}, TypeError, "integer.*float32"),
        ({"items": torch.tensor([True])}, TypeError, "integer"),
        ({"items": None}, TypeError, "integer"),
    ],
)
def test_bad_ids_mark_nothing(ids, kind, message):
    _, _, tracker = tracked(ids=lambda _: {"users": [1], **ids})
    with pytest.raises(kind, match=message):
        tracker.observe(None)
    assert listed(tracker) == {"users": [], "items": []}


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"model": {}}, TypeError),
        ({"optimizer": "sgd"}, TypeError),
        ({"ids": {"users": "user"}}, TypeError),
        ({"mode": "embedding"}, TypeError),
        ({"consumers": "one"}, TypeError),
        ({"consumers": ["a", "a"]}, ValueError),
    ],
)
def test_bad_arguments(arguments, kind):
    with pytest.raises(kind, match=next(iter(arguments))):
        td.DeltaTracker(**{"model": Towers(), **arguments})


def test_an_unknown_consumer_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'nobody'.*\['default'\]"):
        tracked()[2].get_unique_ids("nobody")


@pytest.mark.parametrize("rows", [1000, 10_001, 10**6])  # Mapped, scanned and sorted.
@given(
    st.lists(st.tuples(st.integers(0, 9), st.lists(st.integers(0, 999), max_size=40)), max_size=30)
)
def test_dirty_rows_behave_as_sets(rows, operations):
    dirty, sets = DirtyRows(rows), {str(n): set() for n in range(10)}
    for consumer in sets:
        dirty.register(consumer)
    for reader, ids in operations + operations[::-1]:
        dirty.mark(np.array(ids, np.int64))
        sets = {consumer: rows | set(ids) for consumer, rows in sets.items()}
        taken = dirty.take(str(reader))()
        assert taken.tolist() == sorted(sets[str(reader)])
        if len(ids) % 2:
            dirty.mark(taken, str(reader))
        else:
            sets[str(reader)] = set()


@pytest.mark.parametrize("rows", [ROWS, 2 * ROWS])
def test_a_module_that_replaces_a_table_is_followed(rows):
    model, optimizer, tracker = tracked(ids=ids_of, audit=True)
    model.users = nn.Embedding(rows, 8, sparse=True)
    optimizer.add_param_group({"params": [model.users.weight]})
    batch = {**make_batch(1), "user": torch.full((8,), rows - 1)}
    tracker.observe(batch)
    assert tracker.take("default").ids["users"] is None
    train_step(model, optimizer, batch)
    assert tracker.take("default").ids["users"].tolist() == [rows - 1]


def test_another_models_optimizer_is_warned_of():
    with logged() as messages:
        td.DeltaTracker(Towers(), torch.optim.SGD(Towers().parameters()))
    assert "none of its model's parameters" in messages[0]
