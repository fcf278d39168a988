"""A restore, checksums included, beside loading one safetensors file and `dcp.load`.

python benchmarks/restoring.py [--deltas 110]

Files are in the page cache, unless the measure says cold.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import safetensors.torch
import torch.distributed.checkpoint as dcp
from measuring import Results, alternating, extra_memory, seconds
from training import Trainer
from workload import EVERY, Workload

import torchdelta as td
from torchdelta.storage.log import VersionLog
from torchdelta.storage.read_plan import ReadPlan

add = Results("restoring").add


def chains(folder: str) -> dict[int, list[Path]]:
    """The files that a restore reads, by step."""
    log = VersionLog(folder)
    plans = {m.step: ReadPlan(log, m, m.tensors) for m in log.manifests()}
    return {step: [Path(folder, f.path) for f in plan.files()] for step, plan in plans.items()}


def bytes_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def read_through(files: Iterable[Path]) -> None:
    block = bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass


def cold_seconds(files: Iterable[Path], work: Callable[[], object]) -> float:
    for path in files:
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds(work)


def main(workload: Workload, deltas: int, folder: str) -> None:
    trainer = Trainer(workload)
    state = trainer.twin().state()  # The tracker would have to find what the peers write.
    safetensors.torch.save_file(state, f"{folder}/all.safetensors")
    dcp.save(state, checkpoint_id=f"{folder}/dcp")
    tracker = td.DeltaTracker(trainer.model, trainer.optimizer)
    checkpoints = td.DeltaCheckpointing(f"{folder}/ours", tracker, every=EVERY)
    checkpoints.save(0)
    for step, batch in enumerate(workload.batches(EVERY * deltas), 1):
        trainer.step(batch)
        checkpoints.maybe_save(step)
    checkpoints.close()

    def load_one_file() -> None:
        for key, tensor in safetensors.torch.load_file(f"{folder}/all.safetensors").items():
            state[key].copy_(tensor)

    files = chains(f"{folder}/ours")
    longest = max(files, key=lambda step: bytes_of(files[step]))
    for name, step, target in (
        ("after 10 deltas", 10 * EVERY, 2),
        ("of the longest chain", longest, 5),
    ):
        restore, name = partial(checkpoints.restore, step=step), f"restore {name}"
        read = partial(read_through, files[step])
        cold = alternating(3, *(partial(cold_seconds, files[step], w) for w in (restore, read)))
        add(f"{name}, cold", cold[0], "a cold read of its files", cold[1], "ms")
        with extra_memory() as peak:
            restore()
            add(f"{name}: extra memory", peak(), "the model", trainer.nbytes, "MB")
        load_one_file()
        ours, theirs = alternating(9, partial(seconds, restore), partial(seconds, load_one_file))
        add(name, ours, "safetensors", theirs, "ms", at_most=target)
    load = partial(dcp.load, state, checkpoint_id=f"{folder}/dcp")
    ours, theirs = alternating(3, partial(seconds, restore), partial(seconds, load))
    add(name, ours, "dcp.load", theirs, "ms", at_most=1)
    add("bytes of the longest chain", bytes_of(files[longest]), "the model", trainer.nbytes, "MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    Workload.add_arguments(parser)
    parser.add_argument("--deltas", type=int, default=110)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        main(Workload.of(options), options.deltas, folder)
