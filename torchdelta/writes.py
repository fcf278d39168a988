"""Telling that something may have written to a tensor, and holding back the writers we know."""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist

from torchdelta import _compat, graphs

_ANNOUNCING = threading.RLock()
_LEAST_PRUNED = 32
_PATIENCE = 0.25  # Seconds to wait for another thread's write, which may have raised.


class Guard(Protocol):
    """A reader that has a lazy clone of a storage. A write meanwhile would copy all of it."""

    is_closed: bool

    def finish(self, detector: WriteDetector) -> None:
        """Returns once it has read what it needs of that storage, and has dropped its clone."""


class WriteDetector:
    """Counts the times that anything but a known writer had write access to one storage.

    It rests on torch's copy-on-write flag, which falls when a pointer to write through is asked
    for. A pointer from before the flag was set passes it by. So the flag is set only while every
    tensor on the storage is accounted for, and until then each `poll` counts a write. On a
    device, so does any use of a CUDA graph, whose replay passes the flag by too.

    There is one for each storage, since all who watch it share the flag.

    Attributes:
        guards: Those that were taken since the last write.
        lock: Held to read the storage beside the training thread, and for what could free the
            memory being read: sharing it, or dropping a guard's clone once a write has moved it.
        is_at_boundary: Whether no known writer has come since a version took the dirty rows.
        is_edited_early: Whether an unknown writer ever came at such a time.
    """

    def __init__(self) -> None:
        self.is_armed = self.is_at_boundary = self.is_edited_early = False
        self.count = 0
        self.guards: list[Guard] = []
        self.lock = threading.Lock()
        self._is_supported: bool | None = None
        self._graph_uses: int | None = None  # At the last poll. None on the CPU.
        self._writer: int | None = None  # The thread that has announced a write.
        self._accounted: dict[int, weakref.ref[torch.Tensor]] = {}
        self._most_accounted = _LEAST_PRUNED
        self._ddp_holders: dict[int, int] = {}

    @staticmethod
    def of(tensor: torch.Tensor) -> WriteDetector:
        # Torch keeps this object for as long as the memory.
        storage: Any = tensor.untyped_storage()
        try:
            return storage.write_detector
        except AttributeError:
            storage.write_detector = WriteDetector()
            return storage.write_detector

    @property
    def is_trusted(self) -> bool:
        """Whether no write since the last poll could have passed the flag by."""
        return self.is_armed and (self._graph_uses is None or self._graph_uses == graphs.uses())

    def poll(self, tensor: torch.Tensor) -> int:
        """A number that has changed if the storage may have been written since the last call."""
        if not (self.is_trusted and _compat.is_write_flag_set(tensor)):
            self.count += 1
            self._graph_uses = None if tensor.is_cpu else graphs.uses()
            self.guards = []
            self.is_edited_early |= self.is_at_boundary
            self.is_armed = self._can_arm(tensor) and _compat.set_write_flag(tensor)
        return self.count

    def can_guard(self, tensor: torch.Tensor) -> bool:
        """Whether a lazy clone would keep its values, and the next writer is likely one we know."""
        is_quiet = self.is_at_boundary and not self.is_edited_early
        # On a device, a write would move the table from under any graph that has its address.
        return is_quiet and self.is_armed and tensor.is_cpu and _compat.is_write_flag_set(tensor)

    def finish_guards(self) -> None:
        for guard in self.guards:
            guard.finish(self)
        self.guards = []

    def before_write(self, tensor: torch.Tensor) -> None:
        """The flag is not safe between threads. Once two write at a time, it is given up."""
        thread = threading.get_ident()
        if self._writer is not None and self._writer != thread:
            deadline = time.monotonic() + _PATIENCE
            while self._writer is not None and time.monotonic() < deadline:
                time.sleep(0.001)
            self.give_up(tensor)
        if not _compat.is_write_flag_set(tensor):
            self.poll(tensor)
        self._writer, self.is_at_boundary = thread, False

    def give_up(self, tensor: torch.Tensor) -> None:
        """Takes the flag off for good, for a storage that several threads may write at once."""
        self.finish_guards()
        self._is_supported = self.is_armed = False
        _compat.drop_write_flag(tensor)

    def after_write(self, tensor: torch.Tensor) -> None:
        self.is_armed = self.is_armed and _compat.set_write_flag(tensor)
        self._writer = None

    def account_for(self, tensor: torch.Tensor) -> None:
        """Vouches that no array outside torch was made from this tensor."""
        self._accounted[id(tensor)] = weakref.ref(tensor)
        if len(self._accounted) > self._most_accounted:
            for key, reference in list(self._accounted.items()):
                if reference() is None:
                    self._accounted.pop(key, None)
            self._most_accounted = 2 * len(self._accounted) + _LEAST_PRUNED

    def learn_holders(self, parameter: torch.Tensor) -> None:
        """Call it at an optimizer's step. DDP holds its parameters just as a DLPack view would."""
        if id(parameter) not in self._ddp_holders:
            holders = _compat.native_holders(parameter) if _is_distributed() else 0
            self._ddp_holders[id(parameter)] = holders

    def _can_arm(self, tensor: torch.Tensor) -> bool:
        if self._is_supported is None:
            self._is_supported = _compat.prepare_write_flag(tensor)
            _compat.lock_moves(tensor.untyped_storage(), self.lock)
        storage, held = tensor.untyped_storage(), [ref() for ref in list(self._accounted.values())]
        known = [tensor, *(each for each in held if each is not None)]
        known += [each._base for each in known if each._base is not None]
        known = list(
            {id(each): each for each in known if each.untyped_storage() is storage}.values()
        )
        views = Counter(id(each._base) for each in known)  # Each holds its base.
        # Any tensor that needs no gradient may be in a DLPack view, which holds that very tensor.
        exportable = (each for each in known if each is tensor or not each.requires_grad)
        return (
            self._is_supported
            and _compat.tensors_on(storage) <= len(known)
            and not any(self._is_held(each, views[id(each)]) for each in exportable)
        )

    def _is_held(self, tensor: torch.Tensor, views: int) -> bool:
        expected = self._ddp_holders.get(id(tensor))
        if expected is None and tensor.requires_grad and _is_distributed():
            return False  # Until the first step shows how many are DDP's.
        return _compat.native_holders(tensor) > views + (expected or 0)


Watched = list[tuple[WriteDetector, torch.Tensor]]


def account_for(tensors: Iterable[torch.Tensor]) -> None:
    """Vouches for views of a table that this library holds, or the table's own module."""
    for tensor in tensors:
        WriteDetector.of(tensor).account_for(tensor)


def finish_guards(tensors: Iterable[torch.Tensor]) -> None:
    """Call it before a write through `memory_of`, which no lazy clone is safe from."""
    for tensor in tensors:
        WriteDetector.of(tensor).finish_guards()


def can_copy_on_write(tensor: torch.Tensor) -> bool:
    """Whether a lazy clone is safe: a write then moves `tensor`, which no view must notice."""
    detector = WriteDetector.of(tensor)
    detector.poll(tensor)
    return detector.is_armed


@contextmanager
def announced_writes(*tensors: torch.Tensor) -> Iterator[None]:
    """A block that writes only rows of which the trackers are told."""
    watched = before_announced_writes(tensors)
    yield
    after_announced_writes(watched)


def before_announced_writes(tensors: Iterable[torch.Tensor]) -> Watched:
    """Counts any write so far. Storages that nobody watches, or can, are left out."""
    watched = []
    with _ANNOUNCING:
        for tensor in tensors:
            if (detector := WriteDetector.of(tensor)).is_armed:
                if detector.guards:
                    detector.finish_guards()
                detector.before_write(tensor)
                watched.append((detector, tensor))
    return watched


def after_announced_writes(watched: Watched) -> None:
    """Leaves the writes since `before_announced_writes` uncounted."""
    for detector, tensor in watched:
        detector.after_write(tensor)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
