"""Named versions, and how pinning one and deleting it keep out of each other's way.

Neither takes a lock. Whoever pins writes a hold, and then looks for a notice of deletion. Whoever
deletes writes that notice, and then looks for holds. So at least one of them sees the other.
"""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from msgspec import Struct

from torchdelta.arguments import PIN_NAME
from torchdelta.config import CONFIG
from torchdelta.errors import CheckpointError, Damaged
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import FORMAT, Count, Manifest, Rollback, decode, encode
from torchdelta.storage.read_plan import walk

T = TypeVar("T")

SERVING = "serving"
"""The pin that replicas serve, in place of the newest version."""

_FOLDER = "pins"
_PIN = re.compile(r"(.+)\.json")
_HOLD = re.compile(r"[0-9a-f]{16}\.hold")
_NOTICE = re.compile(r"deleting-[0-9a-f]{16}\.json")


class Pin(Struct, frozen=True, omit_defaults=True):
    format: Count
    number: Count
    id: str
    step: Count
    rollback: Rollback | None = None

    @property
    def key(self) -> tuple[int, str]:
        return self.number, self.id


class _Notice(Struct, frozen=True):
    format: Count
    numbers: frozenset[Count]


class Pins:
    """Those of one log. Any number of processes may use them at once."""

    def __init__(self, log: VersionLog) -> None:
        self._log = log

    def names(self) -> list[str]:
        found = filter(None, map(_PIN.fullmatch, self._log.names(_FOLDER)))
        return sorted(filter(PIN_NAME.fullmatch, (each[1] for each in found)))

    def stamp(self, name: str) -> object:
        """Changes when the pin is moved, and is None if there is none."""
        return self._log.stamp(0, lambda _: _path(name))

    def made(self, name: str) -> float:
        """When, or now if it has gone."""
        with suppress(FileNotFoundError):
            return self._log.directory.modified(_path(name))
        return time.time()

    def get(self, name: str) -> Pin | None:
        """Raises Damaged, with the cure."""
        try:
            return self._read(_path(name), Pin)
        except Damaged as error:
            raise Damaged(f"{error} Pin {name!r} again, or unpin it.") from error

    def version_of(self, name: str, pin: Pin | None) -> Manifest:
        if pin is None:
            known = f"Its pins: {', '.join(names)}." if (names := self.names()) else "It has none."
            raise CheckpointError(f"{self._log} has no pin {name!r}. {known}")
        found = self._log.manifest(pin.number) if self._log.has(pin.number) else None
        if found is None or found.id != pin.id:
            raise CheckpointError(
                f"step {pin.step:,}, which {name!r} pins, is gone from {self._log}. Bring its "
                "files back from a copy, or unpin it."
            )
        return found

    def in_use(self) -> list[Pin]:
        """The pins, and the holds of those that are being made."""
        listed = self._log.names(_FOLDER)
        holds = [f"{_FOLDER}/{name}" for name in filter(_HOLD.fullmatch, listed)]
        found = [self._read(path, Pin) for path in holds if not self._is_abandoned(path)]
        # Listed again after that, since a pin is there before its hold goes.
        found += map(self.get, self.names() if listed else ())
        return [pin for pin in found if pin]

    def litter(self) -> list[str]:
        """What crashes have left."""
        names = (n for n in self._log.names(_FOLDER) if _HOLD.fullmatch(n) or n.endswith(".tmp"))
        return list(filter(self._is_abandoned, (f"{_FOLDER}/{name}" for name in names)))

    @contextmanager
    def holding(self, version: Manifest) -> Iterator[None]:
        """Nothing deletes it during the block. Raises CheckpointError if it is too late."""
        log, pin = self._log, Pin(FORMAT, *version.key, version.step)
        with self._temporary(f"{_FOLDER}/{secrets.token_hex(8)}.hold", pin):
            notices = [self._read(name, _Notice) for name in filter(_NOTICE.fullmatch, log.names())]
            doomed = frozenset().union(*(each.numbers for each in notices if each))
            is_there = log.has(version.number) and version.number not in doomed
            if not is_there or doomed & {each.number for each in walk(version, log.manifest)}:
                raise CheckpointError(
                    f"step {version.step:,} is being deleted from {log}, as `keep` or `gc` has no "
                    "use for it. Pin a newer one."
                )
            yield

    def put(self, name: str, version: Manifest, rollback: Rollback | None = None) -> None:
        """Call it while `holding` the version, or with the writer's own head."""
        with self._log.writing():
            content = encode(Pin(FORMAT, *version.key, version.step, rollback))
            self._log.directory.commit(_path(name), content, replace=True)

    def remove(self, name: str) -> None:
        if self.stamp(name) is None:
            self.version_of(name, None)
        with self._log.writing():
            self._log.directory.remove([_path(name)], durable=True)

    @contextmanager
    def deleting(self, numbers: Sequence[int]) -> Iterator[list[Pin]]:
        """Nothing pins those versions during the block. Gives what was `in_use` by then."""
        notice = _Notice(FORMAT, frozenset(numbers))
        with self._temporary(f"deleting-{secrets.token_hex(8)}.json", notice):
            yield self.in_use()

    @contextmanager
    def _temporary(self, path: str, record: Struct) -> Iterator[None]:
        try:
            with self._log.writing():
                self._log.directory.commit(path, encode(record), replace=True)
            yield
        finally:
            with suppress(Exception):  # `gc` finds what is left.
                self._log.directory.remove([path])

    def _read(self, path: str, kind: type[T]) -> T | None:
        try:
            return decode(self._log.read(path), kind, self._log.directory.path(path))
        except Damaged as error:
            if isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
                return None
            raise

    def _is_abandoned(self, path: str) -> bool:
        try:
            return time.time() - self._log.directory.modified(path) >= CONFIG.abandoned_seconds
        except FileNotFoundError:
            return False


def _path(name: str) -> str:
    return f"{_FOLDER}/{name}.json"
