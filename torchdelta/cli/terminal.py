"""What the commands print: progress bars, tables and figures."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress, TaskID
from rich.table import Column, Table
from rich.text import Text

Show = Callable[[str, int, int], None]
"""Moves the bar of that name to so much done, of so much. A total of 0 is not yet known."""


@contextmanager
def progress_bars() -> Iterator[Show]:
    """The bars go to standard error, if that is a terminal."""
    console = Console(stderr=True)
    tasks: dict[str, TaskID] = {}
    console.quiet = is_off = not console.is_terminal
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
