"""The `torchdelta` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from torchdelta.cli import demo
from torchdelta.errors import TorchDeltaError

_COMMANDS = {"demo": demo}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="torchdelta", description="Delta checkpoints for PyTorch recommenders."
    )
    parser.add_argument("--version", action="version", version=version("torchdelta"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        command.add_arguments(commands.add_parser(name, help=summary, description=command.__doc__))
    options = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[options.command].run(options))
    except (TorchDeltaError, OSError) as error:
        print(f"torchdelta {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
