"""A trainer and two replicas are killed at random, through growth, pins and rollbacks.

`KILLS=100` makes it longer.
"""

import multiprocessing
import os
import random
import threading
import time
from contextlib import suppress

import torch

import torchdelta as td
from test.support.models import Towers, digest, grow, make_batch, train_step
from test.support.ranks import CONTEXT, wait_until

KILLS = int(os.environ.get("KILLS", 12))


def rows_on(day):
    return 500 + 20 * day


def note(file, step, state):
    with open(file, "a") as lines:
        lines.write(f"{step} {digest(state)}\n")


def noted(file):
    return {tuple(line.split()) for line in file.read_text().splitlines() if len(line) > 17}


def train(folder):
    """A job for each day, with more rows than the last. Its tables grow once more at midday."""
    torch.set_num_threads(1)
    last = td.list_versions(folder / "ckpt")[-1:]
    for day in range(max(0, last[0].step - 1) // 8 if last else 0, 10**6):
        torch.manual_seed(day)
        model = Towers(rows_on(day))
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
        tracker = td.DeltaTracker(model, optimizer)
        checkpoints = td.DeltaCheckpointing(folder / "ckpt", tracker, every=3, keep=1)
        publisher = td.DeltaPublish(folder / "serve", tracker, every=1, keep=3)
        with td.FullSync(range(8), hooks=[publisher, checkpoints], data_id=day) as batches:
            checkpoints.restore(batches, strict=False)
            for number in batches:
                if number == 4:
                    grow(model, [optimizer], rows_on(day) + 10)
                batch = make_batch(batches.step, 30, model.users.num_embeddings)
                train_step(model, optimizer, batch)
                note(folder / "trained", batches.step, model.state_dict())


def serve(folder, name):
    torch.set_num_threads(1)
    subscriber, last = td.Subscriber(folder / "serve", Towers(rows_on(0))).follow(0.005), None
    while True:
        with subscriber.read() as model:
            if (seen := (subscriber.step, digest(model.state_dict()))) != last:
                note(folder / name, subscriber.step, model.state_dict())
        last, _ = seen, time.sleep(0.002)


def start(function, *args):
    (process := CONTEXT.Process(target=_until_the_tests_end, args=(function, *args))).start()
    return process


def _until_the_tests_end(function, *args):
    def watch():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    function(*args)


def test_every_step_served_is_the_trainers(tmp_path):
    draw, log, rollbacks = random.Random(0), tmp_path / "serve", 0
    jobs = {"trained": (train, tmp_path)} | {name: (serve, tmp_path, name) for name in "ab"}
    for name in jobs:
        (tmp_path / name).write_text("")
    running = {name: start(*job) for name, job in jobs.items()}

    def newest():
        return max((each.step for each in td.list_versions(log)), default=0)

    def last_served(name):
        assert all(each.is_alive() for each in running.values())
        return int(((tmp_path / name).read_text().splitlines() or ["0"])[-1].split()[0])

    try:
        for turn in range(KILLS):
            goal = newest() + draw.randrange(2, 6)
            wait_until(lambda goal=goal: last_served("a") >= goal, "training to go on")
            pinned = None
            with suppress(td.CheckpointError):  # It may be deleted just then.
                step = draw.choice(td.list_versions(log)[-4:]).step
                td.pin(log, f"kept{turn % 2}", step)
                pinned = td.pin(log, "serving", f"kept{turn % 2}") if turn % 3 else None
            time.sleep(draw.random() / 50)
            running[name := draw.choice(["trained", "trained", "a", "b"])].kill()
            running[name].join()
            assert running[name].exitcode == -9
            running[name] = start(*jobs[name])
            if pinned:
                wait_until(lambda p=pinned: last_served("a") == last_served("b") == p, "the pin")
                td.unpin(log, "serving")
                rollbacks += 1
    finally:
        for process in running.values():
            process.kill(), process.join()
    trained, served = noted(tmp_path / "trained"), noted(tmp_path / "a") | noted(tmp_path / "b")
    assert len(dict(trained)) == len(trained), "a step that was trained again came out otherwise"
    assert served <= trained and len(served) > 2 * KILLS and rollbacks >= KILLS // 3
