"""Ways to write to a tensor behind a tracker's back, and a count of the comparisons they cost."""

import os
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils.dlpack import to_dlpack

from test.support.ranks import wait_until
from torchdelta.snapshot.gather import Gather
from torchdelta.snapshot.local_plan import LocalPlanner
from torchdelta.snapshot.staging import Staged
from torchdelta.snapshot.writer import Writer
from torchdelta.tracking import row_hashes


def through_data(tensor, row):
    tensor.data[row] += 1


def in_place(tensor, row):
    tensor.detach()[row] += 1


def through_numpy(tensor, row):
    tensor.detach().numpy()[row] += 1


def through_dlpack(tensor, row):
    torch.from_dlpack(tensor.detach())[row] += 1


def through_the_storage(tensor, row):
    other = torch.empty(0, dtype=tensor.dtype)
    other.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape)[row] += 1


def from_another_process(tensor, row):
    tensor.share_memory_()
    if not (child := os.fork()):
        try:
            tensor.detach().numpy()[row] += 1
        finally:
            os._exit(0)
    os.waitpid(child, 0)


EDITS = [through_data, in_place, through_numpy, through_dlpack, through_the_storage]

# Each is made once and kept, so a write through it asks torch for nothing.
VIEWS = {
    "numpy": lambda tensor: tensor.detach().numpy(),
    "dlpack": lambda tensor: torch.from_dlpack(tensor.detach() if tensor.requires_grad else tensor),
    "capsule": lambda tensor: torch.from_dlpack(to_dlpack(tensor)),
}


@contextmanager
def late_gathers(*, before_plan=False):
    """Holds each writer's gather of guarded tables back until the program waits for it.

    With `before_plan`, the version is not even planned until then. Gives the list of those held.
    """
    held, is_awaited, is_over = [], threading.Event(), threading.Event()

    def late(real):
        def call(*args):
            if threading.current_thread().name == "torchdelta-write" and _is_guarded(*args):
                held.append(threading.current_thread())
                wait_until(lambda: is_awaited.is_set() or is_over.is_set(), "the program to wait")
            return real(*args)

        return call

    def awaiting(real):
        def call(*args):
            is_free = isinstance(args[0], Gather) and args[0]._is_started.is_set()
            if is_free or threading.current_thread() is not threading.main_thread():
                return real(*args)
            try:
                is_awaited.set()
                return real(*args)
            finally:
                is_awaited.clear()

        return call

    patches = [(Writer, "wait", awaiting), (Staged, "wait", awaiting)]
    patches += [(Gather, "_await_start", awaiting)]
    patches += [(LocalPlanner, "plan", late) if before_plan else (Gather, "run", late)]
    with ExitStack() as stack:
        for owner, name, wrap in patches:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        stack.callback(is_over.set)
        yield held


def _is_guarded(owner, *args):
    gather = args[1].gather if args else owner
    return bool(gather._detectors) and (bool(args) or gather._is_started.is_set())


@contextmanager
def scans():
    """A list that gains an entry each time that all rows of a table are hashed."""
    found, real = [], row_hashes._hash_rows

    def counted(tensors, ids, *more):
        found.extend([list(tensors)] if ids is None else [])
        return real(tensors, ids, *more)

    with mock.patch.object(row_hashes, "_hash_rows", counted):
        yield found
