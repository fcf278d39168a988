import pytest
import torch

import torchdelta as td
from test.support.logs import file_of, flip_bit, kinds
from test.support.models import (
    Towers,
    assert_same,
    ids_of,
    make_batch,
    make_batches,
    snapshot,
    train_step,
)
from test.support.ranks import logged
from test.support.runs import Publishing, Run
from torchdelta.storage.codecs import CODECS
from torchdelta.storage.log import VersionLog

TABLES = ("users.weight", "items.weight")


def bound(dtype, rows):
    """As docs/publishing.md gives it."""
    if dtype == "int8":
        spread = rows.amax(1, keepdim=True) - rows.amin(1, keepdim=True)
        return spread / 510 + 2**-21 * rows.abs().amax(1, keepdim=True)
    return (rows.abs() * 2**-11).clamp(min=2**-25) if dtype == "float16" else rows.abs() * 2**-8


def newest_rows(path):
    *_, manifest = VersionLog(path).manifests()
    return manifest.rows_by_table()


@pytest.mark.parametrize("dtype", list(CODECS))
def test_the_error_is_within_its_bound_at_any_scale(dtype):
    scales = torch.logspace(-20, 3, 5000)[:, None]
    rows = torch.cat([torch.randn(5000, 16) * scales, 100 + torch.randn(5000, 16) * scales])
    rows[:2] = torch.tensor([[0.0], [-3.25]])
    served = CODECS[dtype].decode(CODECS[dtype].encode(rows), torch.float32)
    assert ((served.double() - rows.double()).abs() <= bound(dtype, rows.double())).all()
    assert torch.equal(served[:2], rows[:2]) and not torch.equal(served, rows)


@pytest.mark.parametrize(("dtype", "most"), [("float16", 0.52), ("bfloat16", 0.52), ("int8", 0.33)])
def test_the_error_does_not_build_up(tmp_path, dtype, most):
    run, model = Publishing(tmp_path / "a", Towers(width=32), dtype=dtype), Towers(width=32)
    subscriber = td.Subscriber(run.path, model)
    for step in range(1, 31):  # The same few rows, again and again.
        assert run.advance(rows=4) and subscriber.poll() == step
        for key, live in run.model.state_dict().items():
            error = (model.state_dict()[key] - live).abs()
            assert (error <= (bound(dtype, live) if key in TABLES else 0)).all()
    fresh = Publishing(tmp_path / "b", run.model, dtype=dtype).publish()
    assert_same(model.state_dict(), td.load_state_dict(fresh.path))
    assert td.list_versions(fresh.path)[0].nbytes < most * sum(t.nbytes for t in model.tables())


@pytest.mark.parametrize("dtype", [None, *CODECS])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_refused_until_they_are_mended(tmp_path, dtype, value):
    run = Publishing(tmp_path, dtype=dtype).advance()
    run.model.items.weight.data[5, 3] = value
    run.tracker.mark("items", [5])
    with pytest.raises(td.CheckpointError, match="table 'items' has NaN or infinite"):
        run.publish()
    assert kinds(tmp_path) == ["base"] and len(list(tmp_path.glob("0*"))) == 1
    run.model.items.weight.data[5] = 2.0
    run.advance()
    assert td.load_state_dict(tmp_path)["items.weight"][5].tolist() == [2.0] * 8


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("head.2.bias", torch.nan, "'head.2.bias' has NaN"),
        ("users.weight", 1e6, "table 'users' .* too large for float16"),
    ],
)
def test_a_base_is_checked_too(tmp_path, key, value, reason):
    run = Publishing(tmp_path, dtype=torch.float16)
    run.model.state_dict()[key][0] = value
    with pytest.raises(td.CheckpointError, match=reason):
        run.publish()
    assert kinds(tmp_path) == []


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("new_process", [False, True])
def test_going_back_takes_one_delta_of_just_the_lost_rows(tmp_path, dtype, new_process):
    saving = Run(tmp_path / "saved").train_and_save(1)
    publisher = td.DeltaPublish(tmp_path / "served", saving.tracker, every=1, dtype=dtype)
    for _ in range(4):
        publisher.publish(saving.step)
        publisher.wait()
        saving.train()
    then, model = td.load_state_dict(tmp_path / "served", 1), Towers()
    subscriber = td.Subscriber(tmp_path / "served", model)
    assert subscriber.poll() == 4
    if new_process:
        saving = Run(saving.path)
        publisher = td.DeltaPublish(tmp_path / "served", saving.tracker, every=1, dtype=dtype)
    publisher.publish(saving.restore().step)
    publisher.wait()
    file_of(tmp_path / "served", 1, "tables").unlink()  # The replica needs no base.
    assert subscriber.poll() == 1
    assert_same(model.state_dict(), then)
    lost = [ids_of(make_batch(step)) for step in (2, 3, 4)]
    counts = {table: len(torch.cat([ids[table] for ids in lost]).unique()) for table in lost[0]}
    assert newest_rows(tmp_path / "served") == counts


@pytest.mark.parametrize("change", ["rows", "manifest", "dtype", "shape"])
def test_a_log_that_cannot_be_built_on_gets_a_base(tmp_path, change):
    first = Publishing(tmp_path).advance(2)
    is_damaged = change in ("rows", "manifest")
    if is_damaged:
        flip_bit(file_of(tmp_path, 2, change))
    model = Towers(rows=3000) if change == "shape" else first.model
    with logged() as messages:
        run = Publishing(tmp_path, model, dtype="float16" if change == "dtype" else None).publish()
    assert any("starts again from a base" in message for message in messages) == is_damaged
    assert kinds(tmp_path)[-1] == "base"
    torch.testing.assert_close(td.load_state_dict(tmp_path), run.published[0], atol=0.01, rtol=0)


def test_checkpoints_and_publishing_do_not_share_a_directory(tmp_path):
    Run(tmp_path).train_and_save(1)
    with pytest.raises(td.CheckpointError, match="a directory each"):
        Publishing(tmp_path).publish()
    with pytest.raises(ValueError, match="`dtype` must be None or one of"):
        Publishing(tmp_path, dtype="int4")


def test_hooks_and_consumers_share_a_tracker_each_at_its_own_pace(tmp_path):
    model, source, paces = Towers(), make_batches(12), {"often": 2, "seldom": 5}
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    tracker = td.DeltaTracker(
        model, optimizer, ids=ids_of, mode=td.TrackingMode.EMBEDDING, consumers=list(paces)
    )
    hooks = [
        td.DeltaPublish(tmp_path / "1", tracker, every=1),
        td.DeltaPublish(tmp_path / "3", tracker, every=3),
        td.DeltaCheckpointing(tmp_path / "4", tracker, every=4),
    ]
    states, reads = snapshot(model), 0
    with td.FullSync(source, tracker=tracker, hooks=hooks) as batches:
        for batch in batches:
            train_step(model, optimizer, batch)
            states += snapshot(model)
            for consumer in (name for name, pace in paces.items() if batches.step % pace == 0):
                start, reads = batches.step - paces[consumer], reads + 1
                for table, (ids, first) in tracker.get_unique(consumer).items():
                    window = [ids_of(each)[table] for each in source[start : batches.step]]
                    assert_same(ids, torch.cat(window).unique())
                    assert_same(first, states[start][f"{table}.weight"][ids])
                tracker.clear(consumer)
    assert reads == 8
    for every in (1, 3, 4):
        path, steps = tmp_path / str(every), list(range(every, 13, every))
        assert [version.step for version in td.list_versions(path)] == steps
        for step in steps:
            assert_same(td.load_state_dict(path, step), dict(states[step]))
        assert newest_rows(path)["users"] <= 8 * every
