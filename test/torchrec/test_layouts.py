"""Restoring on other ranks and plans, and serving without any."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchdelta as td
from test.support import models
from test.support.logs import kinds
from test.support.models import assert_same
from test.support.ranks import run_ranks
from test.torchrec.models import Setup, train_step, whole_state
from torchdelta.cli import main
from torchdelta.storage.log import VersionLog
from torchdelta.torchrec import recorded_plan

ZCH = {"rule": "row_wise", "eviction": "LFU", "rows": 25}


def trained(rank, setup, path, steps=6, **publishing):
    model, optimizer = setup.build()
    tracker = td.DeltaTracker(model, optimizer)
    hooks = [
        td.DeltaCheckpointing(path / "ckpt", tracker, every=2),
        td.DeltaPublish(path / "serve", tracker, every=1, **publishing),
    ]
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with td.FullSync(setup.batches(steps, rank), 30, tracker=tracker, hooks=hooks) as batches:
        for batch in batches:
            train_step(model, optimizer, batch)
            scheduler.step()
    return whole_state(model, optimizer)


def restored(rank, setup, path):
    """The state or the refusal. It then trains on, and checks a delta on the old layout's chain."""
    model, optimizer = setup.build(seed=1)
    checkpoints = td.DeltaCheckpointing(path / "ckpt", td.DeltaTracker(model, optimizer), every=2)
    before = whole_state(model, optimizer)
    try:
        assert checkpoints.restore(step=6) == 6
    except td.CheckpointError as error:
        assert_same(whole_state(model, optimizer), before)
        return str(error)
    state = whole_state(model, optimizer)
    if setup.users:
        assert {round(64 * group["lr"], 6) for group in optimizer.param_groups} <= {0.1, 0.01}
    train_step(model, optimizer, setup.batch(99))
    checkpoints.save(7)
    later = whole_state(model, optimizer)
    train_step(model, optimizer, setup.batch(98))
    assert checkpoints.restore() == 7
    assert_same(whole_state(model, optimizer), later)
    return state


def each(rank, function, setups, path, **options):
    return [function(rank, setup, path, **options) for setup in setups]


def test_any_layout_reads_any_other(tmp_path):
    saved, _ = run_ranks(2, trained, Setup("table", "columns"), tmp_path)
    layouts = {
        1: [Setup(), Setup(fused=False), Setup("row", "column")],
        2: [Setup("row"), Setup("data", "first"), Setup("columns", "table", fused=False)],
        3: [Setup("row", "table_row"), Setup("column", "table", dtensor=True)],
    }
    for ranks, setups in layouts.items():
        for states in run_ranks(ranks, each, restored, setups, tmp_path):
            assert_same(states, [saved] * len(setups))
    assert set(kinds(tmp_path / "ckpt")[1:]) == {"delta"}


def test_an_unsharded_run_goes_on_sharded(tmp_path):
    setup = Setup(rule="row_wise", fused=False)
    (saved,) = run_ranks(1, trained, setup, tmp_path)
    setups = [Setup("row", "table", "row_wise"), Setup("column", rule="row_wise"), Setup("row")]
    for exact, other_columns, other_rule in run_ranks(2, each, restored, setups, tmp_path):
        assert_same(exact, saved)
        assert "a moment for each row of each column shard" in other_columns
        assert "was trained by RowWiseAdagrad and now by Adagrad" in other_rule


def served(setup, path):
    replica = setup.unsharded().eval()
    assert td.Subscriber(path / "serve", replica).poll() == 6
    return replica.state_dict()


def pairs_of_map(state, table):
    prefix = f"tables._managed_collision_collection._managed_collision_modules.{table}._mch_"
    columns = [
        state[prefix + name] for name in ("sorted_raw_ids", "remapped_ids_mapping", "counts")
    ]
    return sorted(torch.stack(columns, dim=1).tolist())


def test_a_sharded_zch_collection_fits_its_own_shards_or_one(tmp_path):
    saved, _ = run_ranks(2, trained, Setup("row", **ZCH), tmp_path)
    assert_same(
        td.load_state_dict(tmp_path / "ckpt"), {k: v for k, v in saved.items() if "/" not in k}
    )
    (states,) = run_ranks(1, each, restored, [Setup(**ZCH), Setup("row", **ZCH)], tmp_path)
    for state in [*states, served(Setup(**ZCH), tmp_path)]:
        for key, value in state.items():
            if "_managed_collision" not in key:
                assert_same(value, saved[key], key)
            elif key.endswith("raw_ids"):
                assert torch.equal(value, value.sort().values)
        assert pairs_of_map(state, "goods") == pairs_of_map(saved, "goods")
    for refusal in run_ranks(3, restored, Setup("row", **ZCH), tmp_path):
        assert "had 2 shards and now has 3" in refusal


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_sharded_trainer_feeds_an_unsharded_replica(tmp_path, dtype):
    saved, _ = run_ranks(2, trained, Setup("row", "columns"), tmp_path, dtype=dtype)
    state = served(Setup(), tmp_path)
    for key, value in state.items():
        bound = (saved[key].max() - saved[key].min()) / 500 if dtype and "tables" in key else 0
        assert (value - saved[key]).abs().max() <= bound, key
    assert_same(td.load_state_dict(tmp_path / "serve"), dict(state))
    assert main(["compact", str(tmp_path / "serve")]) == 0
    assert td.list_versions(tmp_path / "serve")[-1].kind == "base"
    assert_same(served(Setup(), tmp_path), state)


def restore_and_list_reads(rank, setup, path):
    model, optimizer = setup.build(seed=1)
    checkpoints = td.DeltaCheckpointing(path / "ckpt", td.DeltaTracker(model, optimizer), every=2)
    read, load = [], VersionLog.load
    VersionLog.load = lambda log, file, **options: (
        read.append(file.path) or load(log, file, **options)
    )
    checkpoints.restore()
    return read


def test_a_rank_reads_only_its_own_rows(tmp_path):
    run_ranks(2, trained, Setup("row", "table"), tmp_path)
    for rank, read in enumerate(
        run_ranks(2, restore_and_list_reads, Setup("row", "table"), tmp_path)
    ):
        of_tables = [path for path in read if "-rows" in path or "-tables" in path]
        assert len(set(of_tables)) == 3
        assert all(f"-rank{rank}-" in path for path in of_tables)


def loaded_by_dcp(rank, setup, folder):
    model, optimizer = setup.build(seed=1)
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)
    return {k: v for k, v in whole_state(model, optimizer).items() if not k.endswith("/sum")}


def test_dcp_loads_an_export_into_another_sharding(tmp_path):
    saved, _ = run_ranks(2, trained, Setup("table"), tmp_path)
    assert main(["export", str(tmp_path / "ckpt"), str(tmp_path / "dcp"), "--format", "dcp"]) == 0
    loaded, _ = run_ranks(2, loaded_by_dcp, Setup("row", "columns"), tmp_path / "dcp")
    assert len(loaded) > 2
    assert_same(loaded, {key: saved[key] for key in loaded})


def test_a_checkpoint_records_its_plan_once(tmp_path):
    run_ranks(2, trained, Setup("row", "table"), tmp_path)
    plan, digest, name = recorded_plan(tmp_path / "ckpt")
    tables = plan.plan["tables"]
    assert (tables["users"].sharding_type, tables["goods"].ranks) == ("row_wise", [1])
    assert name is None
    holders = [f"plan/{digest}" in m.whole for m in VersionLog(tmp_path / "ckpt").manifests()]
    assert holders == [True, False, False]
    run_ranks(2, restored, Setup("table"), tmp_path)
    assert recorded_plan(tmp_path / "ckpt").hash != digest
    assert recorded_plan(tmp_path / "ckpt", step=6).hash == digest
    assert recorded_plan(tmp_path / "serve") is None


def fsdp_run(rank, path, mesh, steps):
    model = models.Towers(rows=101, sparse=False)
    if mesh:
        fully_shard(
            model, mesh=init_device_mesh("cpu", mesh, mesh_dim_names=("a", "b")[: len(mesh)])
        )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(model, optimizer), every=1)
    start = checkpoints.restore() or 0
    for step in range(start + 1, steps + 1):
        model(models.make_batch(10 * step + rank, rows=101)).backward()
        if step % 2 == 0:  # So that odd steps are saved with pending gradients.
            optimizer.step()
            optimizer.zero_grad()
        checkpoints.save(step)
    checkpoints.wait()
    state = [model.state_dict(), optimizer.state_dict()["state"]]
    whole = torch.utils._pytree.tree_map(lambda t: getattr(t, "full_tensor", lambda: t)(), state)
    if mesh:
        dist.barrier()
    return [dict(part) for part in whole]


def test_fsdp2_parameters_resume_and_move(tmp_path):
    expected, _ = run_ranks(2, fsdp_run, tmp_path / "plain", (2,), 6)
    run_ranks(2, fsdp_run, tmp_path / "ckpt", (2,), 3)
    for ranks, mesh in [(2, (2,)), (3, (3,)), (2, (2, 1)), (1, None)]:
        assert_same(run_ranks(ranks, fsdp_run, tmp_path / "ckpt", mesh, 6)[0], expected)


def accumulating(rank, setup, path, steps):
    """All ranks have the same batches, so that their number does not matter."""
    model, optimizer = setup.build()
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(model, optimizer), every=1)
    for step in range((checkpoints.restore() or 0) + 1, steps + 1):
        model(setup.batch(step))[0].backward()
        if step == 3:
            optimizer.step()
        checkpoints.save(step)
    checkpoints.wait()
    return whole_state(model, optimizer)


def test_pending_gradients_move_to_another_plan(tmp_path):
    plans = [("row", "columns"), ("columns", "data"), ("table", "row")]
    plans = [Setup(*ways, fused=False) for ways in plans]

    def run(steps, setup, path):
        return run_ranks(2, accumulating, setup, path, steps)

    expected = run(3, plans[0], tmp_path / "plain")
    *_, found = (run(*each, tmp_path / "moved") for each in enumerate(plans, 1))
    torch.testing.assert_close(found, expected)
