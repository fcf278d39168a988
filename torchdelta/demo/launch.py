"""Starting the demo's trainers, following them, and killing them."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchdelta.demo.rank import Job
from torchdelta.errors import TorchDeltaError

_EXIT_SECONDS = 60

# A third of a rank's start and exit would go on searching torch's modules for garbage.
# The optimizer imports torch._dynamo in any case.
_TRAINER = """
import gc
gc.disable()
import torch._dynamo, torchdelta.demo.rank
gc.freeze()
gc.enable()
torchdelta.demo.rank.main()
"""


def reports_of(job: Job) -> Iterator[dict[str, Any]]:
    """Runs the job and yields rank 0's reports. A job that halts is ended with SIGKILL."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trainers = [stack.enter_context(_start(job, rank, scratch)) for rank in range(job.ranks)]
        for trainer in trainers:
            stack.callback(trainer.kill)
        assert trainers[0].stdout is not None
        for line in trainers[0].stdout:
            if line.startswith(b"{"):  # Gloo may print a greeting.
                yield (report := json.loads(line))
                if report.get("halted"):
                    return
        for rank, trainer in enumerate(trainers):
            if status := trainer.wait(_EXIT_SECONDS):
                last = (scratch / f"{rank}.log").read_text(errors="replace").strip()
                raise TorchDeltaError(
                    f"trainer {rank} ended with status {status}: {last.rpartition(os.linesep)[2]}"
                )


def _start(job: Job, rank: int, scratch: Path) -> subprocess.Popen[bytes]:
    arguments = [json.dumps(asdict(job)), str(rank), f"file://{scratch}/rendezvous"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with (scratch / f"{rank}.log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-c", _TRAINER, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if rank == 0 else log,
            stderr=log,
            env={**os.environ, "GLOO_SOCKET_IFNAME": loopback},
        )
