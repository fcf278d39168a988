"""What each release stored, which every later one must read.

`python -m test.storage.test_samples DIRECTORY` writes logs like `checkpoints-2` and `published-2`.
Never replace those of a released format.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchdelta as td
from test.support import positions
from test.support.logs import contents, kinds, steps
from test.support.models import assert_same, ddp
from test.support.ranks import run_ranks
from torchdelta.storage.manifest import FORMAT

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


def train(rank, root, format=FORMAT):
    """Rank r looks row 10 r + s up at step s. It stops after step 3 of 5."""
    model = Sample()
    wrapped = ddp(model)
    optimizers = [
        torch.optim.SGD([model.table.weight], lr=1),
        torch.optim.SGD([model.bias], lr=1, momentum=0.5),
    ]
    tracker = td.DeltaTracker(wrapped, optimizers)
    hooks = [
        td.DeltaCheckpointing(root / f"checkpoints-{format}", tracker, every=1),
        td.DeltaPublish(root / f"published-{format}", tracker, every=1, dtype="int8"),
    ]
    source, trained = [torch.tensor([10 * rank + step]) for step in range(1, 6)], []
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
            trained.append(batches.step)
    return trained, model.state_dict(), torch.equal(torch.get_rng_state(), seeded(rank))


def seeded(seed):
    return torch.Generator().manual_seed(seed).get_state()


def expected(step, rank=0):
    weight, steps = torch.arange(ROWS * 4.0).view(ROWS, 4), torch.arange(1, step + 1)
    weight[torch.cat([steps, 10 + steps])] -= SLOPE / 2
    bias = torch.full((2,), 2 - 2 * step - 2.0 ** (1 - step))
    return {"table.weight": weight, "bias": bias, "seen": 10 * rank + steps.sum()}


@pytest.mark.parametrize("name", ["checkpoints-1", "published-1", "checkpoints-2", "published-2"])
def test_each_step_reads_as_it_was_written(name, cli):
    assert kinds(SAMPLES / name) == ["base", "delta", "delta"]
    assert cli.json("verify", SAMPLES / name)["restorable"] == [1, 2, 3]
    error = 3 / 510 + 1e-4 if "published" in name else 0
    for step in (1, 2, 3):
        found = td.load_state_dict(SAMPLES / name, step)
        torch.testing.assert_close(found, expected(step), atol=error, rtol=0)
    model = Sample()
    assert td.Subscriber(SAMPLES / name, model).poll() == 3
    assert_same(model.state_dict(), found)


@pytest.mark.parametrize("format", [1, 2])
def test_two_ranks_go_on_in_the_same_directories(tmp_path, format, cli):
    logs = [tmp_path / f"{name}-{format}" for name in ("checkpoints", "published")]
    for log in logs:
        shutil.copytree(SAMPLES / log.name, log)
    replica = td.Subscriber(logs[1], served := Sample())
    assert replica.poll() == 3
    for rank, (trained, state, has_own_rng) in enumerate(run_ranks(2, train, tmp_path, format)):
        assert trained == [4, 5] and has_own_rng
        assert_same(state, expected(5, rank))
    assert replica.poll() == 5
    assert_same(served.state_dict(), td.load_state_dict(logs[1]))
    # The samples' int8 rows have levels that are not rounded, so all of them differ once.
    assert [kinds(log)[3:5] for log in logs] == [["delta", "delta"], ["base", "delta"]]
    for log in logs:
        assert cli.json("verify", log)["restorable"] == [1, 2, 3, 4, 5]
    assert_same(td.load_state_dict(logs[0]), expected(5))


def rebased(step):
    """At step s, rows s and 31 - s were trained."""
    weight, rows = torch.arange(ROWS * 4.0).view(ROWS, 4), torch.arange(1, step + 1)
    weight[torch.cat([rows, 31 - rows])] -= SLOPE
    return {"table.weight": weight}


@pytest.mark.parametrize("name", ["rebased-1", "rebased-2"])
def test_a_streamed_base_and_a_compacted_one(name, tmp_path, cli):
    log = shutil.copytree(SAMPLES / name, tmp_path / name)
    assert kinds(log) == ["base", *["delta"] * 4, "base", "delta", "base"]
    for keep, kept in (8, range(1, 9)), (2, [6, 7, 8]), (1, [8]):
        assert cli("gc", log, "--keep", keep)[0] == 0 and steps(log) == list(kept)
        for step in kept:
            assert_same(td.load_state_dict(log, step), rebased(step))


def test_compacting_a_version_of_format_1_only_adds_files(tmp_path, cli):
    log = shutil.copytree(SAMPLES / "checkpoints-1", tmp_path / "log")
    before = contents(log)
    assert cli.json("compact", log)["needed"] and before.items() < contents(log).items()
    assert cli("gc", log, "--keep", 1)[0] == 0 and (steps(log), kinds(log)) == ([3], ["base"])
    assert_same(td.load_state_dict(log), expected(3))


@pytest.mark.parametrize("name", positions.LOADERS)
@pytest.mark.parametrize("place", ["within", "ended"])
def test_a_loaders_position_of_format_1(name, place):
    run_ranks(1, resume_loader, name, place)


def resume_loader(_, name, place):
    build, stored = positions.LOADERS[name], torch.load(SAMPLES / "positions-1/states.pt")
    positions.train(source := positions.built(build), source, expected := [])
    state, done = stored[name][place]
    rest, later = positions.staged(build, state)
    assert state["format"] == 1 and rest == expected[done:]
    assert positions.staged(build, later[0][0])[0] == expected[done + later[0][1] :]


def test_a_whole_model_that_a_program_pickled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Its KV tables name their databases by relative paths.
    model = torch.load(SAMPLES / "pickled-1/model.pt", weights_only=False).train()
    ids = torch.tensor([[1, 2], [3, 1]])

    def answers():
        return {
            name: table({"a": ids})["a"] if name == "group" else table(ids)
            for name, table in model.items()
        }

    stored = json.loads((SAMPLES / "pickled-1/expected.json").read_text())
    assert {name: rows.tolist() for name, rows in answers().items()} == stored
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    checkpoints = td.DeltaCheckpointing("log", td.DeltaTracker(model, optimizer), every=1)
    for step in range(3):
        ids = (ids + 1) % 4
        sum(rows.sum() for rows in answers().values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.save(step)
        if step == 1:
            saved = {name: rows.detach() for name, rows in answers().items()}
    assert checkpoints.restore(step=1) == 1
    ids = (ids - 1) % 4
    assert_same({name: rows.detach() for name, rows in answers().items()}, saved)


if __name__ == "__main__":
    run_ranks(2, train, Path(sys.argv[1]))
