"""How fresh a replica in its own process stays, how long its readers wait, and at what cost.

python benchmarks/publishing.py [--dtype int8] [--versions 100] [--dir DIRECTORY]
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import torch
from measuring import Results, seconds
from workload import EVERY, Workload, adagrad, model_bytes, train_step

import torchdelta as td
from torchdelta.storage.codecs import CODECS
from torchdelta.storage.log import VersionLog

REQUEST_IDS, REQUEST_GAP, DEADLINE = 16, 0.002, 300


def serve(workload: Workload, path: str, last_step: int, pipe: Connection) -> None:
    """Answers small requests. Reports when each step was first served, and each request's wait."""
    request = next(workload.batches(1))["ids"][:, :REQUEST_IDS]
    served, waits = {}, []
    with td.Subscriber(path, workload.model()) as subscriber, torch.inference_mode():
        pipe.send(receive(pipe) and subscriber.poll())
        subscriber.follow()
        end = time.monotonic() + DEADLINE
        while last_step not in served and time.monotonic() < end:
            asked = time.monotonic()
            with subscriber.read() as model:
                now = time.monotonic()
                served.setdefault(subscriber.step, now)
                model(request)
            waits.append(now - asked)
            time.sleep(REQUEST_GAP)
    pipe.send((served, waits))


def receive(pipe: Connection):
    if not pipe.poll(DEADLINE):
        raise TimeoutError(f"the other process said nothing for {DEADLINE} s")
    return pipe.recv()


def write_and_read(path: str, content: np.ndarray, room: np.ndarray) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(content)
        os.fsync(file.fileno())
    with open(path, "rb", buffering=0) as file:
        file.readinto(room)


def train(workload: Workload, path: str, options: argparse.Namespace, pipe: Connection):
    """Returns the model's size, the time of each boundary that was published, and the peer's times.

    Halfway between two versions, a thread writes and reads as many bytes, beside training too.
    """
    model, boundaries, bare = workload.model(), {}, []
    optimizer = adagrad(model)
    tracker = td.DeltaTracker(model, optimizer)
    publisher = td.DeltaPublish(path, tracker, every=EVERY, dtype=options.dtype)
    publisher.publish(0)
    pipe.send(True)
    receive(pipe)  # The replica has the base.
    source, content = list(workload.batches(options.versions * EVERY)), None
    with (
        td.FullSync(source, tracker=tracker, hooks=[publisher]) as batches,
        ThreadPoolExecutor(1) as thread,
        tempfile.TemporaryDirectory(dir=options.dir) as folder,
    ):
        for batch in batches:
            train_step(model, optimizer, batch)
            if batches.step % EVERY == 0:
                boundaries[batches.step] = time.monotonic()  # One clock for all processes.
            elif batches.step % EVERY == EVERY // 2 and publisher.stats()["step"]:
                if content is None:
                    content = np.ones((2, publisher.stats()["bytes"]), np.uint8)
                file = f"{folder}/{batches.step}"
                bare.append(thread.submit(seconds, write_and_read, file, *content))
    return model_bytes(model), boundaries, [each.result() for each in bare]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Workload.add_arguments(parser)
    parser.add_argument("--dtype", choices=list(CODECS))
    parser.add_argument("--versions", type=int, default=100)
    parser.add_argument("--dir", help="on the disk to measure (default: the temporary directory)")
    options = parser.parse_args()
    workload, context = Workload.of(options), multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory(dir=options.dir) as path:
        arguments = workload, path, options.versions * EVERY, theirs
        replica = context.Process(target=serve, args=arguments, daemon=True)
        replica.start()
        whole, boundaries, bare = train(workload, path, options, ours)
        served, waits = receive(ours)
        replica.join(DEADLINE)
        later = list(VersionLog(path).manifests())[1:]

    # A step that the replica passed over is served when a later one is.
    delays = [
        min(when for shown, when in served.items() if shown >= step) - began
        for step, began in boundaries.items()
    ]
    sent = np.mean([sum(p.nbytes + p.data_bytes for p in m.parts) + m.root_bytes for m in later])
    stored = np.mean([manifest.nbytes for manifest in later])
    bases = sum(manifest.kind == "base" for manifest in later)
    gap = np.median(np.diff(list(boundaries.values())))
    print(f"{len(later)} versions, {1000 * gap:.0f} ms apart, as {options.dtype or 'lossless'}")
    print(f"boundary to served: {spread(delays)}")
    pairs, add = (
        (delays[-len(bare) :], "a bare write and read", bare, "ms"),
        Results("publishing").add,
    )
    add("boundary to served", *pairs)
    add("boundary to served, p99", *pairs, at_most=1.5, average=partial(np.percentile, q=99))
    print(f"a reader's wait, of {len(waits):,}: {spread(waits)}")
    print(f"the whole model: {whole / 1e6:,.0f} MB")
    print(f"read by the replica: {sent / 1e6:.1f} MB a version, {whole / sent:.0f} times fewer")
    print(
        f"written, with {bases} new bases: {stored / 1e6:.1f} MB a version, "
        f"{whole / stored:.0f} times fewer"
    )


def spread(times: list[float]) -> str:
    median, p99, most = 1000 * np.percentile(times, [50, 99, 100])
    return f"median {median:.1f} ms, p99 {p99:.1f} ms, longest {most:.1f} ms"


if __name__ == "__main__":
    main()
