"""SIGKILL at random moments under `torchrun --max-restarts`, with a replica following.

`KILLS=200 pytest -s test/storage/test_soak.py` is the long form.
"""

import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torchdelta as td
from test.support.models import Towers, assert_same, digest
from test.support.ranks import DEADLINE, die, free_ports, run_ranks
from test.support.replica import replica_of
from test.support.resume import Recipe, Trainer
from torchdelta.config import CONFIG

KILLS = int(os.environ.get("KILLS", 8))
STEPS = 20  # In an epoch, and more than a life lasts on average.

# Workers are forked from torchrun, which has imported all that they need.
TORCHRUN = "import torch._dynamo, torchdelta.cli, torch.distributed.run as run; run.main()"


class Soak(Recipe):
    def model(self):
        return Towers(dropout=0.3)


RECIPE = Soak(epochs=KILLS + 2, steps=STEPS)


def uninterrupted(rank):
    trainer, digests = Trainer(RECIPE, rank), []
    for epoch in range(RECIPE.epochs):
        RECIPE.begin_epoch(trainer.source, epoch)
        for batch in trainer.source:
            trainer.step(batch, len(digests) + 1)
            digests.append(digest(trainer.bare.state_dict()))
        trainer.scheduler.step()
    return trainer.outcome()[0][:2], torch.get_rng_state(), set(enumerate(digests, 1))


def one_life(path):
    rank, life = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(life), store), rank=rank, world_size=2
    )
    CONFIG.file_bytes, draw = 32 << 10, random.Random(life)
    is_victim = draw.randrange(2) == rank and len(list(path.glob("kill-*"))) < KILLS
    fuse, delay = draw.randrange(-3, STEPS) if is_victim else None, draw.uniform(0, 0.04)

    def kill():
        threads = sorted(thread.name for thread in threading.enumerate())
        (path / f"kill-{life}").write_text(" ".join(threads))
        die()

    trainer = Trainer(RECIPE, rank)
    tracker = td.DeltaTracker(trainer.model, trainer.optimizers)
    extra = {"scheduler": trainer.scheduler}
    checkpoints = td.DeltaCheckpointing(path / "saved", tracker, every=2, keep=2, extra=extra)
    hooks = [checkpoints, td.DeltaPublish(path / "served", tracker, every=3, keep=2)]
    with td.FullSync(trainer.source, 30, tracker=tracker, hooks=hooks) as batches:
        if is_victim and fuse <= 0:  # So some die during the restore.
            threading.Timer(delay, kill).start()
        restored = checkpoints.restore(batches) or 0
        for epoch in range(batches.epoch, RECIPE.epochs):
            RECIPE.begin_epoch(trainer.source, epoch)
            for batch in batches:
                trainer.step(batch, batches.step)
                if batches.step - restored == fuse:
                    threading.Timer(delay, kill).start()
            trainer.scheduler.step()
    torch.save((trainer.outcome()[0][:2], torch.get_rng_state()), path / f"outcome-{rank}")


@pytest.mark.timeout(600 + 10 * KILLS)
def test_a_run_that_is_killed_again_and_again_ends_on_the_same_bits(tmp_path, cli, capsys):
    expected = run_ranks(2, uninterrupted, deadline=DEADLINE + KILLS)
    arguments = [
        *("--nproc-per-node=2", f"--max-restarts={KILLS}", "--monitor-interval=0.02"),
        *("--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"),
        *("--start-method=fork", "--run-path", __file__, tmp_path),
    ]
    every_step = expected[0][2]
    with replica_of(tmp_path / "served") as replica, open(tmp_path / "output", "w") as output:
        done = subprocess.run(
            [sys.executable, "-c", TORCHRUN, *arguments],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
        )
        assert done.returncode == 0, (tmp_path / "output").read_text()[-20_000:]
        replica.wait_for(*max(every_step))
    kills = [file.read_text() for file in tmp_path.glob("kill-*")]
    assert len(kills) == KILLS
    for rank in range(2):
        assert_same(torch.load(tmp_path / f"outcome-{rank}"), expected[rank][:2])
    assert len(replica.seen) > KILLS and replica.seen <= every_step
    for log in ("saved", "served"):
        assert cli.json("verify", tmp_path / log)["damage"] == []
    with capsys.disabled():
        during = {job: sum(job in kill for kill in kills) for job in ("write", "rebase", "cleanup")}
        if "KILLS" in os.environ:
            print(f"\n{KILLS} kills, during: {during}. {len(replica.seen)} steps were served.")


if __name__ == "__main__":
    one_life(Path(sys.argv[1]))
