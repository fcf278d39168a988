"""A RocksDB directory of float32 records by id. The only module that touches rocksdict."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress, islice, repeat
from operator import is_not
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdelta.arrays import Floats, Ints
from torchdelta.errors import TorchDeltaError

FORMAT = 1

# A row's key is its id in 8 big-endian bytes with the sign flipped, so keys sort as ids do.
_SIGN = np.int64(-(2**63))
_HEADER_KEY = b"\x00"  # Shorter than any row's key, so it sorts before them all.
_FIRST_KEY, _BEYOND_KEYS = bytes(8), b"\xff" * 9
_BUFFER_BYTES = 32 << 20


def require_rocksdict() -> ModuleType:
    try:
        import rocksdict
    except ImportError as error:
        raise ImportError("KV tables need rocksdict: pip install 'torchdelta[kv]'") from error
    return rocksdict


class Database:
    """With `header`, opens or creates a database that must match it. Without, opens one to read."""

    def __init__(self, path: Path, header: dict[str, Any] | None = None) -> None:
        self.path = path
        self._rocks = rocks = require_rocksdict()
        access = rocks.AccessType.read_write() if header else rocks.AccessType.read_only(False)
        with self._reporting("opened"):
            self._db = rocks.Rdict(str(path), tuned_options(rocks), access_type=access)
        # A log could not make a crash exact, since the cache holds rows back. Checkpoints do that.
        self._unlogged = rocks.WriteOptions()
        self._unlogged.disable_wal = True
        try:
            self.header = self._check_header(header)
        except BaseException:
            self.close()
            raise
        self.width: int = self.header["record_width"]

    def get(self, ids: Ints) -> tuple[Floats, NDArray[np.bool_]]:
        """The records of the ids that have one, and which ids those are."""
        with self._reporting("read"):
            values = self._db.get(_keys(ids))
        found = list(map(is_not, values, repeat(None)))
        return self._records(compress(values, found)), np.array(found, np.bool_)

    def put(self, ids: Ints, records: Floats) -> None:
        order = ids.argsort()  # The memtable takes ascending keys faster.
        values = records[order].astype("<f4", copy=False).view(f"V{4 * self.width}")[:, 0].tolist()
        batch = self._rocks.WriteBatch(raw_mode=True)
        put = batch.put
        for key, value in zip(_keys(ids[order]), values, strict=True):
            put(key, value)
        with self._reporting("written"):
            self._db.write(batch, self._unlogged)

    def scan(self, after: int | None, rows: int) -> tuple[Ints, Floats]:
        """The next `rows` ids above `after` with their records, or as many as there are."""
        start = _FIRST_KEY if after is None else _keys(np.array([after]))[0] + b"\x00"
        with self._reporting("read"):
            found = dict(islice(self._db.items(from_key=start), rows))
            if len(found) < rows:
                self._confirm_end(next(reversed(found)) + b"\x00" if found else start)
        ids = np.frombuffer(b"".join(found), ">i8").astype(np.int64) ^ _SIGN
        return ids, self._records(found.values())

    def estimated_rows(self) -> int:
        with self._reporting("read"):
            keys = int(self._db.property_int_value("rocksdb.estimate-num-keys") or 0)
        return max(keys - 1, 0)  # One is the header.

    def clear(self) -> None:
        with self._reporting("cleared"):
            self._db.delete_range(_FIRST_KEY, _BEYOND_KEYS, self._unlogged)
            self._db.compact_range(None, None)  # Or every later read would pay for the tombstone.

    def checkpoint(self, path: Path) -> None:
        with self._reporting("checkpointed"):
            self._db.flush()
            checkpoint = self._rocks.Checkpoint(self._db)
            try:
                checkpoint.create_checkpoint(str(path))
            finally:
                del checkpoint  # It holds the database's lock, even from a traceback.

    def flush(self) -> None:
        with self._reporting("written"):
            self._db.flush()

    def close(self) -> None:
        self._db = None  # Rocksdict's own close() raises on a read-only database; a drop does not.

    def _confirm_end(self, start: bytes) -> None:
        # Rocksdict's items() ends quietly at a block that it cannot read.
        cursor = self._db.iter()
        try:
            cursor.seek(start)
            cursor.status()
            if cursor.valid():
                raise OSError("a scan ended before the last row")
        finally:
            del cursor

    def _records(self, values: Any) -> Floats:
        return np.frombuffer(bytearray().join(values), "<f4").reshape(-1, self.width)

    def _check_header(self, wanted: dict[str, Any] | None) -> dict[str, Any]:
        with self._reporting("read"):
            stored = self._db.get(_HEADER_KEY)
            if stored is None and wanted and next(self._db.keys(), None) is None:
                stored = json.dumps({"format": FORMAT, **wanted}).encode()
                self._db.put(_HEADER_KEY, stored)
                self._db.flush()
        if stored is None:
            raise TorchDeltaError(f"The database at {self.path} is no KV table. Use another path.")
        header = json.loads(stored)
        if header["format"] > FORMAT:
            raise TorchDeltaError(
                f"The database at {self.path} has format {header['format']}, and this release "
                f"reads up to {FORMAT}. Upgrade torchdelta."
            )
        if differences := [
            f"{key}={header.get(key)!r}, not {value!r}"
            for key, value in (wanted or {}).items()
            if header.get(key) != value
        ]:
            raise TorchDeltaError(
                f"The database at {self.path} was made with {'; '.join(differences)}. Build the "
                "table with the same settings, or give it another path."
            )
        return header

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Rocksdict raises plain Exceptions.
            if f"{self.path.name}/LOCK" in str(error) and "lock" in str(error).split("/")[0]:
                raise TorchDeltaError(
                    f"The database at {self.path} is locked by another table, in this process or "
                    "another. close() that one, or use another path. Ranks share one by td.shard."
                ) from None
            raise TorchDeltaError(
                f"The database at {self.path} could not be {verb}: {error}. Check the disk; if the "
                "database is damaged, delete it and restore a checkpoint."
            ) from error


def _keys(ids: Ints) -> list[bytes]:
    return (ids ^ _SIGN).astype(">i8").view("V8").tolist()


def tuned_options(rocks: ModuleType) -> Any:
    # Indexes and filters are paged through the block cache, so memory does not grow with the table.
    blocks = rocks.BlockBasedOptions()
    blocks.set_block_cache(rocks.Cache(_BUFFER_BYTES))
    blocks.set_bloom_filter(10, False)
    blocks.set_index_type(rocks.BlockBasedIndexType.two_level_index_search())
    blocks.set_partition_filters(True)
    blocks.set_cache_index_and_filter_blocks(True)
    blocks.set_pin_top_level_index_and_filter(True)
    blocks.set_format_version(5)
    options = rocks.Options(raw_mode=True)
    options.set_block_based_table_factory(blocks)
    options.set_write_buffer_size(_BUFFER_BYTES)
    options.set_compression_type(rocks.DBCompressionType.none())  # Trained floats do not shrink.
    options.set_keep_log_file_num(2)
    return options
