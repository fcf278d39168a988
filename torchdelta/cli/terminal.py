"""What the commands share: arguments, progress bars, tables and figures."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress, TaskID
from rich.table import Column, Table
from rich.text import Text

from torchdelta.errors import CheckpointError
from torchdelta.storage.log import VersionLog

Show = Callable[[str, int, int], None]
"""Moves the bar of that name to so much done, of so much. A total of 0 is not yet known."""


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def local_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be a local path, not the URL {text}")
    return Path(text)


def add_log_arguments(parser: argparse.ArgumentParser, *, step: bool = False) -> None:
    parser.add_argument("path", metavar="PATH", help="a directory of versions, or its URL")
    if step:
        parser.add_argument("--step", type=whole, help="the step (default: the newest version)")
    add_storage_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-options",
        metavar="JSON",
        type=_json_object,
        help="""for a URL, such as '{"profile": "training"}'""",
    )


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise argparse.ArgumentTypeError("must be a JSON object")  # Not shown, as it may hold a key.


def open_log(options: argparse.Namespace) -> VersionLog:
    try:
        log = VersionLog(options.path, options.storage_options)
    except (ValueError, TypeError, ImportError) as error:
        raise CheckpointError(f"cannot open {options.path!r}: {error}") from error
    if next(log.newest_first(), None) is None:
        raise CheckpointError(f"{log} has no versions. Check the path.")
    return log


@contextmanager
def progress_bars() -> Iterator[Show]:
    """The bars go to standard error, if that is a terminal."""
    console = Console(stderr=True)
    tasks: dict[str, TaskID] = {}
    is_off = not console.is_terminal
    with Progress(console=console, disable=is_off, redirect_stdout=False, transient=True) as bars:

        def show(name: str, done: int, total: int) -> None:
            if name not in tasks:
                tasks[name] = bars.add_task(name, total=None)
            bars.update(tasks[name], completed=done, total=total or None)

        yield show


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def print_table(headings: str, rows: Iterable[Iterable[Any]]) -> None:
    """Headings are split at "|". One that starts with ">" is over figures."""
    columns = [
        Column(text.lstrip(">"), justify="right" if text[0] == ">" else "left", overflow="fold")
        for text in headings.split("|")
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else cell) for cell in row))
    console = Console()
    console.width = console.width if console.is_terminal else 500  # A pipe gets whole lines.
    console.print(table)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int) -> str:
    return decimal(nbytes)


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
