"""Delete what crashed writers left and, with --keep, old versions."""

from __future__ import annotations

import argparse
from contextlib import suppress
from functools import partial
from itertools import chain

from torchdelta.cli.options import add_log_arguments, open_log, positive
from torchdelta.cli.terminal import count, print_json, progress_bars, size
from torchdelta.storage.log import manifest_name
from torchdelta.storage.retention import Retention


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    parser.add_argument(
        "--keep", metavar="N", type=positive, help="newest versions to keep (default: all)"
    )
    parser.add_argument(
        "--drop-milestones", action="store_true", help="also delete those that `keep_every` kept"
    )
    parser.add_argument("--dry-run", action="store_true", help="say what would be deleted")


def run(options: argparse.Namespace) -> int:
    log = open_log(options)
    retention, is_done = Retention(log), False
    while not is_done:  # A version may be pinned meanwhile.
        garbage = retention.find(options.keep, keeps_milestones=not options.drop_milestones)
        files = [
            *map(manifest_name, garbage.versions),
            *garbage.temporaries,
            *chain.from_iterable(garbage.files.values()),
        ]
        nbytes = 0
        for path in files:
            with suppress(FileNotFoundError):  # A trainer with `keep` deletes too.
                nbytes += log.directory.size(path)
        with progress_bars() as show:
            is_done = options.dry_run or retention.delete(garbage, partial(show, "deleting"))
    if options.json:
        deleted = {"versions": sorted(garbage.versions), "files": sorted(files), "nbytes": nbytes}
        print_json({**deleted, "dry_run": options.dry_run})
    else:
        verb, files_size = "Would delete" if options.dry_run else "Deleted", size(nbytes)
        versions = count(len(garbage.versions), "version")
        print(f"{verb} {versions}: {count(len(files), 'file')}, {files_size}.")
    return 0
