"""Check every checksum and chain, and say which steps can be restored."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from functools import partial

from torchdelta.cli.options import add_log_arguments, open_log
from torchdelta.cli.terminal import print_json, progress_bars
from torchdelta.errors import CheckpointError
from torchdelta.storage.verification import Verification

add_arguments = add_log_arguments


def run(options: argparse.Namespace) -> int:
    log = open_log(options)
    with progress_bars() as show:
        found = Verification(log, partial(show, "verifying"))
    # The newest version at a step is the one that a restore takes.
    fault_at = {v.step: v.fault for v in found.verdicts if v.step is not None}
    whole = sorted(step for step, fault in fault_at.items() if not fault)
    lost = sorted(step for step, fault in fault_at.items() if fault)
    if options.json:
        versions = list(map(asdict, found.verdicts))
        print_json(
            {"restorable": whole, "lost": lost, "damage": found.damage, "versions": versions}
        )
    else:
        print(*found.damage, f"Restorable steps: {_runs(whole, sorted(fault_at))}.", sep="\n")
        if lost:
            print(f"Lost steps: {_runs(lost, sorted(fault_at))}.")
    if found.damage:
        broken = sum(bool(verdict.fault) for verdict in found.verdicts)
        raise CheckpointError(
            f"{broken} of {len(found.verdicts)} versions cannot be restored. Bring the damaged "
            "files back from a copy, or go on from a step that is restorable."
        )
    return 0


def _runs(steps: list[int], stored: list[int]) -> str:
    """Neighbours among the stored steps are shown as one range."""
    place = {step: index for index, step in enumerate(stored)}
    runs: list[list[int]] = []
    for step in steps:
        if runs and place[step] == place[runs[-1][-1]] + 1:
            runs[-1].append(step)
        else:
            runs.append([step])
    shown = [
        f"all {len(r)} from {r[0]} to {r[-1]}" if r[5:] else ", ".join(map(str, r)) for r in runs
    ]
    return ", ".join(shown) or "none"
