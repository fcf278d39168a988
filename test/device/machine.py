"""The device that these tests run on: CUDA under `make test-gpu`, and else the stand-in."""

import importlib
import os
import warnings
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils import _pytree

from test.device import stand_in
from test.support.ranks import run_ranks

IS_REAL = os.environ.get("TEST_DEVICE") == "cuda"


def device():
    """Call it in a process of the test's own. Ranks share GPUs if there are too few."""
    if not IS_REAL:
        return stand_in.install()
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True, warn_only=True)
    index = (dist.get_rank() if dist.is_initialized() else 0) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def moved(batch):
    return _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device()), batch)


def on_host(state):
    return _pytree.tree_map_only(torch.Tensor, lambda t: t.detach().to("cpu", copy=True), state)


def group_for_model():
    """NCCL if each rank has a GPU to itself, and else the tests' own gloo."""
    if IS_REAL and dist.is_initialized() and dist.get_world_size() <= torch.cuda.device_count():
        return dist.new_group(backend="nccl", device_id=device())
    return None


@contextmanager
def waits():
    """Gives a list which, after the block, has an entry for each time that the host waited."""
    found = []
    if not IS_REAL:
        before = len(stand_in.BLOCKED)
        yield found
        found += stand_in.BLOCKED[before:]
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield found
        torch.cuda.set_sync_debug_mode("default")
    found += [each for each in caught if "synchronizing" in str(each.message)]


def captured(work):
    """A graph of `work`, which has run before."""
    if IS_REAL:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return graph
    (graph := stand_in.Graph()).capture_begin()
    try:
        work()
    finally:
        graph.capture_end()
    return graph


@contextmanager
def side_stream():
    """For the steps before a capture, and for work that must not be on the default stream."""
    if not IS_REAL:
        yield
        return
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def in_a_process(body):
    """Makes a test of a function that takes a folder, and runs where a device may be opened."""

    def test(tmp_path):
        run_ranks(1, _run_body, body.__module__, body.__name__, tmp_path)

    test.body = body
    return test


def _run_body(_, module, name, path):
    device()
    getattr(importlib.import_module(module), name).body(path)
