"""What the trackers make of TorchRec's tables."""

import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.train_pipeline import TrainPipelineBase, TrainPipelineSparseDist

import torchdelta as td
from test.support.docs import assert_example_holds, setting
from test.support.models import assert_same
from test.support.ranks import logged, run_ranks
from test.torchrec.models import KEYS, SIZE, Setup, local_state, train_step, whole_state
from torchdelta.storage.log import VersionLog
from torchdelta.torchrec import TrecTracker, progress

USERS, GOODS = "tables.embedding_bags.users", "tables.embedding_bags.goods"


def marked(ids):
    model, optimizer = Setup().build()
    tracker = td.DeltaTracker(model, optimizer, ids=lambda batch: batch)
    tracker.observe(ids)
    return {name: rows.tolist() for name, rows in tracker.get_unique_ids().items()}


def jagged(keys, values):
    return KeyedJaggedTensor(keys, torch.tensor(values), lengths=torch.ones(len(values)).int())


def test_ids_go_by_feature_or_by_table():
    ids = jagged(["last_item", "dense", "user", "item"], [1, 5000, 3, 4])
    assert marked(ids) == {USERS: [3], GOODS: [1, 4]}
    assert marked({"users": [1], "item": ids["item"], GOODS: [7]}) == {USERS: [1], GOODS: [4, 7]}
    with pytest.raises(ValueError, match=r"No table has any of the features.*last_item"):
        marked(jagged(["usr"], [1]))
    with pytest.raises(ValueError, match="Id 5000 is out of range"):
        marked(jagged(["user"], [5000]))


def odd_updates(rank, path):
    setup = Setup("first", "columns")
    model, optimizer = setup.build()
    # The fused optimizer is left out, and is stored all the same.
    dense = optimizer.optimizers[0][1]
    tracker = td.DeltaTracker(model, dense, audit=True, mode=td.TrackingMode.EMBEDDING)
    checkpoints = td.DeltaCheckpointing(path, tracker, every=1)
    checkpoints.save(0)
    first, batch = whole_state(model, optimizer), setup.batch(0)
    batch.ids.values()[0] = 5000
    with torch.no_grad():
        model(setup.batch(1))
    loss, _ = model(batch)
    checkpoints.save(1)
    assert not any(map(len, tracker.get_unique_ids().values()))
    loss.backward()
    found = tracker.get_unique()
    assert found[USERS].ids.tolist() == (
        [] if rank else sorted([0, *setup.batch(0).ids.values()[1:SIZE]])
    )
    own_columns = torch.arange(16).view(4, 4)[rank::2].flatten()
    assert_same(found[GOODS].states, first[f"{GOODS}.weight"][found[GOODS].ids][:, own_columns])
    optimizer.step()
    checkpoints.save(2)
    expected = local_state(model, optimizer)
    train_step(model, optimizer, setup.batch(2))
    checkpoints.restore()
    assert_same(local_state(model, optimizer), expected)

    tracker.clear()
    model.load_state_dict(model.state_dict())
    assert len(tracker.get_unique_ids()[GOODS]) == setup.rows


def test_late_updates_stray_ids_and_outside_writes_are_seen(tmp_path):
    run_ranks(2, odd_updates, tmp_path)


def accumulating(rank, path, stop):
    setup = Setup("row", "data", fused=False)
    model, optimizer = setup.build()
    train_step(model, optimizer, setup.batch(9))  # A static graph cannot begin by accumulating.
    optimizer.zero_grad()
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(model, optimizer), every=1)
    for step in range((checkpoints.restore() or 0) + 1, stop + 1):
        model(setup.batch(10 * step + rank))[0].backward()
        if step % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        checkpoints.save(step)
    checkpoints.wait()
    return local_state(model, optimizer)


def test_a_dense_kernel_gets_its_pending_gradient_back(tmp_path):
    expected = run_ranks(2, accumulating, tmp_path / "plain", 4)
    run_ranks(2, accumulating, tmp_path / "ckpt", 3)
    assert_same(run_ranks(2, accumulating, tmp_path / "ckpt", 4), expected)


def evicting(rank, path, sharding):
    setup = Setup(sharding, rule="row_wise", eviction="LRU", rows=400)
    model, optimizer = setup.build()
    tracker = td.RawIdTracker(model, optimizer, audit=True)
    checkpoints = td.DeltaCheckpointing(path, tracker, every=1)
    mapper = getattr(model, "module", model).tables._managed_collision_collection
    mapper = mapper._managed_collision_modules["users"]

    def live():
        pairs = zip(
            mapper._mch_sorted_raw_ids.tolist(),
            mapper._mch_remapped_ids_mapping.tolist(),
            strict=True,
        )
        return {raw: slot for raw, slot in pairs if raw != 2**63 - 1}

    def train(ids):
        batch = setup.batch(0)
        batch.ids = jagged(KEYS, ids.repeat(3).tolist())
        batch.labels = torch.ones(len(ids))
        for _ in range(3):
            train_step(model, optimizer, batch)

    train(torch.arange(1000, 1450))
    checkpoints.save(1)
    tracker.clear()
    before, sorted_before = live(), mapper._mch_sorted_raw_ids.clone()
    train(torch.arange(8).repeat(3))
    checkpoints.save(2)
    checkpoints.wait()
    after, found = live(), tracker.get_raw_ids()["tables._embedding_module.embedding_bags.users"]
    assert (mapper._mch_sorted_raw_ids != sorted_before).sum() > 3 * 8
    assert found.ids.tolist() == sorted(after.keys() - before.keys()) != []
    assert found.evicted.tolist() == sorted(before.keys() - after.keys()) != []
    assert found.slots.tolist() == [after[raw] for raw in found.ids.tolist()]


@pytest.mark.parametrize(("ranks", "sharding"), [(1, None), (2, "row")])
def test_an_eviction_costs_its_slots_and_names_its_raw_ids(tmp_path, ranks, sharding):
    run_ranks(ranks, evicting, tmp_path, sharding)
    # Eight new ids, and on each rank the slot that they shared until they got their own.
    assert set(VersionLog(tmp_path).manifest(2).rows_by_table().values()) == {8 + ranks}


def through_torchrec(rank, setup, path, **options):
    model, optimizer = setup.build()
    theirs = ModelDeltaTrackerTrec(model, **options)
    with logged() as warnings:
        tracker = TrecTracker(theirs, model, optimizer, audit=True)
        checkpoints = td.DeltaCheckpointing(path / "ckpt", tracker, every=1)
        hooks = [checkpoints, td.DeltaPublish(path / "serve", tracker, every=2)]
        with td.FullSync(setup.batches(4, rank), 30, tracker=tracker, hooks=hooks) as batches:
            for batch in batches:
                train_step(model, optimizer, batch)
                assert setup.eviction or theirs.get_unique_ids()
                theirs.step()
                theirs.clear()
    state = whole_state(model, optimizer)
    train_step(model, optimizer, setup.batch(9))
    checkpoints.restore()
    assert_same(whole_state(model, optimizer), state)
    for key, value in td.load_state_dict(path / "serve").items():
        assert_same(value, state[key])
    rows = VersionLog(path / "ckpt").manifest(4).rows_by_table()
    return [rows[name] for name in sorted(rows)], " ".join(warnings)


def through_torchrec_each(rank, path):
    cases = [Setup("row", "columns"), Setup("table", "data"), Setup("row", eviction="LFU", rows=25)]
    return [through_torchrec(rank, setup, path / str(n)) for n, setup in enumerate(cases)]


def test_torchrecs_tracker_drives_both_hooks(tmp_path):
    covered, dense, mapped = run_ranks(2, through_torchrec_each, tmp_path)[0]
    assert covered == ([16, 8], "")
    assert dense[0][0] <= 4 * SIZE and dense[1] == ""  # Its rows are compared.
    assert mapped[0] == [25, 25]
    assert "sees nothing of a managed collision table" in mapped[1]


def rewinding(rank, path, kind):
    setup, seen = Setup("row"), []
    model, optimizer = setup.build()
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(model, optimizer), every=1)
    pipeline = kind(model, optimizer, torch.device("cpu"))
    with td.FullSync([]) as automatic, pytest.raises(ValueError, match="auto_boundary=False"):
        progress(pipeline, automatic)
    with td.FullSync(setup.batches(6, rank), 30, hooks=[checkpoints], auto_boundary=False) as stage:
        for loss in progress(pipeline, stage):
            seen.append(float(loss))
            if len(seen) == 4:
                checkpoints.restore(stage, step=2)
        assert (stage.step, stage.epoch) == (6, 1)
    dist.barrier()
    assert len(seen) == 8
    assert seen[2:4] == seen[4:6]


@pytest.mark.parametrize("kind", [TrainPipelineBase, TrainPipelineSparseDist])
def test_a_pipeline_goes_back_with_a_restore_inside_its_loop(tmp_path, kind):
    run_ranks(2, rewinding, tmp_path, kind)


def docstring_example(_, folder):
    names, (model, optimizer) = setting(folder), Setup("table").build()
    names |= {
        "model": model,
        "optimizer": optimizer,
        "ModelDeltaTrackerTrec": ModelDeltaTrackerTrec,
    }
    assert_example_holds(TrecTracker, names)
    assert len(td.list_versions("runs/ckpt")) == 1


def test_the_references_example(tmp_path):
    run_ranks(1, docstring_example, tmp_path)
