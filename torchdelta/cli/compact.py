"""Make a version a base, so that it restores faster and `gc` can delete what came before it."""

from __future__ import annotations

import argparse

from torchdelta.checkpoint.reading import open_manifest
from torchdelta.cli.options import add_log_arguments, open_log
from torchdelta.cli.terminal import print_json, progress_bars, size
from torchdelta.storage.compaction import bytes_to_compact, compact


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser, step=True)
    parser.add_argument("--dry-run", action="store_true", help="say what would be written")


def run(options: argparse.Namespace) -> int:
    log = open_log(options)
    manifest = open_manifest(log, options.step)
    needed = manifest.kind == "delta"
    nbytes = bytes_to_compact(manifest) if needed else 0
    if needed and not options.dry_run:
        with progress_bars() as show:
            expected = nbytes
            show("compacting", 0, 0)
            nbytes = compact(log, manifest, lambda done: show("compacting", done, expected))
    version = f"version {manifest.number}, at step {manifest.step:,}"
    if options.json:
        done = {"needed": needed, "nbytes": nbytes, "dry_run": options.dry_run}
        print_json({"number": manifest.number, "step": manifest.step, **done})
    elif not needed:
        print(f"There is nothing to compact: {version}, is a base.")
    else:
        print(f"{'Would write' if options.dry_run else 'Wrote'} {size(nbytes)} for {version}.")
    return 0
