"""Running a function as the ranks of a real gloo job, each in a process of its own."""

import faulthandler
import gc
import logging
import multiprocessing
import os
import pickle
import random
import signal
import socket
import tempfile
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from torchdelta.config import CONFIG

KILLED = "killed"
DEADLINE = 120

# Ranks are forked from a server that has imported torch already, which saves seconds for each.
CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = ["torchdelta.cli", "torch._dynamo", "pytest", "hypothesis"]
CONTEXT.set_forkserver_preload(PRELOADED)


def run_ranks(size, function, *args, deadline=DEADLINE, **kwargs):
    """What `function(rank, ...)` returned on each rank, or KILLED where it met SIGKILL.

    A size of 1 gives a process with no process group. Each process must also exit cleanly.
    """
    with tempfile.TemporaryDirectory() as folder, _store() as port:
        ranks = [
            CONTEXT.Process(
                target=_main, args=(rank, size, port, folder, deadline, function, args, kwargs)
            )
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            end = time.monotonic() + deadline
            for process in ranks:
                process.join(max(0, end - time.monotonic()))
            statuses = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
                if process.exitcode == -signal.SIGKILL:
                    with suppress(ProcessLookupError):  # It could not end its loaders' workers.
                        os.killpg(process.pid, signal.SIGKILL)
        return _results(Path(folder), statuses)


def free_ports(count):
    """From below the range that the kernel hands out, or gloo could get one before its server."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(10_000, 32_768)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


def torchrun():
    """Python's arguments for two ranks."""
    place = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *place]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(is_done, what, seconds=30):
    end = time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < end, f"waited {seconds} s for {what}"
        time.sleep(0.005)


@contextmanager
def logged():
    """The library's log messages, as a list that fills while the block runs."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("torchdelta").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("torchdelta").removeHandler(handler)


@contextmanager
def _store():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        descriptor = listener.detach()
    server = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
    )
    yield server.port


def _main(rank, size, port, folder, deadline, function, args, kwargs):
    os.setpgid(0, 0)  # With its loaders' workers, it is a group of its own, as under torchrun.
    gc.freeze()  # As in conftest.py.
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    multiprocessing.set_start_method("fork", force=True)  # For loaders' workers, as users have it.
    faulthandler.dump_traceback_later(deadline - 2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    CONFIG.share_bytes = 1  # So that all ranks share the work even on a tiny model.
    torch.sparse.check_sparse_tensor_invariants.disable()
    try:
        if size > 1:
            store = dist.TCPStore("127.0.0.1", port)
            # A collective can miss the death of a peer. It must give up before the test does.
            timeout = timedelta(seconds=deadline / 2)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=timeout
            )
            dist.barrier()
        outcome = True, function(rank, *args, **kwargs)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def _end_with_the_tests():
    """A signal to pytest's group does not reach this one."""
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _results(folder, statuses):
    results, failures = [], []
    for rank, status in enumerate(statuses):
        file = folder / str(rank)
        succeeded, value = pickle.loads(file.read_bytes()) if file.exists() else (True, KILLED)
        if not succeeded:
            failures.append(f"rank {rank} raised:\n{value}")
        elif status != (0 if file.exists() else -signal.SIGKILL):
            failures.append(f"rank {rank} " + ("hung" if status is None else f"exited {status}"))
        results.append(value)
    assert not failures, "\n".join(failures)
    return results
