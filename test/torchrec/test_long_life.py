"""Growth, budgets, the feed of changes and the momentum modes, on TorchRec's tables."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed.model_tracker import types
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec

import torchdelta as td
from test.support.models import assert_same
from test.support.ranks import run_ranks
from test.torchrec.models import Setup, train_step, whole_state
from torchdelta.storage.log import VersionLog


def growing(rank, path):
    setups = [Setup("row", "table"), Setup("columns", "data"), Setup("row", fused=False)]
    for number, setup in enumerate([*setups, Setup("row", rule="row_wise")]):
        stored = None
        for each in (setup, replace(setup, rows=1500)):
            model, optimizer = each.build(seed=each.rows)
            tracker, built = td.DeltaTracker(model, optimizer), whole_state(model, optimizer)
            hook = td.DeltaCheckpointing(path / str(number), tracker, every=1)
            if hook.restore(strict=False) is not None:
                for key, value in whole_state(model, optimizer).items():
                    assert_same(value, torch.cat([stored[key], built[key][len(stored[key]) :]]))
            for batch in each.batches(2, rank):
                train_step(model, optimizer, batch), hook.save()
            hook.close()
            stored = whole_state(model, optimizer)
        for key, value in td.load_state_dict(path / str(number)).items():
            assert_same(value, stored[key], key)


def test_sharded_tables_grow(tmp_path):
    run_ranks(2, growing, tmp_path)


def budgeted(rank, path):
    setup = Setup("row", "columns")
    model, optimizer = setup.build()
    publisher = td.DeltaPublish(path, td.DeltaTracker(model, optimizer), every=1, budget=0.004)
    with td.FullSync(setup.batches(5, rank), hooks=[publisher]) as batches:
        for batch in batches:
            train_step(model, optimizer, batch)
    _, *limited, _ = VersionLog(path).manifests()
    assert len(limited) == 4 and max(max(m.rows_by_table().values()) for m in limited) == 4
    live = whole_state(model, optimizer)
    for key, value in td.load_state_dict(path).items():
        assert_same(value, live[key], key)


def test_a_budget_holds_over_all_shards(tmp_path):
    run_ranks(2, budgeted, tmp_path)


def test_a_managed_collision_table_is_fed_by_raw_id(tmp_path):
    setup, mirror, since, evictions = Setup(eviction="LRU", rows=25), {}, None, 0
    model, optimizer = setup.build()
    publisher = td.DeltaPublish(tmp_path, td.DeltaTracker(model, optimizer), every=1)
    for batch in setup.batches(15, 0):
        train_step(model, optimizer, batch), publisher.publish(), publisher.wait()
        (change,) = td.changes(tmp_path, since)
        since, users = change.step, [t for n, t in change.tables.items() if n.endswith("users")]
        for ids, rows, evicted, whole in users:
            mirror = {} if whole else {k: v for k, v in mirror.items() if k not in evicted}
            mirror.update(zip(ids.tolist(), rows, strict=True))
            evictions += len(evicted)
        state = {k.rpartition(".")[2]: v for k, v in model.state_dict().items() if "users" in k}
        pairs = zip(state["_mch_sorted_raw_ids"], state["_mch_remapped_ids_mapping"], strict=True)
        assert_same(mirror, {int(k): state["weight"][v] for k, v in pairs if k != 2**63 - 1})
    assert evictions


def beside_torchrecs(rank, name):
    """With one table on each rank, since TorchRec's modes are right only for a kernel's first."""
    setup = Setup("first", "table", "adagrad" if name == "MOMENTUM_LAST" else "row_wise")
    model, optimizer = setup.build()
    (lookup,) = model.module.tables._lookups
    (kernel,) = (each._emb_module for each in lookup._emb_modules)
    if name == "MOMENTUM_LAST":  # TorchRec reads only what a GPU has.
        kernel.momentum1_dev = kernel.momentum1_host
    theirs = ModelDeltaTrackerTrec(model, mode=types.TrackingMode[name])
    ours = td.DeltaTracker(model, optimizer, mode=td.TrackingMode[name])
    for start in (0, 20):
        for seed in range(start, start + 20):
            theirs.step()
            train_step(model, optimizer, replace(setup, rows=60).batch(2 * seed + rank))
        ((table, expected),) = theirs.get_unique().items()
        found = ours.get_unique()[table]
        assert found.ids.tolist() == expected.ids.tolist() and expected.states.sum() > 0
        torch.testing.assert_close(found.states, expected.states, rtol=1e-5, atol=0)
        ours.clear()
    dist.barrier()


@pytest.mark.parametrize("name", ["MOMENTUM_LAST", "MOMENTUM_DIFF", "ROWWISE_ADAGRAD"])
def test_the_momentum_modes_give_what_torchrecs_tracker_does(name):
    run_ranks(2, beside_torchrecs, name)
