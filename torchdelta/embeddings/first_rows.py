"""The rows that a KV table had when a run began, kept until that run has a checkpoint."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from torchdelta.embeddings.database import Database
from torchdelta.embeddings.handles import discard

logger = logging.getLogger("torchdelta")

_SUFFIX = ".first"


class FirstRows:
    """A RocksDB checkpoint of hard links, beside the database in `directory`.

    A run that is killed leaves its database a mix of steps, and has nothing yet to restore. So the
    next run goes back to this one.
    """

    def __init__(self, directory: Path, header: dict[str, Any]) -> None:
        self._directory, self._header = directory, header
        self._path = first_rows_of(directory)
        self._database: Database | None = None

    @property
    def exists(self) -> bool:
        return self._path.exists()

    def open(self) -> Database:
        self._database = self._database or Database(self._path, self._header)
        return self._database

    def begin(self, database: Database) -> Database:
        """The database for a run to start from: this one, or the rows that an earlier run kept.

        After a crash in here, the next run does the same again.
        """
        if not self.exists:
            database.checkpoint(self._path)
            return database
        logger.info("%s goes back to the first rows of a run with no checkpoint.", self._directory)
        first = self.open()
        database.close()
        discard(self._directory, self._directory)
        first.checkpoint(self._directory)
        self.close()
        return Database(self._directory, self._header)

    def delete(self) -> None:
        self._database = None
        if self.exists:
            discard(self._path, self._directory)

    def close(self) -> None:
        if self._database:
            self._database.flush()
            self._database = None


def first_rows_of(directory: Path) -> Path:
    return directory.with_name(directory.name + _SUFFIX)
