"""Writes to TorchRec's tables that no kernel announced."""

import pytest
import torch

import torchdelta as td
from test.support.models import assert_same
from test.support.ranks import run_ranks
from test.support.writes import VIEWS, late_gathers, scans, through_data
from test.torchrec.models import Setup, local_state, train_step
from torchdelta._compat import address_of
from torchdelta.storage.log import VersionLog

SETUPS = {
    "unsharded": Setup(),
    "fused": Setup("row", "columns"),
    "sequences": Setup("row", "table", bags=False, rule="row_wise"),
    "DTensors": Setup("row", "columns", dtensor=True),
    "dense kernels": Setup("row", "data", fused=False),
    "managed collisions": Setup("row", rule="row_wise", eviction="LRU", rows=400),
}


class Job:
    def __init__(self, rank, path, setup):
        self.path, self.setup, self.rank, self.saved = path, setup, rank, {}
        self.model, self.optimizer = setup.build()
        self.tracker = td.DeltaTracker(self.model, self.optimizer)
        self.checkpoints = td.DeltaCheckpointing(path, self.tracker, every=1)

    def train(self):
        train_step(self.model, self.optimizer, self.setup.batch(10 * len(self.saved) + self.rank))
        return self

    def save(self):
        """Returns the most rows that it wrote of a table."""
        self.checkpoints.save(step := len(self.saved))
        self.checkpoints.wait()
        self.saved[step] = local_state(self.model, self.optimizer)
        *_, newest = VersionLog(self.path).manifests()
        return max(newest.rows_by_table().values())

    def assert_restores(self):
        for step, state in self.saved.items():
            self.checkpoints.restore(step=step)
            assert_same(local_state(self.model, self.optimizer), state, f"step {step}")


def updated_while_gathered(job):
    job.train()
    places = [address_of(each.table.weight) for each in job.tracker._trackers.values()]
    job.saved[step := len(job.saved)] = local_state(job.model, job.optimizer)
    with late_gathers(before_plan=True) as held:
        job.checkpoints.save(step)
        job.train().checkpoints.wait()
    assert held or not any(each.table.layout.rows for each in job.tracker._trackers.values())
    assert places == [address_of(each.table.weight) for each in job.tracker._trackers.values()]


def followed_then_edited(rank, path, name):
    with scans() as made:
        job = Job(rank, path, SETUPS[name])
        job.train().save()
        job.checkpoints.restore()
        assert max(job.train().save() for _ in range(6)) < 100
        updated_while_gathered(job)
    assert not made, f"{name}: {made}"
    watch, *_ = job.tracker._trackers.values()
    for tensor in [each for each in watch.tensors().values() if each.is_floating_point()]:
        through_data(tensor, 77)
        job.train().save()
    kept = VIEWS["numpy"](watch.table.weight)
    for row in (80, 81):
        job.train().save()
        kept[row] += 1
    assert job.train().save() < 100
    job.assert_restores()


def each_setup(rank, path, names):
    for name in names:
        followed_then_edited(rank, path / name, name)


@pytest.mark.parametrize(("ranks", "names"), [(1, list(SETUPS)[:2]), (2, list(SETUPS)[1:])])
def test_kernels_keep_no_hashes_until_a_table_is_edited(tmp_path, ranks, names):
    run_ranks(ranks, each_setup, tmp_path, names)


def edited_map(rank, path):
    job = Job(rank, path, Setup("row", rule="row_wise", eviction="LFU", rows=400))
    job.train().train().train().save()
    counts = next(buffer for name, buffer in job.model.named_buffers() if "_mch_counts" in name)
    counts.data[:5] += torch.arange(5)
    job.save()
    job.assert_restores()


def test_an_edit_of_a_managed_collision_map(tmp_path):
    run_ranks(1, edited_map, tmp_path)


def through_dlpack(rank, path):
    job = Job(rank, path, SETUPS["fused"])
    shards = [value for value in job.model.state_dict().values() if hasattr(value, "local_shards")]
    kept = torch.from_dlpack(shards[0].local_shards()[0].tensor)
    for row in (80, 81, 82):
        job.train().save()
        kept[row] += 1
    assert job.train().save() < 100
    job.assert_restores()


def test_a_dlpack_view_of_a_shard_in_the_state_dict(tmp_path):
    run_ranks(1, through_dlpack, tmp_path)
