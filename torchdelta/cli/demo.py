"""Train a small recommender, kill it midway, resume it, and compare the result bit for bit."""

from __future__ import annotations

import argparse
import sys
from dataclasses import asdict

from torchdelta.cli.options import local_path, positive
from torchdelta.cli.terminal import print_json, print_table, progress_bars, size
from torchdelta.demo.experiment import Outcome, run_demo
from torchdelta.demo.logs import LogError, read_log, synthetic_log
from torchdelta.demo.rank import TABLES
from torchdelta.storage.codecs import CODECS

_LOG_OPTIONS = ("user", "item", "rating", "time", "delimiter", "date_format")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="FILE", help="a log of ratings (default: a synthetic one)")
    add("--ranks", metavar="N", type=positive, default=1, help="trainers to start (default: 1)")
    add("--dir", type=local_path, help="where to keep the versions (default: nowhere)")
    add("--every", metavar="STEPS", type=positive, default=5, help="between versions (default: 5)")
    add("--table", choices=TABLES, default="plain", help="zch and kv take the log's raw ids")
    add("--dtype", choices=list(CODECS), help="how rows are published (default: lossless)")
    add("--json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("reading the log").add_argument
    for role in ("user", "item", "rating"):
        add(f"--{role}", metavar="COLUMN", help=f"the {role}'s column, by name or position from 1")
    add("--time", metavar="COLUMN", help="the time's column, or `none` to keep the file's order")
    add("--delimiter", metavar="TEXT", help="what separates the fields, or `tab`")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    add("--threshold", metavar="RATING", type=float, help="the least liked (default: the median)")


def run(options: argparse.Namespace) -> int:
    given = {name: value for name in _LOG_OPTIONS if (value := getattr(options, name)) is not None}
    synthetic = options.data is None
    if synthetic and given:
        raise LogError(
            f"--{next(iter(given)).replace('_', '-')} describes a file. Add --data FILE."
        )
    log = synthetic_log() if synthetic else read_log(options.data, **given)
    labels = log.labels(options.threshold)
    print(
        f"{'A synthetic log' if synthetic else options.data}: {log.rows:,} ratings of "
        f"{log.num_items:,} items by {log.num_users:,} users."
        + (f" Skipped {log.skipped:,} rows without an id." if log.skipped else ""),
        file=sys.stderr if options.json else sys.stdout,
        flush=True,
    )
    with progress_bars() as show:
        outcome = run_demo(
            log,
            labels,
            directory=options.dir,
            ranks=options.ranks,
            every=options.every,
            table=options.table,
            dtype=options.dtype,
            progress=show,
        )
    if options.json:
        print_json({**asdict(outcome), "synthetic": synthetic})
    else:
        _describe(outcome)
    return 0 if outcome.resumed_exactly else 1


def _describe(outcome: Outcome) -> None:
    start = outcome.resumed_from
    then = "began again, with no checkpoint yet" if start is None else f"resumed from step {start}"
    print(f"Killed with SIGKILL at step {outcome.killed_at} of {outcome.steps}, and {then}.")
    verdict = "the same, bit for bit" if outcome.resumed_exactly else "DIFFERENT"
    print(f"Weights and optimizer state beside the uninterrupted run's: {verdict}.")
    if outcome.evictions:
        print(f"The tables evicted {outcome.evictions:,} ids along the way.")
    score = "none, as its labels are all alike" if outcome.auc is None else f"{outcome.auc:.3f}"
    print(f"The replica serves step {outcome.served_step}. AUC on the last tenth: {score}.")
    rows = [
        ("delta checkpoint", outcome.delta_bytes, outcome.delta_stall_seconds),
        ("full torch.save", outcome.full_bytes, outcome.full_stall_seconds),
    ]
    print_table(
        "median|>bytes|>stall",
        (
            (name, size(nbytes), f"{1000 * stall:.1f} ms")
            if nbytes and stall
            else (name, "none", "")
            for name, nbytes, stall in rows
        ),
    )
