"""Where the data starts in a sheet, and which column is which."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from statistics import mode

from torchdelta.demo.logs.interactions import LogError
from torchdelta.demo.logs.sheet import MIN_FIELDS, SAMPLE_ROWS, Sheet
from torchdelta.demo.logs.values import NO_VALUE

# In the order of the columns of a file without a header.
_NAMES = {
    "user": re.compile(r"(u|user|customer|reviewer|visitor|member)(id|idx|name)?"),
    "item": re.compile(r"(i|item|movie|product|book|song|track|article|business)(id|idx)?|asin"),
    "rating": re.compile(r"ratings?|score|stars|overall|label"),
    "time": re.compile(r"(unix|event|review)?(time|timestamp|date|datetime)|ts|(created|rated)at"),
}
_POSITIONS = {role: position for position, role in enumerate(_NAMES)}
_NUMERIC = re.compile(r"[-+.]?\d[\d\WeETZ]*")
# A date, or a Unix time of this century in seconds or a finer unit.
_TIME_LIKE = re.compile(r"\d+([-/.])\w+\1\d+.*|1\d{9}(\d{3})*(\.\d+)?")


@dataclass(frozen=True)
class Layout:
    start: int  # the first row of data
    width: int  # the fields that a row may fill
    columns: dict[str, int]  # by role; "time" may be absent


def find_layout(sheet: Sheet, flags: Mapping[str, str | None]) -> Layout:
    """Choose each role's column by its flag, or else by its name, or else by its position."""
    sample = [[cell.strip() for cell in row] for row in sheet.rows[:SAMPLE_ROWS]]
    usual_width = mode([len(row) for row in sample if len(row) >= MIN_FIELDS] or [MIN_FIELDS])
    data = [at for at, row in enumerate(sample) if _is_data(row, usual_width)]
    # A title such as "Exported,2024-01-31,," passes for data, but fills too few cells.
    first_full = next((at for at in data if _filled(sample[at]) >= MIN_FIELDS), len(sample))
    headings = [at for at in range(first_full) if _filled(sample[at]) >= MIN_FIELDS]
    header_at = max(headings, key=lambda at: (len(_recognise(sample[at])), at), default=None)
    header = [] if header_at is None else sample[header_at]
    if header_at is not None and (_recognise(header) or (data and len(header) >= usual_width)):
        top, start, width = header_at, header_at + 1, len(header)
    elif data:
        top, start, width, header = data[0], data[0], usual_width, []
    else:
        raise sheet.error(0, "no row has a user, an item and a numeric rating. Check --delimiter.")
    if start == len(sheet.rows):
        raise sheet.error(top, "no data follows the header. Export the log again.")
    by_column = zip_longest(*sample[start:], fillvalue="")
    example = [next(filter(None, cells), "") for cells in by_column]
    fail = partial(sheet.error, top)
    columns = _name_columns(header, width, flags, fail)
    _place_columns(columns, header, example, flags["time"] != "none", fail)
    return Layout(start, width, columns)


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _is_data(row: list[str], usual_width: int) -> bool:
    if len(row) < MIN_FIELDS or (len(row) < usual_width and " " in row[0]):
        return False
    has_value = any(_NUMERIC.fullmatch(cell) or cell in NO_VALUE for cell in row if cell)
    return has_value and len(_recognise(row)) < MIN_FIELDS


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _recognise(header: list[str]) -> dict[str, list[int]]:
    """The columns that each role's usual names match, apart from a unit or a ':type'."""
    names = [_plain(re.split(r"[:(\[]", name)[0]) for name in header]
    found = {
        role: [at for at, name in enumerate(names) if pattern.fullmatch(name)]
        for role, pattern in _NAMES.items()
    }
    return {role: matches for role, matches in found.items() if matches}


def _name_columns(
    header: list[str], width: int, flags: Mapping[str, str | None], fail: Callable[[str], LogError]
) -> dict[str, int]:
    """The columns that the flags and the header settle."""
    columns: dict[str, int] = {}
    # Flags go first: a column that one claims is no longer a candidate for another role.
    for role, flag in sorted(flags.items(), key=lambda entry: entry[1] is None):
        if flag is None:
            matches = [at for at in _recognise(header).get(role, []) if at not in columns.values()]
        elif (role, flag) == ("time", "none"):
            continue
        elif flag.isdecimal():
            matches = [at for at in range(width) if at + 1 == int(flag)]
        else:
            matches = [at for at, name in enumerate(header) if _plain(name) == _plain(flag)]
        if flag is not None and not matches:
            names = f"one of {header} or " if header else ""
            raise fail(f"--{role} {flag!r} is no column. Give {names}a position from 1 to {width}.")
        if len(matches) > 1:
            rivals = " and ".join(f"{at + 1} ({header[at]!r})" for at in matches)
            raise fail(f"columns {rivals} could each be the {role}. Choose one with --{role}.")
        if matches and matches[0] in columns.values():
            raise fail(f"column {matches[0] + 1} is chosen twice. Give --{role} another one.")
        if matches:
            columns[role] = matches[0]
    return columns


def _place_columns(
    columns: dict[str, int],
    header: list[str],
    example: list[str],
    wants_time: bool,
    fail: Callable[[str], LogError],
) -> None:
    """Add the remaining roles by position, unless the header or the values speak against it."""
    named = _recognise(header)
    in_order = all(_POSITIONS[role] in matches for role, matches in named.items())
    times = [at for at, cell in enumerate(example) if _TIME_LIKE.fullmatch(cell)]
    for role in ("user", "item", "rating"):
        at = _POSITIONS[role]
        if role in columns:
            continue
        if not in_order or at in columns.values() or (role == "rating" and at in times):
            raise fail(f"cannot tell which of {header or example} is the {role}. Pass --{role}.")
        columns[role] = at
    if "time" in columns or not wants_time:
        return
    at = _POSITIONS["time"]
    times = [other for other in times if other not in columns.values()]
    is_free = in_order and any(example[at : at + 1]) and at not in columns.values()
    if is_free and (at in times or not (named or times)):
        columns["time"] = at
    elif times:
        position = times[0] + 1
        raise fail(f"column {position} may be the time. Pass --time {position} or --time none.")
