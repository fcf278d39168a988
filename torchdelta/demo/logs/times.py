"""A whole column of times as keys to sort by."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from torchdelta.demo.logs.values import BadCell, parse_numbers

Reader = Callable[[str], datetime]

_NUMBER = re.compile(r"[-+]?[\d.,\s]+([eE][-+]?\d+)?")
_DOTTED_DATE = re.compile(r"\d+\.\d\d?\.\d+")
# numpy alone would also take "now", and any whole number as a year.
_ISO = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d:[\d:.]+(Z|[-+][\d:]+)?)?)?")
_CLOCK = re.compile(r"[T,\s]+(?=\d\d?:\d\d)")
_ORDERS = ("ymd", "dmy", "mdy")
_MIDNIGHT = datetime(1970, 1, 1)
_CURE = "Correct the row, or pass --date-format"


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """As `strptime` has it. dateutil's own century would move with today's date."""
        return year if century_specified or year > 99 else year + (1900 if year > 68 else 2000)


_CALENDAR = _Calendar()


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
        return _parse_dates(cells, date_format)
    # Apart from its time of day, a log has few distinct dates on which to try each order.
    parts = list(map(partial(_CLOCK.split, maxsplit=1), cells))
    days = list(map(itemgetter(0), parts))
    clocks = list(map("".join, map(itemgetter(slice(1, None)), parts)))
    return _parse_dates(days, date_format) + _parse_clocks(clocks)


def _parse_dates(cells: list[str], given: str | None) -> NDArray[np.float64]:
    """Seconds, by the `given` format, or else the one order of day and month that fits all."""
    distinct, read = list(dict.fromkeys(cells)), _day if given is None else datetime.strptime
    readings = {
        way: _read_while_fits(distinct, lambda cell: read(cell, way))  # noqa: B023
        for way in (_ORDERS if given is None else [given])
    }
    best = max(readings, key=lambda way: len(readings[way]))
    seconds = readings[best]
    if len(seconds) < len(distinct):
        form = given or (seconds and _format_of(cells[0], best))
        cause = f"does not fit {form!r}" if form else "is no known date"
        raise BadCell(cells.index(distinct[len(seconds)]), f"{cause}. {_CURE}")
    for rival, other in readings.items():
        if len(other) == len(seconds) and other != seconds:
            differs = distinct[np.not_equal(other, seconds).argmax()]
            flags = (f"--date-format {_format_of(differs, way)!r}" for way in (best, rival))
            raise BadCell(cells.index(differs), f"is ambiguous. Pass {' or '.join(flags)}")
    return _look_up(cells, distinct, seconds)


def _day(cell: str, order: str) -> datetime:
    """dateutil would swap or make up a field sooner than fail, so its reading is checked."""
    day = parser.parse(
        cell, _CALENDAR, default=_MIDNIGHT, dayfirst=order == "dmy", yearfirst=order == "ymd"
    )
    read = {"y": day.year % 100, "m": day.month, "d": day.day}
    written = dict(zip(_numbered_fields(cell, order), re.findall(r"\d+", cell), strict=True))
    is_as_written = all(int(text) % 100 == read[field] for field, text in written.items())
    if not (is_as_written and len(written["y"]) in (2, 4)):
        raise ValueError(f"{cell} is not in that order")
    return day


def _numbered_fields(cell: str, order: str) -> str:
    if not any(map(_CALENDAR.month, re.findall("[A-Za-z]+", cell))):
        return order
    is_year_first = order == "ymd" and re.match(r"\d{4}", cell)
    return "yd" if is_year_first else "dy"


def _format_of(cell: str, order: str) -> str:
    """That order as `--date-format` would have it, for messages."""
    year = "Y" if re.search(r"\d{4}", cell) else "y"
    fields = iter(_numbered_fields(cell, order).replace("y", year))
    named = re.sub("[A-Za-z]{3,}", lambda name: "%B" if len(name[0]) > 3 else "%b", cell)
    return re.sub(r"\d+", lambda _: f"%{next(fields, '')}", named)


def _parse_clocks(cells: list[str]) -> NDArray[np.float64]:
    """Seconds since midnight UTC."""
    distinct = list(dict.fromkeys(cells))
    seconds = _read_while_fits(distinct, _clock)
    if len(seconds) < len(distinct):
        raise BadCell(cells.index(distinct[len(seconds)]), f"has no known time of day. {_CURE}")
    return _look_up(cells, distinct, seconds)


def _clock(cell: str) -> datetime:
    # dateutil reads GMT+2 as POSIX does, and so as two hours behind.
    plain = re.sub(r"(GMT|UTC)(?=\s*[-+])", "", cell) or "0:00"
    clock = parser.parse(plain, default=_MIDNIGHT, tzinfos=_offset)
    if clock.date() != _MIDNIGHT.date() or len(re.findall(r"(?:^|\s)\d+:", cell)) > 1:
        raise ValueError(f"{cell} has more than a time of day")
    return clock


def _offset(zone: str | None, seconds: int | None) -> int:
    if zone and seconds is None:
        raise ValueError(f"{zone} may be one of several zones")
    return seconds or 0


def _read_while_fits(cells: list[str], read: Reader) -> list[float]:
    seconds = []
    # strptime raises re.error for a repeated directive.
    with suppress(ValueError, ArithmeticError, re.error):
        for moment in map(read, cells):
            seconds.append(moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())
    return seconds


def _look_up(cells: list[str], distinct: list[str], seconds: list[float]) -> NDArray[np.float64]:
    found = dict(zip(distinct, seconds, strict=True))
    return np.fromiter(map(found.__getitem__, cells), np.float64, len(cells))
