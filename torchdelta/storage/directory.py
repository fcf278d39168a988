"""The few file operations that a log needs of a store. Names are relative to its root."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None
Chunks = Iterable[bytes | memoryview]


class Directory(ABC):
    """Any thread may call. What is not there is FileNotFoundError, and damage is ValueError."""

    is_local: bool

    @property
    @abstractmethod
    def maps_files(self) -> bool:
        """Whether `load` maps the file itself, and so is cheap to repeat, or else copies it."""

    def __init__(self, root: str) -> None:
        self.root = root.rstrip("/")

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """What is in a folder now, never from a cache. One that does not exist is empty."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def stamp(self, name: str) -> object:
        """A value that changes when the file is replaced."""

    @abstractmethod
    def modified(self, name: str) -> float: ...

    def exists(self, name: str) -> bool:
        try:
            self.size(name)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes:
        """A small file. One of over `limit` bytes counts as damaged, and is not read."""

    @abstractmethod
    def load(self, name: str, nbytes: int, checksum: str | None) -> dict[str, torch.Tensor]:
        """A safetensors file's tensors, which outlive the file and take no memory of their own."""

    @abstractmethod
    def write(self, name: str, chunks: Chunks) -> tuple[int, str]:
        """Writes a new file durably, and returns its size and checksum."""

    @abstractmethod
    def commit(
        self, name: str, content: bytes, *, replace: bool = False, durable: bool = True
    ) -> None:
        """Makes a small file appear whole. Without `replace`, a taken name is FileExistsError."""

    @abstractmethod
    def remove(self, names: Sequence[str], *, durable: bool = False) -> None:
        """In any order. Those that are gone already are no error."""

    @abstractmethod
    def remove_if_empty(self, folder: str) -> None: ...

    def remove_leftover(self, folder: str) -> None:  # noqa: B027
        """Tries harder, for a folder that is still listed after its files were removed."""


def check_limit(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it has {size:,} bytes, and the limit is {limit:,}")


def check_size(size: int, expected: int) -> None:
    if size != expected:
        raise ValueError(f"it has {size:,} bytes, not {expected:,}")
