"""Remove a pin, so that `keep` and `gc` may delete its version."""

from __future__ import annotations

import argparse

from torchdelta.cli.options import add_log_arguments, name_of_pin, open_log
from torchdelta.cli.terminal import print_json
from torchdelta.storage.pins import Pins


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    parser.add_argument("name", metavar="NAME", type=name_of_pin)


def run(options: argparse.Namespace) -> int:
    Pins(open_log(options)).remove(options.name)
    if options.json:
        print_json({"name": options.name})
    else:
        print(f"Unpinned {options.name!r}.")
    return 0
