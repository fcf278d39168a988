"""Name a version, so that nothing deletes it. Replicas serve the one named "serving"."""

from __future__ import annotations

import argparse

from torchdelta.checkpoint.versions import pin_in
from torchdelta.cli.options import add_log_arguments, name_of_pin, open_log
from torchdelta.cli.terminal import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser, step=True)
    parser.add_argument("name", metavar="NAME", type=name_of_pin, help="if it is in use, it moves")


def run(options: argparse.Namespace) -> int:
    version = pin_in(open_log(options), options.name, options.step)
    if options.json:
        print_json({"name": options.name, "number": version.number, "step": version.step})
    else:
        print(f"Pinned step {version.step:,} as {options.name!r}.")
    return 0
