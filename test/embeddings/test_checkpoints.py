"""Checkpoints of keyed tables: exact resumes, other world sizes, and the readers of a log."""

import json
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import torchdelta as td
from test.support.keyed import (
    EVERY_ID,
    Mixed,
    MixedRun,
    answers,
    fill,
    handles_in,
    mixed_batch,
    mixed_ids,
    records_of,
)
from test.support.models import assert_same, snapshot
from test.support.ranks import run_ranks
from test.support.resume import Recipe, assert_resumes_exactly
from torchdelta.cli import main
from torchdelta.config import CONFIG
from torchdelta.storage.log import VersionLog

SAMPLE = Path(__file__).parents[1] / "samples" / "keyed-1"


@dataclass
class Keyed(Recipe):
    """The plain run has a database of its own. The killed and the resumed run share theirs."""

    folder: Path = Path()
    steps: int = 5

    def model(self):
        done = (self.folder / "plain-run-done").exists()
        model = td.shard(Mixed(self.folder / ("db" if done else "plain-db")))
        return model if (self.folder / "log").exists() else fill(model)

    def optimizers(self, model):
        zch = torch.optim.SparseAdam([model.zch.users.weight], lr=0.1)  # Its state comes late.
        rest = [p for p in model.parameters() if p is not model.zch.users.weight]
        return [zch, torch.optim.Adagrad(rest, lr=0.1)]

    def source(self, rank, size):
        return []

    def begin_epoch(self, source, epoch):
        first = 1000 * (dist.get_rank() if dist.is_initialized() else 0) + self.steps * epoch
        source[:] = [mixed_batch(first + index, size=4) for index in range(self.steps)]

    def tracker(self, model, optimizers):
        return td.RawIdTracker(model, optimizers, ids=mixed_ids, audit=True)

    def state(self, model):
        assert all(stats["evictions"] for stats in model.zch.stats().values())
        (self.folder / "plain-run-done").touch()
        return snapshot(model), records_of(model.items)


@pytest.mark.parametrize(("ranks", "accumulate", "kill"), [(1, 1, 9), (2, 1, 9), (2, 2, 6)])
def test_a_killed_run_resumes_exactly_from_small_deltas(tmp_path, ranks, accumulate, kill):
    recipe = Keyed(folder=tmp_path, accumulate=accumulate)
    restored = assert_resumes_exactly(recipe, tmp_path / "log", ranks=ranks, kills=(kill,))
    assert restored == kill - 1  # With accumulation, that is an epoch's end with gradients pending.
    base, *later = td.list_versions(tmp_path / "log")
    deltas = [version.nbytes for version in later if version.kind == "delta"]
    assert len(deltas) >= len(later) - 1 and statistics.median(deltas) < base.nbytes / 2


def whole_tables(run):
    """For each tensor that has rows, this rank's part, in the order of ranks."""
    found = dict(zip(("items.ids", "items.records"), records_of(run.bare.items), strict=True))
    for name in "users", "tags":
        table = run.bare.zch[name]
        own = {"weight": table.weight.data, "sum": run.optimizer.state[table.weight]["sum"]}
        found |= {f"{name}.{key}": value for key, value in (own | table.row_buffers()).items()}
    parts = [found]
    if dist.is_initialized():
        dist.all_gather_object(parts := [None] * dist.get_world_size(), found)
    whole = {key: torch.cat([part[key] for part in parts]) for key in found}
    order = whole["items.ids"].argsort()
    return whole | {key: whole[key][order] for key in ("items.ids", "items.records")}


def train_two(rank, folder):
    run = MixedRun(folder)
    fill(run.bare)
    for _ in range(3):
        run.train().save()
    whole = whole_tables(run), answers(run.bare)
    run.model(mixed_batch(rank)).backward()
    run.step += 1
    run.save()  # With gradients pending, which belong to these shards.
    return whole


def go_on(rank, folder):
    run = MixedRun(folder)
    run.restore(4).train()
    restored = whole_tables(run.restore(3)), answers(run.bare)
    run.train(2).save().train().restore(5)
    assert_same(run.state(), run.saved[5])
    return restored, whole_tables(run)


def test_two_ranks_restore_on_one_and_three_with_the_same_row_for_each_id(tmp_path):
    expected, _ = run_ranks(2, train_two, tmp_path)
    for size in 1, 3:
        for restored, later in run_ranks(size, go_on, tmp_path):
            assert_same(restored, expected)
            stored = td.load_state_dict(tmp_path / "checkpoints")
            assert_same(stored["items.records"], later["items.records"])
            assert_same(stored["zch.tags.owners"], later["tags.owners"])


def restore_and_list_reads(rank, folder):
    run, read, load = MixedRun(folder), [], VersionLog.load
    VersionLog.load = lambda log, file, **how: read.append(file.path) or load(log, file, **how)
    return whole_tables(run.restore(3)), [path for path in read if "keyed" in path]


def test_as_many_ranks_each_read_only_their_own_records(tmp_path):
    (expected, _), _ = run_ranks(2, train_two, tmp_path)
    for rank, (restored, read) in enumerate(run_ranks(2, restore_and_list_reads, tmp_path)):
        assert_same(restored, expected)
        assert read and all(f"-rank{rank}-" in path for path in read)


@pytest.fixture
def run(tmp_path):
    run = MixedRun(tmp_path)
    fill(run.bare)
    for _ in range(3):
        run.train().save()
    return run


@pytest.mark.parametrize("deleted", [True, False], ids=["deleted", "later-steps"])
def test_a_restore_does_not_depend_on_the_local_database(run, tmp_path, deleted):
    assert len(run.train(3).state()[1][0]) > len(run.saved[3][1][0])
    run.bare.items.close()
    if deleted:
        shutil.rmtree(tmp_path / "db")
    again = MixedRun(tmp_path, cache_rows=1000)
    assert (len(again.state()[1][0]) == 0) == deleted
    for step in 3, 1:
        assert_same(again.restore(step).state(), run.saved[step])


def test_tables_that_were_saved_empty_are_emptied(tmp_path):
    run = MixedRun(tmp_path).save().train(2).restore(0)
    assert_same(run.state(), run.saved[0])
    assert not any(rows.any() for rows in answers(run.bare).values())
    assert td.load_state_dict(tmp_path / "checkpoints")["items.records"].shape == (0, 13)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"users": 300}, "num_embeddings=211"), ({"optimizer": "sgd"}, "optimizer='adam'")],
)
def test_other_settings_are_refused_and_change_nothing(run, tmp_path, options, message):
    other = MixedRun(tmp_path, database="other", **options).train()
    before = other.state()
    with pytest.raises(td.CheckpointError, match=message):
        other.restore()
    assert_same(other.state(), before)


def test_a_plain_state_dict_and_an_export_carry_the_kv_rows(run, tmp_path):
    log, file = tmp_path / "checkpoints", tmp_path / "model.safetensors"
    assert main(["export", str(log), str(file)]) == 0
    (state, _), (ids, records) = run.saved[3]
    for name, stored in ("a", td.load_state_dict(log)), ("b", safetensors.torch.load_file(file)):
        assert_same(stored, {**state, "items.ids": ids, "items.records": records})
        model = Mixed(tmp_path / name)
        model(mixed_batch(99))  # Rows that the load must drop.
        model.load_state_dict(stored)
        assert_same(answers(model), answers(run.bare))


def test_diff_names_raw_ids_and_compact_keeps_every_row(run, tmp_path, capsys):
    log = str(tmp_path / "checkpoints")
    assert main(["diff", log, "2", "3", "--json", "--top", "100"]) == 0
    changes, batch = json.loads(capsys.readouterr().out)["tensors"], mixed_batch(3)
    assert {row["id"] for row in changes["items.records"]["top"]} == set(batch["item"].tolist())
    slots = run.bare.zch.users.slots_of(batch["user"])
    assert {row["id"] for row in changes["zch.users.weight"]["top"]} == set(slots.tolist())
    assert main(["compact", log]) == 0
    newest = td.list_versions(log)[-1]
    assert (newest.step, newest.kind) == (3, "base")
    assert_same(run.train().restore().state(), run.saved[3])


def test_rows_that_are_overwritten_again_and_again_still_get_new_bases(tmp_path):
    table = td.KVEmbedding(tmp_path / "db", 4, cache_rows=4)
    checkpoints = td.DeltaCheckpointing(tmp_path / "log", td.DeltaTracker(table), every=1)
    for _ in range(20):
        table(EVERY_ID[:100]).sum().backward()
    for step in range(8):
        table(EVERY_ID[:40]).sum().backward()
        checkpoints.save(step)
    checkpoints.wait()
    kinds = [version.kind for version in td.list_versions(tmp_path / "log")]
    assert kinds == ["base", "delta", "delta"] * 2 + ["base", "delta"]


def sample_model(database):
    zch = td.ZchEmbedding(5, 2, num_buckets=1)
    return torch.nn.ModuleDict({"zch": zch, "kv": td.KVEmbedding(database, 2, lr=0.5)})


def test_a_stored_log_of_format_1_restores(tmp_path):
    model = sample_model(tmp_path / "db")
    optimizer = torch.optim.Adagrad(model.parameters())
    log = shutil.copytree(SAMPLE / "log", tmp_path / "log")
    assert [version.kind for version in td.list_versions(log)] == ["base", "delta"]
    assert td.DeltaCheckpointing(log, td.DeltaTracker(model, optimizer), every=1).restore() == 2
    expected = json.loads((SAMPLE / "expected.json").read_text())
    ids = torch.tensor(expected.pop("ids"))
    found = {name: table(ids) for name, table in model.eval().items()}
    found |= {
        "records": model.kv.read_records(ids),
        "sum": optimizer.state[model.zch.weight]["sum"],
    }
    assert {name: rows.tolist() for name, rows in found.items()} == expected


def long_run(rank, folder):
    CONFIG.file_bytes = 2048  # As for tables that are too large to copy at a boundary.
    run, replica = MixedRun(folder, keep=2), Mixed(folder / f"replica-{rank}").eval()
    subscriber = td.Subscriber(folder / "published", replica)
    fill(run.bare)

    def is_rebased():
        run.train(3).save().publish()
        assert subscriber.poll() == run.step
        assert_same(answers(replica), answers(run.bare))
        dist.barrier()
        oldest = [td.list_versions(folder / log)[0].number for log in ("checkpoints", "published")]
        dist.broadcast_object_list(oldest)
        return min(oldest) > 1

    while not is_rebased():
        assert run.step < 300
    assert list(folder.glob("checkpoints/*/*copy*keyed*"))
    for step in run.step, run.step - 3:
        assert_same(run.train().restore(step).state(), run.saved[step])
    run.checkpoints.close()
    run.publisher.close()
    dist.barrier()
    return handles_in(folder / "db")


def test_sharded_tables_get_new_bases_behind_training_and_the_old_ones_go(tmp_path):
    assert run_ranks(2, long_run, tmp_path) == [[], []]


def test_tables_with_two_names_restore(tmp_path):
    model = sample_model(tmp_path / "db")
    model.update({"zch2": model.zch, "kv2": model.kv})
    optimizer, saved = torch.optim.Adagrad(model.parameters()), {}
    checkpoints = td.DeltaCheckpointing(
        tmp_path / "log", td.DeltaTracker(model, optimizer), every=1
    )
    for step, ids in enumerate(EVERY_ID[:7].split([5, 1, 1])):
        sum(table(ids).sum() for table in model.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.save(step)
        saved[step] = snapshot(model, optimizer), records_of(model.kv), model.zch.slots_of(EVERY_ID)
    assert checkpoints.restore(step=1) == 1
    now = snapshot(model, optimizer), records_of(model.kv), model.zch.slots_of(EVERY_ID)
    assert_same(now, saved[1])


def shard_on_a_group_of_one(rank, path):
    table = td.shard(td.ZchEmbedding(8, 2), [dist.new_group([n]) for n in range(2)][rank])
    with pytest.raises(td.CheckpointError, match=r"sharded over 1 ranks, and 2 .* `group`"):
        td.DeltaCheckpointing(path, td.DeltaTracker(table), every=1).save()


def test_a_table_that_is_sharded_over_other_ranks_than_save_it_is_refused(tmp_path):
    run_ranks(2, shard_on_a_group_of_one, tmp_path)
    assert td.list_versions(tmp_path) == []
