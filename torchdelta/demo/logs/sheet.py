"""From a file's bytes to rows of text cells, and from a row back to its line."""

from __future__ import annotations

import codecs
import csv
import io
import os
import re
from collections import Counter
from contextlib import suppress
from itertools import compress, islice
from typing import Any

from torchdelta.demo.logs.interactions import LogError

SAMPLE_ROWS = 200
MIN_FIELDS = 3  # user, item and rating
_DELIMITERS = ("::", "\t", ";", ",")
_QUOTED = re.compile(r'"[^"]*"')


class Sheet:
    """The rows of a delimited file that are not blank."""

    def __init__(self, path: str | os.PathLike[str], delimiter: str | None) -> None:
        self._path = os.fspath(path)
        self._text = self._read_text()
        if delimiter is None:
            delimiter = self._find_delimiter()
        elif not delimiter or set(delimiter) & set('"\r\n'):
            raise self._error(None, f"{delimiter!r} cannot separate fields. Check --delimiter.")
        self._delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
        try:
            # As tuples, which the garbage collector soon stops scanning.
            records = list(map(tuple, self._split()))
        except csv.Error as error:
            problem = f"the quoting is broken ({error}). Close the quote, or double it in a field."
            raise self._error(self._line_of(None), problem.replace("\t", r"\t")) from None
        self.rows = list(compress(records, map(str.strip, map("".join, records))))
        if not self.rows:
            raise self._error(None, "the file has only empty fields. Export the log again.")

    def error(self, row: int, problem: str) -> LogError:
        """The error to raise for a problem with `self.rows[row]`."""
        return self._error(self._line_of(row), problem)

    def _error(self, line: int | None, problem: str) -> LogError:
        return LogError(f"{self._path}{f', line {line}' if line else ''}: {problem}")

    def _read_text(self) -> str:
        try:
            with open(self._path, "rb") as file:
                data = file.read()
        except OSError as error:
            problem = f"cannot be read ({error.strerror}). Give --data the path of a log file."
            raise self._error(None, problem) from None
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = data.decode("utf-16", "replace")
        else:
            # Ids are only compared, so bytes in a legacy encoding need to be kept, not understood.
            text = data.decode("utf-8", "surrogateescape")
        # Files that were joined end to end have a byte-order mark at each seam.
        text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
        if "\0" in text:
            problem = "binary data (a NUL byte). Unpack the file, or save it as CSV in UTF-8."
            raise self._error(text.count("\n", 0, text.index("\0")) + 1, problem)
        if not text.strip():
            raise self._error(None, "the file is empty. Export the log again.")
        return text

    def _split(self) -> Any:
        text, delimiter = self._text, self._delimiter
        if len(delimiter) > 1:  # The csv module splits at single characters only.
            text, delimiter = text.replace(delimiter, "\x1f"), "\x1f"
        lines = io.StringIO(text)
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)

    def _find_delimiter(self) -> str:
        lines = islice(filter(str.strip, io.StringIO(self._text)), SAMPLE_ROWS)
        sample = [_QUOTED.sub("", line) for line in lines]
        fits = {delimiter: _fit(sample, delimiter) for delimiter in _DELIMITERS}
        best, second = sorted(fits, key=fits.__getitem__, reverse=True)[:2]
        if fits[best] > fits[second]:
            return best
        if fits[best] == (0, 0):
            cause = "no '::', comma, semicolon or tab splits the rows into user, item and rating"
        else:
            cause = f"{best!r} and {second!r} split the rows equally well"
        first_line = self._text.removesuffix(self._text.lstrip()).count("\n") + 1
        raise self._error(first_line, f"{cause}. Name the separator with --delimiter.")

    def _line_of(self, row: int | None) -> int:
        """The line on which a row starts; for None, the row that the csv module cannot split."""
        reader = self._split()
        line, seen = 1, 0
        with suppress(csv.Error):
            for record in reader:
                if "".join(record).strip():
                    if seen == row:
                        break
                    seen += 1
                line = reader.line_num + 1
        return line


def _fit(lines: list[str], delimiter: str) -> tuple[int, int]:
    """How many lines have enough fields, and how many of those agree on the number."""
    widths = (line.count(delimiter) + 1 for line in lines)
    tally = Counter(width for width in widths if width >= MIN_FIELDS)
    return tally.total(), max(tally.values(), default=0)
