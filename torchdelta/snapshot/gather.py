"""Copying rows out of the live tables while the next forward and backward run.

A lazy clone guards each table from the boundary until its rows are copied. A writer that we know
of first finishes that table's copies. Any other makes torch move the table, and leaves the clone
as it was. A table on a device has no guard: its rows are gathered there at the boundary, and only
their way to the host is left for later.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torchdelta import interrupts
from torchdelta._compat import lazy_clone
from torchdelta.errors import CheckpointError
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.parallel import in_parallel, threads_to_copy
from torchdelta.storage.transfers import Download
from torchdelta.writes import WriteDetector, account_for


class _Copy:
    """Those rows of `source`, or all. Any thread may run it, and it runs once."""

    def __init__(self, source: torch.Tensor, ids: torch.Tensor | None, target: torch.Tensor):
        self.source, self.ids, self.target = source, ids, target
        self.lock, self.is_done = threading.Lock(), False
        self.error: Exception | None = None

    def run(self) -> None:
        # The only mode that can write to a target which was made in either.
        with self.lock, torch.inference_mode():
            try:
                if not self.is_done:
                    _copy(self.source, self.ids, self.target)
            except Exception as error:  # It is the version's, and no fault of a writer that helps.
                self.error = error
            self.is_done = True


class Gather:
    """The copies of one version, or of one file. It is the Guard of the tables that it `guard`s.

    Args:
        buffer: Where the copies go.
        timeout: How long a writer waits for the copies to be listed.
        stalling: Gives the block in which it holds a writer up.
    """

    def __init__(
        self,
        buffer: StagingBuffer,
        timeout: float = 0.0,
        stalling: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.buffer, self.is_closed = buffer, False
        self._timeout, self._stalling, self._pid = timeout, stalling, os.getpid()
        self._is_started, self._download = threading.Event(), Download()
        self._clones: dict[WriteDetector, list[torch.Tensor]] = {}
        self._detectors: dict[int, WriteDetector] = {}  # By the `id` of a clone.
        self._copies: dict[WriteDetector | None, list[_Copy]] = {}
        # For hooks that are due at one boundary: the other's gather, and the rows that this has.
        self._earlier: dict[WriteDetector, Any] = {}
        self._selected: dict[tuple[object, ...], _Copy] = {}

    def guard(self, tensor: torch.Tensor, detector: WriteDetector) -> torch.Tensor:
        """A clone that keeps the present values for the copies. The detector must allow it."""
        if detector not in self._clones:
            if others := [guard for guard in detector.guards if not guard.is_closed]:
                self._earlier[detector] = others[-1]
            self._clones[detector], detector.guards = [], [*others, self]
        return self._keep(lazy_clone(tensor.detach() if tensor.requires_grad else tensor), detector)

    def view(self, tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        """Those rows, with no copy. A clone's are valid until its table is finished."""
        rows = tensor[start:stop] if tensor.dim() else tensor
        if detector := self._detectors.get(id(tensor)):
            return self._keep(rows, detector)
        account_for([rows])
        return rows

    def copy(self, source: torch.Tensor, ids: torch.Tensor | None) -> torch.Tensor:
        """Where those rows, or all, will be once `run` has returned."""
        detector, copy = self._detectors.get(id(source)), None
        if detector and ids is not None:
            key = detector, source.storage_offset(), source.shape, source.stride(), source.dtype
            earlier = self._earlier.get(detector)
            copy = earlier._copy_of(key, ids) if earlier else None
        if copy is None:
            shape = source.shape if ids is None else (ids.shape[0], *source.shape[1:])
            copy = _Copy(source, ids, self.buffer.allocate(shape, source.dtype))
        if detector and ids is not None:
            self._selected[key] = copy
        self._copies.setdefault(detector, []).append(copy)
        return copy.target

    def copy_unguarded(self, *, beside_training: bool = False) -> None:
        """Copies now from the tensors that have no guard. From a device, `run` ends that."""
        copies = [copy for copy in self._copies.get(None, ()) if copy.source.is_cpu]
        for copy in self._copies.get(None, ()):
            if not copy.source.is_cpu:
                self._download.add(copy.source, copy.ids, copy.target)
        nbytes = sum(copy.target.nbytes for copy in copies)
        threads = 1 if beside_training else threads_to_copy(nbytes)

        def run(copy: _Copy) -> None:
            with WriteDetector.of(copy.source).lock if beside_training else nullcontext():
                _copy(copy.source, copy.ids, copy.target)

        in_parallel(run, copies, threads)
        self._download.release_sources()
        self._copies.pop(None, None)

    def start(self) -> None:
        """Says that nothing but the copies will read the clones, so writers may finish them."""
        self._is_started.set()

    def run(self) -> None:
        """Makes the copies that no writer has. Once started, it releases each table when done."""
        # Backwards, so as to meet a writer that helps halfway.
        for detector in reversed(list(self._clones)):
            self._run_copies(detector)
            if self._is_started.is_set():
                self._release(detector)
        self._download.wait()
        for copies in self._copies.values():
            for copy in copies:
                if copy.error:
                    raise copy.error

    def finish(self, detector: WriteDetector) -> None:
        if detector not in self._clones or os.getpid() != self._pid:  # A fork has no helper.
            return
        with self._stalling():
            self._await_start()
            self._run_copies(detector)
            self._release(detector)

    def close(self) -> None:
        """Releases all tables, copied or not, and forgets the copies."""
        for detector in list(self._clones):
            if self._is_started.is_set():  # Another hook may count on them.
                self._run_copies(detector)
            self._release(detector)
        self._download.wait()
        self._copies, self._selected, self._earlier, self._detectors = {}, {}, {}, {}
        vars(self).pop("buffer", None)  # The tables know of this until their next write.
        self.is_closed = True
        self._is_started.set()

    def _keep(self, clone: torch.Tensor, detector: WriteDetector) -> torch.Tensor:
        self._clones[detector].append(clone)
        self._detectors[id(clone)] = detector
        return clone

    def _await_start(self) -> None:
        if not interrupts.wait(self._is_started.wait, self._timeout):
            raise CheckpointError(
                f"the last version still needs the tables after {self._timeout:g} s. Check the "
                "store and the other ranks, or raise the stage's `pause_timeout` or with no stage "
                "`timeout`."
            )

    def _copy_of(self, key: tuple[object, ...], ids: torch.Tensor) -> _Copy | None:
        self._await_start()
        copy = self._selected.get(key)
        return copy if copy and copy.ids is not None and torch.equal(copy.ids, ids) else None

    def _run_copies(self, detector: WriteDetector) -> None:
        copies = self._copies.get(detector, ())
        for copy in copies:
            if not copy.lock.locked():
                copy.run()
        for copy in copies:
            if not copy.is_done:
                copy.run()  # Which waits for the thread that is at it.

    def _release(self, detector: WriteDetector) -> None:
        # Plans and tracebacks still hold the clones, so each is emptied.
        with detector.lock, torch.inference_mode():
            for clone in self._clones.get(detector, ()):
                clone.set_()  # type: ignore[call-overload]
            self._clones.pop(detector, None)


def _copy(source: torch.Tensor, ids: torch.Tensor | None, target: torch.Tensor) -> None:
    if ids is None:
        target.copy_(source)
    else:
        torch.index_select(source, 0, ids, out=target)
