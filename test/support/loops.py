"""Sources with scheduled faults, and training loops that report how they ended."""

import gc
import multiprocessing
import os
import threading
import time
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist

both_loops = pytest.mark.parametrize("ddp", [False, True], ids=["bare", "ddp"])


class Boom(Exception):
    pass


def boom():
    raise Boom("the disk is on fire")


def hang():
    threading.Event().wait()


class Source:
    """Yields 1, 2, ... `length`. Before batch n it runs `faults[n]`, and notes that in `fired`."""

    def __init__(self, length, faults=None):
        self.length, self.faults = length, faults or {}
        self.fired, self.fetched, self.passes = [], 0, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        self.passes += 1
        for number in range(1, self.length + 1):
            if number in self.faults:
                self.fired.append(number)
                self.faults[number]()
            self.fetched += 1
            yield number


@dataclass
class Loop:
    """A trainer. With `ddp`, each step is an all-reduce that hangs unless all ranks take it."""

    ddp: bool
    group: object = None
    seen: list = field(default_factory=list)
    error: BaseException | None = None
    seconds: float = 0.0

    def __post_init__(self):
        self.model = None
        if self.ddp and dist.is_initialized():
            linear = torch.nn.Linear(1, 1)
            self.model = torch.nn.parallel.DistributedDataParallel(linear, process_group=self.group)

    def step(self, batch):
        if self.model:
            self.model(torch.ones(1)).backward()
        self.seen.append(batch)

    def run(self, stage, after_step=None, epochs=1):
        """Trains until an end or an error. `after_step` returns True to break."""
        began = time.monotonic()
        try:
            for _ in range(epochs):
                for batch in stage:
                    self.step(batch)
                    if after_step and after_step(batch):
                        break
        except Exception as error:
            self.error = error
        self.seconds = time.monotonic() - began
        return self

    def __getstate__(self):
        return {**vars(self), "model": None, "group": None}

    def failed_with(self, kind, step, ranks):
        assert type(self.error) is kind, self.error
        assert (self.error.step, self.error.ranks) == (step, ranks), self.error
        return True


def resources():
    """This process's threads, descriptors and children, native ones included."""
    gc.collect()
    listed = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
    return *listed, len(multiprocessing.active_children())


def helper_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("torchdelta")]
