"""A whole column of times as keys to sort by."""

from __future__ import annotations

import re
import warnings
from collections import deque
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdelta.demo.logs.values import BadCell, parse_numbers

_NUMBER = re.compile(r"[-+]?[\d.,\s]+([eE][-+]?\d+)?")
_DOTTED_DATE = re.compile(r"\d+\.\d\d?\.\d+")
# numpy alone would also take "now", and any whole number as a year.
_ISO = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d:[\d:.]+(Z|[-+][\d:]+)?)?)?")
_CLOCK = re.compile(r"[T,\s]+(?=\d\d?:\d\d)")
_DAY_FORMATS = [
    *(
        separator.join(f"%{field}" for field in order)
        for order in ("Ymd", "dmY", "mdY", "dmy", "mdy", "ymd")
        for separator in "-/."
    ),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y"),
]
_CLOCK_FORMATS = [
    clock + zone
    for zone in ("", "%z", " %z", " UTC")
    for clock in ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S %p", "%I:%M %p")
]
_CURE = "Correct the row, or pass --date-format"


def parse_times(cells: list[str], date_format: str | None) -> NDArray[Any]:
    """Numbers or dates, whichever the first cell is. A date without a zone counts as UTC."""
    if date_format is None:
        if _NUMBER.fullmatch(cells[0]) and not _DOTTED_DATE.fullmatch(cells[0]):
            try:
                return np.array(cells, dtype=np.int64)  # Nanoseconds overflow a float's precision.
            except (ValueError, OverflowError):
                return parse_numbers(cells, np.float64)
        if all(map(_ISO.fullmatch, cells)):
            # numpy applies a zone's offset, but warns that it does not keep the zone.
            with suppress(ValueError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return np.array(cells, dtype="datetime64[us]")
    elif re.search("%[HIXc]", date_format):
        return _parse_dates(cells, [date_format])
    # Apart from its time of day, a log has few distinct dates on which to try each format.
    parts = list(map(partial(_CLOCK.split, maxsplit=1), cells))
    days = list(map(itemgetter(0), parts))
    clocks = list(map("".join, map(itemgetter(slice(1, None)), parts)))
    formats = _DAY_FORMATS if date_format is None else [date_format]
    return _parse_dates(days, formats) + _parse_clocks(clocks)


def _parse_dates(cells: list[str], formats: list[str]) -> NDArray[np.float64]:
    """Seconds, by the one format that fits every cell."""
    distinct = list(dict.fromkeys(cells))
    readings = {form: _read_while_fits(distinct, form) for form in formats}
    best = max(formats, key=lambda form: len(readings[form]))
    seconds = readings[best]
    if len(seconds) < len(distinct):
        cause = f"does not fit {best!r}" if seconds or len(formats) == 1 else "is no known date"
        raise BadCell(cells.index(distinct[len(seconds)]), f"{cause}. {_CURE}")
    for rival, other in readings.items():
        if len(other) == len(seconds) and other != seconds:
            differs = distinct[np.not_equal(other, seconds).argmax()]
            problem = f"is ambiguous. Pass --date-format {best!r} or --date-format {rival!r}"
            raise BadCell(cells.index(differs), problem)
    return _look_up(cells, dict(zip(distinct, seconds, strict=True)))


def _parse_clocks(cells: list[str]) -> NDArray[np.float64]:
    """Seconds since midnight UTC. Formats may be mixed, since no two read a cell differently."""
    midnight = datetime(1900, 1, 1, tzinfo=timezone.utc).timestamp()  # strptime's default day
    seconds = {"": 0.0}
    formats = deque(_CLOCK_FORMATS)
    for cell in filter(None, dict.fromkeys(cells)):
        for _ in _CLOCK_FORMATS:
            if reading := _read_while_fits([cell], formats[0]):
                seconds[cell] = reading[0] - midnight
                break
            formats.rotate(-1)  # The format that fits stays in front for the next cell.
        else:
            raise BadCell(cells.index(cell), f"has no known time of day. {_CURE}")
    return _look_up(cells, seconds)


def _read_while_fits(cells: list[str], form: str) -> list[float]:
    seconds = []
    with suppress(ValueError, re.error):  # strptime raises re.error for a repeated directive.
        for cell in cells:
            moment = datetime.strptime(cell, form)
            seconds.append(moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())
    return seconds


def _look_up(cells: list[str], seconds: dict[str, float]) -> NDArray[np.float64]:
    return np.fromiter(map(seconds.__getitem__, cells), np.float64, len(cells))
