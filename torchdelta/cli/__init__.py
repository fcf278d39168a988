"""The `torchdelta` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from torchdelta.cli import compact, demo, diff, export, gc, inspect, ls, pin, plans, unpin, verify
from torchdelta.errors import TorchDeltaError

_COMMANDS = {
    command.__name__.rpartition(".")[2]: command
    for command in (demo, ls, inspect, verify, diff, export, pin, unpin, compact, gc, plans)
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="torchdelta", description="Delta checkpoints for PyTorch recommenders.")
    parser.add_argument("--version", action="version", version=version("torchdelta"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        command.add_arguments(commands.add_parser(name, help=summary, description=command.__doc__))
    options = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[options.command].run(options))
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TorchDeltaError, OSError, ImportError) as error:
        print(f"torchdelta {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
