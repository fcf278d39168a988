"""Going on with another number of ranks: each sample once, and no gradient lost."""

import contextlib
import itertools
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import torchdelta as td
from test.support.models import Towers, assert_same, ddp, snapshot
from test.support.positions import draws
from test.support.ranks import run_ranks
from test.support.resume import Recipe, Trainer, checkpointed_run
from torchdelta.checkpoint.moved_gradients import merge

JOB = """
import os, signal, sys
import torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
import torchdelta as td

batch_size, kill_at = map(int, sys.argv[1:])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(120, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=1)
loader = DataLoader(range(120), batch_size, sampler=DistributedSampler(range(120)), num_workers=1)
checkpoints = td.DeltaCheckpointing("saved", td.DeltaTracker(model, optimizer), every=1)
with td.FullSync(loader, hooks=[checkpoints]) as batches, open("ids", "a", 1) as log:
    checkpoints.restore(batches)
    for epoch in range(batches.epoch, 2):
        loader.sampler.set_epoch(epoch)
        for ids in batches:
            if batches.step == kill_at:
                checkpoints.wait()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            log.write("".join(f"{epoch}:{each} " for each in ids.tolist()) + "\\n")
            optimizer.zero_grad()
            model(ids).sum().backward()
            optimizer.step()
"""


def test_a_torchrun_job_goes_from_two_ranks_to_three_to_one(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    for ranks, batch_size, kill_at in (2, 3, 6), (3, 5, 14), (1, 7, 0):
        launch = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--standalone"
        arguments = "--local-addr=127.0.0.1", "job.py", str(batch_size), str(kill_at)
        done = subprocess.run(
            [sys.executable, *launch, *arguments], cwd=tmp_path, capture_output=True
        )
        assert (done.returncode != 0, b"SIGKILL" in done.stderr) == (bool(kill_at),) * 2, (
            done.stderr
        )
    ids = (tmp_path / "ids").read_text().split()
    assert sorted(ids) == sorted(f"{epoch}:{each}" for epoch in (0, 1) for each in range(120))


def loader_for(kind, rank, size, batch_size, drop_last):
    sampler = StatefulDistributedSampler if kind == "stateful" else DistributedSampler
    sampler = sampler(range(53), size, rank, seed=3, drop_last=drop_last)
    if kind == "sliced":
        return DataLoader(torch.arange(53), None, sampler=BatchSampler(sampler, batch_size, False))
    loader = StatefulDataLoader if kind == "stateful" else DataLoader
    return loader(range(53), batch_size, sampler=sampler)


def some_steps(rank, size, steps, states, *options):
    state = states and states[rank if len(states) == size else 0]
    loader = loader_for(options[0], rank, size, *options[1:])
    with td.FullSync(loader) as stage:
        if state:
            stage.load_state_dict(state)
            stage.load_state_dict(stage.state_dict())  # As after a checkpoint before any step.
        seen = [each for batch in itertools.islice(stage, steps) for each in batch.tolist()]
        return seen, stage.state_dict(), draws()


@pytest.mark.parametrize(
    ("kind", "drop_last"), [("plain", False), ("stateful", True), ("sliced", False)]
)
def test_several_changes_within_one_epoch(kind, drop_last):
    states, seen = [], []
    for size, batch_size, steps in (2, 4, 2), (3, 2, 1), (3, 1, 2), (1, 5, 1), (3, 4, None):
        ranks = run_ranks(size, some_steps, size, steps, states, kind, batch_size, drop_last)
        assert len({len(own) for own, *_ in ranks}) == 1
        if len(states) not in (0, size):
            assert len({each for *_, drawn in ranks for each in drawn}) == 3 * size
        states = [state for _, state, _ in ranks]
        seen += itertools.chain.from_iterable(zip(*(own for own, *_ in ranks), strict=True))
    order = list(DistributedSampler(range(53), 1, 0, seed=3))
    assert seen == (order[:51] if drop_last else order + order[:1])


def test_a_sampler_that_was_built_otherwise_is_refused():
    ((_, state, _), _) = run_ranks(2, some_steps, 2, 1, None, "plain", 4, False)
    for sampler in DistributedSampler(range(53), 1, 0, seed=4), range(53):
        with td.FullSync(DataLoader(range(53), sampler=sampler)) as stage:
            stage.load_state_dict(state)
            with pytest.raises(td.PositionError, match=r"'seed': 3.*restart_epoch"):
                list(stage)


def restore_elsewhere(rank, path, step):
    trainer = Trainer(Recipe(), rank)
    tracker = td.DeltaTracker(trainer.model, trainer.optimizers)
    checkpoints, ends = td.DeltaCheckpointing(path, tracker, every=100), []
    with td.FullSync(list(range(6)), hooks=[ends.append]) as batches:
        checkpoints.restore(batches, step=step)
        state = snapshot(trainer.bare, *trainer.optimizers)
        if step % 6:
            with pytest.raises(td.PositionError, match=r"another number of ranks.*restart_epoch"):
                next(iter(batches))
            batches.restart_epoch()
        return state, len(list(batches)), ends[-1]


def test_where_the_rest_is_unknown_no_data_is_trained_twice_unasked(tmp_path):
    run_ranks(1, checkpointed_run, Recipe(epochs=2), tmp_path)
    for step, expected in (8, (6, td.Boundary(14, 1, True))), (6, (0, td.Boundary(6, 0, True))):
        for state, *outcome in run_ranks(2, restore_elsewhere, tmp_path, step):
            assert_same(state[0], td.load_state_dict(tmp_path, step))
            assert tuple(outcome) == expected


class ShufflesThenShares:
    def __iter__(self):
        return iter(np.random.permutation(12)[dist.get_rank() :: dist.get_world_size()].tolist())


class ShuffledByTheLoop:
    def __init__(self):
        self.rows = list(range(12))

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.rows[index]


def an_epoch(rank, state, is_prepared):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    rows = ShuffledByTheLoop()
    loader = DataLoader(rows, None, sampler=DistributedSampler(rows, shuffle=False))
    with td.FullSync(loader if is_prepared else ShufflesThenShares()) as stage:
        stage.load_state_dict(state or stage.state_dict())
        if is_prepared:
            random.shuffle(rows.rows)
        return list(stage), stage.state_dict()


@pytest.mark.parametrize("is_prepared", [False, True])
def test_ranks_that_must_shuffle_alike_still_do(is_prepared):
    (_, state), _ = run_ranks(2, an_epoch, None, is_prepared)
    shares = [own for own, _ in run_ranks(3, an_epoch, state, is_prepared)]
    assert Counter(itertools.chain(*shares)) == Counter(range(12))


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.keyed, self.plain = td.ZchEmbedding(60, 2, num_buckets=6), Towers(rows=12).users

    def forward(self, ids):
        return (self.keyed(ids).sum(1) * self.plain(ids).sum(1)).mean()


def accumulate(rank, path, size, steps):
    """Each step has all twelve ids, over however many ranks. Only the third is applied."""
    torch.manual_seed(0)
    bare = td.shard(Accumulating())
    model, optimizer = ddp(bare), torch.optim.SGD(bare.parameters(), lr=1)
    bare.plain.sparse = size == 1
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(model, optimizer), every=1)
    for step in range((checkpoints.restore() or 0) + 1, steps + 1):
        with model.no_sync() if step < 3 and size > 1 else contextlib.nullcontext():
            (step * model(torch.arange(12).chunk(size)[rank])).backward()
        if step == 3:
            optimizer.step()
        checkpoints.save(step)
    checkpoints.close()
    return bare.eval().keyed(torch.arange(12)).detach(), bare.plain.weight.detach()


@pytest.mark.parametrize("sizes", [(2, 3, 1), (1, 3, 2)])
def test_pending_gradients_move_with_the_job(tmp_path, sizes):
    (expected,) = run_ranks(1, accumulate, tmp_path / "plain", 1, 3)
    for steps, size in enumerate(sizes, 1):
        found = run_ranks(size, accumulate, tmp_path / "moved", size, steps)
    for each in found:
        torch.testing.assert_close(each, expected)


def test_a_shards_gradient_of_format_1_is_not_taken_for_the_whole_tables():
    parameters, ranks = (
        [torch.zeros(2, 3)],
        [{"gradients": [torch.ones(2, 3)], "gradient_places": None}],
    )
    assert merge(parameters, [("table", None)], ranks, 1)[0].eq(1).all()
    assert merge(parameters, [("table", [(0, 0)])], ranks, 1) == [None]
