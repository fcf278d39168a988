"""A replica in a process of its own."""

import threading
from contextlib import contextmanager

import torch

import torchdelta as td
from test.support.models import Towers, digest
from test.support.ranks import CONTEXT, DEADLINE, wait_until


class Replica:
    """It follows a log while two threads read. `seen` has each step and digest that they met."""

    def __init__(self, pipe):
        self._pipe = pipe
        self._refresh()

    def wait_for(self, step, state):
        wait_until(lambda: self._refresh().serving == (step, state), f"step {step} to be served")

    def wait_for_error(self, text):
        wait_until(lambda: text in self._refresh().error, f"the replica to say {text!r}")

    def _refresh(self):
        self._pipe.send(True)
        assert self._pipe.poll(DEADLINE), "the replica does not answer"
        self.serving, self.error, self.seen = self._pipe.recv()
        return self


@contextmanager
def replica_of(path):
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_serve, args=(path, theirs))
    process.start()
    theirs.close()
    try:
        yield Replica(ours)
        ours.send(False)
        process.join(DEADLINE)
        assert process.exitcode == 0
    finally:
        process.kill()
        process.join()


def _serve(path, pipe):
    torch.set_num_threads(1)
    seen, done = set(), threading.Event()

    def look():
        if subscriber.step is None:
            return None  # `read` would wait.
        with subscriber.read() as model:
            serving = subscriber.step, digest(model.state_dict())
        seen.add(serving)
        return serving

    def keep_looking():
        while not done.wait(0.001):
            look()

    with td.Subscriber(path, Towers()).follow(0.005) as subscriber:
        readers = [threading.Thread(target=keep_looking, daemon=True) for _ in range(2)]
        for reader in readers:
            reader.start()
        while pipe.recv():
            pipe.send((look(), str(subscriber.error or ""), seen.copy()))
        done.set()
        for reader in readers:
            reader.join(DEADLINE)
