"""A run that publishes, a replica in a process of its own, and the command line."""

import json
import shutil
import threading
from collections import Counter
from contextlib import contextmanager

import torch
import xxhash

import torchdelta as td
from test.support.models import Towers, assert_same, make_batch, snapshot, train_step
from test.support.ranks import CONTEXT, DEADLINE, wait_until
from test.support.runs import adagrad
from torchdelta.cli import main
from torchdelta.storage.local import LocalDirectory
from torchdelta.storage.tensors import raw_bytes


class Publishing:
    """A single-process run that keeps a live copy of every step that it publishes."""

    def __init__(self, path, model=None, optimizers=adagrad, **options):
        self.path, self.model = path, model or Towers()
        self.optimizers = optimizers(self.model)
        self.tracker = td.DeltaTracker(self.model, self.optimizers)
        self.publisher = td.DeltaPublish(path, self.tracker, every=1, **options)
        self.step, self.published = 0, {}

    def publish(self):
        self.publisher.publish(self.step)
        self.publisher.wait()
        (self.published[self.step],) = snapshot(self.model)
        return self

    def advance(self, versions=1, **options):
        for _ in range(versions):
            self.step += 1
            train_step(self.model, self.optimizers, make_batch(self.step, **options))
            self.publish()
        return self

    def assert_served(self, subscriber, step=None):
        step = self.step if step is None else step
        with subscriber.read() as model:
            assert subscriber.step == step
            assert_same(model.state_dict(), self.published[step])


def kinds(path):
    return [version.kind for version in td.list_versions(path)]


def folder(path, number):
    return path / f"{number:010d}"


def deliver(source, path, *numbers):
    """Copies versions into another log, each all at once."""
    path.mkdir(exist_ok=True)
    for number in numbers:
        shutil.copytree(folder(source, number), path / "arriving")
        (path / "arriving").rename(folder(path, number))


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def digest(state):
    found = xxhash.xxh3_64()
    for key in sorted(state):
        found.update(raw_bytes(state[key]))
    return found.hexdigest()


def count_operations(monkeypatch):
    """The calls to the store from now on, by name."""
    calls = Counter()

    def count(name):
        real = getattr(LocalDirectory, name)
        monkeypatch.setattr(
            LocalDirectory, name, lambda *args: (calls.update([name]), real(*args))[1]
        )

    for name in ("names", "read", "size", "stamp", "load"):
        count(name)
    return calls


class Commands:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments):
        """The exit status, and what went to standard output and standard error."""
        self._capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *self._capsys.readouterr()

    def text(self, *arguments):
        status, output, errors = self(*arguments)
        assert (status, errors) == (0, "")
        return output

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def error(self, *arguments, status=1):
        found, _, errors = self(*arguments)
        (line,) = errors.splitlines()
        assert found == status and line.startswith(f"torchdelta {arguments[0]}: ")
        return line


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
        with subscriber.read() as model:
            serving = subscriber.step, digest(model.state_dict())
        if serving[0] is not None:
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
