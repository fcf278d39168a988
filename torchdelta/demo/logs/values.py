"""Whole columns of text as ids and numbers."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import count
from operator import methodcaller
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

# What databases, data frames and spreadsheets write in a cell that has no value.
NO_VALUE = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N"}
    | {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"}
)
# Accents may be stored apart from their letters, and digits typed in full width.
_normalise = partial(unicodedata.normalize, "NFKC")
_MILLIONS = re.compile(r"\d{1,3}([,.\s])\d{3}(\1\d{3})+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class BadCell(Exception):
    """A cell that cannot be converted, at `index` in its column."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def dense_codes(cells: Iterable[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Number the distinct cells in order of appearance, and give each number's raw id."""
    # A dict, since a numpy string array would pad every id to the length of the longest.
    ids = list(map(_normalise, cells))
    codes = dict(zip(dict.fromkeys(ids), count()))
    return np.fromiter(map(codes.__getitem__, ids), np.int64, len(ids)), _raw_ids(list(codes))


def _raw_ids(distinct: list[str]) -> NDArray[np.int64]:
    """The ids themselves if all are int64 and stay distinct, unlike 7 and 007; else hashes."""
    with suppress(ValueError, OverflowError):
        numbers = np.fromiter(map(int, distinct), np.int64, len(distinct))
        if len(np.unique(numbers)) == len(numbers):
            return numbers
    # A file that is not UTF-8 has its other bytes as surrogates.
    encoded = map(methodcaller("encode", "utf-8", "surrogatepass"), distinct)
    hashes = map(xxhash.xxh3_64_intdigest, encoded)
    return np.fromiter(hashes, np.uint64, len(distinct)).view(np.int64)


def parse_numbers(cells: list[str], dtype: type[np.floating[Any]]) -> NDArray[Any]:
    """Finite numbers, written with a decimal point or a decimal comma."""
    numbers = _finite(cells, dtype)
    if numbers is not None:
        return numbers
    cells = list(map(_normalise, cells))
    if all(map(_MILLIONS.fullmatch, cells)):
        plain = list(map(partial(re.compile(r"\D").sub, ""), cells))
    else:
        plain = list(map(methodcaller("replace", ",", "."), cells))
        with_comma = list(filter(methodcaller("count", ","), cells))
        if with_comma and all(map(_THOUSANDS.fullmatch, with_comma)):
            problem = "has a comma that may mark decimals or thousands. Write it without one"
            raise BadCell(cells.index(with_comma[0]), problem)
    numbers = _finite(plain, dtype)
    if numbers is None:
        index = next(at for at, cell in enumerate(plain) if _finite([cell], dtype) is None)
        raise BadCell(index, "is not a finite number. Correct the row")
    return numbers


def _finite(cells: list[str], dtype: type[np.floating[Any]]) -> NDArray[Any] | None:
    with suppress(ValueError), np.errstate(over="ignore"):
        numbers = np.array(cells, dtype=dtype)
        if np.isfinite(numbers).all():
            return numbers
    return None
