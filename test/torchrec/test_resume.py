"""Runs that are killed and resumed, beside plain loops, for each kind of table and sharding."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec.distributed.train_pipeline import TrainPipelineBase, TrainPipelineSparseDist
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import torchdelta as td
from test.support.models import assert_same
from test.support.ranks import KILLED, die, logged, run_ranks
from test.torchrec.models import SIZE, Setup, local_state, train_step, whole_state
from torchdelta.storage.log import VersionLog
from torchdelta.torchrec import progress

EPOCHS, STEPS, KILL_AT = 2, 7, 11
BAGS = ["table", "row", "column", "columns", "table_row", "data"]

GROUPS = {
    "fused bags": [Setup(way) for way in BAGS],
    "fused rules": [
        Setup("row", "table", "sgd"),
        Setup("columns", "first", "row_wise"),
        Setup("table_row", "data", "row_wise"),
    ],
    "dense kernels": [
        Setup("table", fused=False),
        Setup("row", "columns", fused=False),
        Setup("columns", "data", "row_wise", fused=False),
    ],
    "sequences": [Setup("table", "row", bags=False), Setup("columns", "data", bags=False)],
    "dtensors": [Setup("table", "row", dtensor=True), Setup("columns", dtensor=True)],
    "zch": [
        Setup("row", rule="row_wise", eviction="LFU", rows=25),
        Setup("row", rule="row_wise", eviction="LRU", rows=25, bags=False),
        Setup("row", eviction="DistanceLFU", rows=25, options={"tracker": td.RawIdTracker}),
    ],
    "pipelines": [
        Setup("row", "data", options={"pipeline": TrainPipelineBase}),
        Setup("row", "table", options={"pipeline": TrainPipelineSparseDist, "warm_up": True}),
        Setup("row", eviction="LFU", rows=25, options={"pipeline": TrainPipelineSparseDist}),
    ],
    "unsharded": [
        Setup(),
        Setup(rule="row_wise", bags=False),
        Setup(fused=False, options={"warm_up": True}),
        Setup(eviction="LRU", rows=25),
        Setup(eviction="LFU", rows=25, bags=False, options={"tracker": td.RawIdTracker}),
    ],
}


class Trainer:
    def __init__(self, setup, rank, seed=0):
        self.model, self.optimizer = setup.build(seed)
        self.extra, self.data, self.pipeline = {}, setup.batches(STEPS + rank, rank), None
        if setup.options.get("warm_up"):
            stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=20, value=0.1)]
            self.optimizer = WarmupOptimizer(self.optimizer, stages, lr=0.1)
        else:
            self.extra["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        if kind := setup.options.get("pipeline"):
            self.pipeline = kind(self.model, self.optimizer, torch.device("cpu"))
        torch.manual_seed(100 + rank)

    def steps(self, batches):
        if self.pipeline and isinstance(batches, td.FullSync):
            steps = progress(self.pipeline, batches)
        else:
            steps = (train_step(self.model, self.optimizer, batch) for batch in batches)
        for _ in steps:
            for scheduler in self.extra.values():
                scheduler.step()
            yield

    def outcome(self):
        return local_state(self.model, self.optimizer), torch.rand(1)


def plain_runs(rank, setups, path):
    outcomes = []
    for index, setup in enumerate(setups):
        trainer = Trainer(setup, rank)
        for step, _ in enumerate(trainer.steps(trainer.data[:STEPS] * EPOCHS), 1):
            if step == KILL_AT - 1 and setup.users:
                dcp.save(trainer.model.state_dict(), checkpoint_id=path / f"dcp{index}")
        outcomes.append(trainer.outcome())
    return outcomes


def checkpointed_run(rank, setup, path, seed):
    """Yields after the restore, and after each step."""
    trainer = Trainer(setup, rank, seed)
    ids = None if setup.eviction or trainer.pipeline else lambda batch: batch.ids
    kind = setup.options.get("tracker", td.DeltaTracker)
    tracker = kind(trainer.model, trainer.optimizer, ids=ids, audit=True)
    checkpoints = td.DeltaCheckpointing(path, tracker, every=2, extra=trainer.extra)
    options = {"tracker": tracker, "hooks": [checkpoints], "auto_boundary": not trainer.pipeline}
    with td.FullSync(trainer.data, 30, **options) as batches:
        yield trainer, checkpoints, checkpoints.restore(batches)
        for _ in range(batches.epoch, EPOCHS):
            yield from trainer.steps(batches)


def killed_runs(rank, setups, path):
    """Each run stops dead in the same step, and one SIGKILL ends them all."""
    runs = [checkpointed_run(rank, s, path / str(n), seed=0) for n, s in enumerate(setups)]
    with logged() as warnings:
        for run in runs:
            _, checkpoints, _ = next(run)
            for _ in range(KILL_AT):
                next(run)
            checkpoints.wait()
    assert not warnings
    if dist.is_initialized():
        dist.barrier()
    die()


def resumed_runs(rank, setups, path):
    outcomes = []
    for index, setup in enumerate(setups):
        run = checkpointed_run(rank, setup, path / str(index), seed=1)
        trainer, _, restored = next(run)
        assert restored == KILL_AT - 1
        if setup.users:
            with torch.random.fork_rng():
                other, its_optimizer = setup.build(seed=2)
            dcp.load(loaded := other.state_dict(), checkpoint_id=path / f"dcp{index}")
            theirs = whole_state(other, its_optimizer) | {
                key: value for key, value in loaded.items() if "head" in key
            }
            ours = whole_state(trainer.model, trainer.optimizer)
            assert_same({key: ours[key] for key in loaded}, {key: theirs[key] for key in loaded})
        assert len(list(run)) == EPOCHS * STEPS - restored
        outcomes.append(trainer.outcome())
    return outcomes


@pytest.mark.parametrize("group", GROUPS)
def test_a_killed_run_ends_on_the_same_bits(tmp_path, group):
    setups, ranks = GROUPS[group], 1 if group == "unsharded" else 2
    expected = run_ranks(ranks, plain_runs, setups, tmp_path)
    assert run_ranks(ranks, killed_runs, setups, tmp_path) == [KILLED] * ranks
    assert_same(run_ranks(ranks, resumed_runs, setups, tmp_path), expected)
    for index, setup in enumerate(setups):
        if not setup.eviction:
            assert_deltas_hold_only_touched_rows(tmp_path / str(index), setup, ranks)


def assert_deltas_hold_only_touched_rows(path, setup, ranks):
    first, *later = VersionLog(path).manifests()
    last_step = first.step
    for manifest in later:
        steps, last_step = range(last_step, manifest.step), manifest.step
        seeds = [1000 * rank + step % STEPS for rank in range(ranks) for step in steps]
        ids = torch.stack([setup.batch(seed).ids.values() for seed in seeds])
        touched = [len(ids[:, :SIZE].unique()), len(ids[:, SIZE:].unique())]
        assert [rows for _, rows in sorted(manifest.rows_by_table().items())][::-1] == touched, (
            setup
        )
