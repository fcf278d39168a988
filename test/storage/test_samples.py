"""Logs of format 1, which every later release must read.

`python -m test.storage.test_samples DIRECTORY` writes such logs. Never replace the stored ones.
"""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchdelta as td
from test.support.logs import kinds
from test.support.models import assert_same
from test.support.ranks import run_ranks

SAMPLES = Path(__file__).parents[1] / "samples"
ROWS = 32
SLOPE = torch.tensor([0.0, 1.0, 2.0, 5.0])


class Sample(nn.Module):
    """Every value is a small multiple of a power of two, and so the same on any machine."""

    def __init__(self):
        super().__init__()
        start = torch.arange(ROWS * 4.0).view(ROWS, 4)
        self.table = nn.Embedding.from_pretrained(start, freeze=False, sparse=True)
        self.bias = nn.Parameter(torch.zeros(2))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, ids):
        self.seen += ids.sum()
        return (self.table(ids) * SLOPE).sum() + self.bias.sum()


def train(rank, root):
    """Rank r looks row 10 r + s up at step s. It stops after step 3 of 5."""
    model = Sample()
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizers = [
        torch.optim.SGD([model.table.weight], lr=1),
        torch.optim.SGD([model.bias], lr=1, momentum=0.5),
    ]
    tracker = td.DeltaTracker(wrapped, optimizers)
    hooks = [
        td.DeltaCheckpointing(root / "checkpoints-1", tracker, every=1),
        td.DeltaPublish(root / "published-1", tracker, every=1, dtype="int8"),
    ]
    source, steps = [torch.tensor([10 * rank + step]) for step in range(1, 6)], []
    torch.manual_seed(rank)
    with td.FullSync(source, tracker=tracker, hooks=hooks) as batches:
        resumed = hooks[0].restore(batches)
        for ids in batches:
            if batches.step == 4 and not resumed:
                break
            model.zero_grad()
            wrapped(ids).backward()
            for optimizer in optimizers:
                optimizer.step()
            steps.append(batches.step)
    return steps, model.state_dict(), torch.equal(torch.get_rng_state(), seeded(rank))


def seeded(seed):
    return torch.Generator().manual_seed(seed).get_state()


def expected(step, rank=0):
    weight, steps = torch.arange(ROWS * 4.0).view(ROWS, 4), torch.arange(1, step + 1)
    weight[torch.cat([steps, 10 + steps])] -= SLOPE / 2
    bias = torch.full((2,), 2 - 2 * step - 2.0 ** (1 - step))
    return {"table.weight": weight, "bias": bias, "seen": 10 * rank + steps.sum()}


@pytest.mark.parametrize("name", ["checkpoints-1", "published-1"])
def test_each_step_reads_as_it_was_written(name, cli):
    assert kinds(SAMPLES / name) == ["base", "delta", "delta"]
    assert cli.json("verify", SAMPLES / name)["restorable"] == [1, 2, 3]
    error = 3 / 510 + 1e-4 if name == "published-1" else 0
    for step in (1, 2, 3):
        found = td.load_state_dict(SAMPLES / name, step)
        torch.testing.assert_close(found, expected(step), atol=error, rtol=0)
    model = Sample()
    assert td.Subscriber(SAMPLES / name, model).poll() == 3
    assert_same(model.state_dict(), found)


def test_two_ranks_resume_from_them(tmp_path):
    for name in ("checkpoints-1", "published-1"):
        shutil.copytree(SAMPLES / name, tmp_path / name)
    for rank, (steps, state, has_own_rng) in enumerate(run_ranks(2, train, tmp_path)):
        assert steps == [4, 5] and has_own_rng
        assert_same(state, expected(5, rank))
    assert_same(td.load_state_dict(tmp_path / "checkpoints-1"), expected(5))
    assert kinds(tmp_path / "published-1")[3] == "delta"


if __name__ == "__main__":
    run_ranks(2, train, Path(sys.argv[1]))
