"""From a file to interactions.

Columns pass through `map` and numpy, so that no Python code runs once per row.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdelta.demo.logs.interactions import Interactions
from torchdelta.demo.logs.layout import Layout, find_layout
from torchdelta.demo.logs.sheet import Sheet
from torchdelta.demo.logs.times import parse_times
from torchdelta.demo.logs.values import NO_VALUE, BadCell, dense_codes, parse_numbers


def read_log(
    path: str | os.PathLike[str],
    *,
    user: str | None = None,
    item: str | None = None,
    rating: str | None = None,
    time: str | None = None,
    delimiter: str | None = None,
    date_format: str | None = None,
) -> Interactions:
    """Read a delimited log of ratings, or raise LogError with the line, the cause and the cure.

    `user`, `item`, `rating` and `time` are header names or positions from 1, and `time="none"`
    keeps the file's order. `date_format` is a strptime format, with or without the time of day.
    """
    sheet = Sheet(path, delimiter)
    layout = find_layout(sheet, {"user": user, "item": item, "rating": rating, "time": time})
    _check_widths(sheet, layout)
    rows = sheet.rows[layout.start :]
    cells = {
        role: np.array(list(map(str.strip, map(itemgetter(at), rows))), dtype=object)
        for role, at in layout.columns.items()
    }
    kept = np.flatnonzero(_has_value(cells["user"]) & _has_value(cells["item"]))
    if not len(kept):
        problem = "no row has both a user and an item. Check --user and --item."
        raise sheet.error(layout.start, problem)

    def convert(role: str, parse: Callable[[list[str]], NDArray[Any]]) -> NDArray[Any]:
        try:
            return parse(cells[role][kept].tolist())
        except BadCell as bad:
            row = kept[bad.index]
            cell = f"the {role} {cells[role][row][:60]!r} in column {layout.columns[role] + 1}"
            cure = f"--{role} chooses another column{', or none' if role == 'time' else ''}"
            raise sheet.error(layout.start + row, f"{cell} {bad} ({cure}).") from None

    ratings = convert("rating", partial(parse_numbers, dtype=np.float32))
    if "time" in cells:
        times = convert("time", partial(parse_times, date_format=date_format))
        order = np.argsort(times, kind="stable")
        kept, ratings = kept[order], ratings[order]
    users, raw_users = dense_codes(cells["user"][kept])
    items, raw_items = dense_codes(cells["item"][kept])
    return Interactions(users, items, ratings, raw_users, raw_items, skipped=len(rows) - len(kept))


def _has_value(cells: NDArray[Any]) -> NDArray[np.bool_]:
    return ~np.fromiter(map(NO_VALUE.__contains__, cells), bool, len(cells))


def _check_widths(sheet: Sheet, layout: Layout) -> None:
    """Refuse a row that lacks a chosen column, or whose fields may have shifted."""
    rows = sheet.rows[layout.start :]
    widths = np.fromiter(map(len, rows), np.int64, len(rows))
    overflow = map(str.strip, map("".join, map(itemgetter(slice(layout.width, None)), rows)))
    too_long = np.fromiter(map(bool, overflow), bool, len(rows))
    # Empty extra fields are a habit of the export if most rows have them, and a shift if few do.
    too_long |= widths > max(layout.width, int(np.bincount(widths).argmax()))
    misfits = too_long | (widths <= max(layout.columns.values()))
    if misfits.any():
        row = int(misfits.argmax())
        cure = "Quote or remove the extra delimiter" if too_long[row] else "Complete or remove it"
        problem = f"expected {layout.width} fields in the row, found {widths[row]}. {cure}."
        raise sheet.error(layout.start + row, problem)
