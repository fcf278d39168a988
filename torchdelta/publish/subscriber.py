"""The serving side."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchdelta import devices, graphs, interrupts
from torchdelta.arguments import is_number, timeout_seconds
from torchdelta.errors import CheckpointError, Misfit, TorchDeltaError, Unusable, describe
from torchdelta.publish.rwlock import RWLock
from torchdelta.snapshot.fit import Rules, stored_shapes
from torchdelta.snapshot.loading import ModelLoad
from torchdelta.snapshot.modules import BuiltBuffers
from torchdelta.snapshot.state import FlatState, flat_state
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.chain import Chain
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.log import SearchedLog, VersionLog, first_usable
from torchdelta.storage.manifest import Manifest, Rollback, is_of_model
from torchdelta.storage.pins import SERVING, Pin, Pins

logger = logging.getLogger("torchdelta")

_DECODED_AHEAD_BYTES = 128 << 20
_LONGEST_RETRY = 5.0
_RETRY_SECONDS = 2.0  # The next poll tries again.
_LOCAL_INTERVAL, _REMOTE_INTERVAL = 0.01, 0.5  # A store bills each request.
_CLOSE_SECONDS = 60.0


class Subscriber:
    """Keeps `model` equal to the newest version under `path`, which need not exist yet.

    While a version is pinned as "serving", it serves that one. A table that has grown is resized
    in place. It needs no process group, and any thread may use it. As a context manager it closes
    at the end.

    Args:
        path: A directory or an fsspec URL.
        model: It must have the trainer's names, shapes and types.
        storage_options: For fsspec, and `retry_seconds`: how long to try a store that is down.
        strict: With False, the model may be a part of the trainer's, under the same names.

    Attributes:
        error: Why the version that is due is not the one served, or None.

    Examples:
        >>> td.DeltaPublish("runs/serve", tracker, every=1).publish(7)
        True
        >>> with td.Subscriber("runs/serve", serving_model).follow() as subscriber:
        ...     with subscriber.read() as replica:
        ...         subscriber.step, replica.users.weight.equal(model.users.weight)
        (7, True)
    """

    def __init__(
        self,
        path: PathLike,
        model: nn.Module,
        *,
        storage_options: StorageOptions = None,
        strict: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be an nn.Module, not {type(model).__name__}.")
        self.error: CheckpointError | None = None
        self._log, self._model = VersionLog(path, storage_options, _RETRY_SECONDS), model
        self._served: Manifest | None = None
        self._seen: tuple[int, object] | None = None  # The served manifest's number and stamp.
        self._pin: tuple[object, Pin | None] = None, None  # With its stamp.
        self._strict, self._is_torn, self._told = strict, False, set[str]()
        self._buffer, self._buffers = StagingBuffer(), BuiltBuffers(model)
        self._lock, self._polling, self._closed = RWLock(), threading.Lock(), threading.Event()
        self._follower: threading.Thread | None = None

    @property
    def step(self) -> int | None:
        """The step being served, or None before the first. Inside `read()`, it is the model's."""
        served = self._served
        return served.step if served else None

    @property
    def lag(self) -> float:
        """Seconds since the capture of the oldest version not yet served, or 0 if there is none.

        It asks the store, so it also shows a replica that has stopped polling. Raises
        CheckpointError if the store cannot be reached.
        """
        served, pin = self._served, self._serving_pin()
        if pin:
            is_served = served is not None and served.key == pin.key
            return 0.0 if is_served else max(time.time() - Pins(self._log).made(SERVING), 1e-3)
        newest = self._log.newest()
        if newest is None or self._is_current(newest):
            return 0.0
        for number in self._unserved(served, newest):
            with suppress(Unusable):
                manifest = self._log.manifest(number)
                if served and served.key == manifest.key:
                    return 0.0  # It was only written again, as by a copy of the log.
                return max(time.time() - manifest.created, 1e-3)  # Clocks differ.
        return time.time() - served.created if served else float("inf")

    def poll(self) -> int | None:
        """Catches up, in place, and returns `step`. It blocks, but readers wait only for the copy.

        A damaged version is logged and not applied. One of another model raises CheckpointError.
        """
        if self._lock.is_reading:
            raise TorchDeltaError(
                "`poll()` inside `read()` would wait for itself. Call it outside."
            )
        with self._polling, interrupts.deferred():
            try:
                self._catch_up()
                self.error = None
            except CheckpointError as error:
                self._report(error)
                if isinstance(error, Misfit):
                    raise
        return self.step

    def follow(self, interval: float | None = None) -> Subscriber:
        """Starts a thread that polls until `close()`: by default every 0.01 s, or 0.5 s by URL."""
        interval = self._interval if interval is None else interval
        if not (is_number(interval) and interval > 0):
            raise ValueError(f"`interval` must be a positive number of seconds, not {interval!r}.")
        if not self._is_following:
            self._closed = threading.Event()
            self._follower = devices.helper_thread(
                partial(self._follow, interval, self._closed), "follow"
            )
            self._follower.start()
        return self

    @contextmanager
    def read(self, timeout: float | timedelta = 60) -> Iterator[nn.Module]:
        """A block in which the model is one whole version. Any number may be open, and may nest.

        That covers the kernels which it launches, on any stream.
        Before the first version it waits for one, and polls unless a thread follows. After
        `timeout` seconds, or at once if the version is of another model, it raises CheckpointError.
        """
        seconds = timeout_seconds("timeout", timeout) if timeout else 0.0
        if self._served is None:
            self._await_first(seconds)
        with self._lock.reading():
            if self._is_torn:
                raise CheckpointError(
                    "an update was interrupted. Call `poll()` to repair the model."
                )
            yield self._model

    def close(self) -> None:
        """Stops following, after any update under way. The model stays as it is."""
        follower, self._follower = self._follower, None
        self._closed.set()
        if follower is not None and not self._lock.is_reading:
            follower.join(_CLOSE_SECONDS)
            if follower.is_alive():
                raise CheckpointError(f"a read from {self._log} hangs. Check the store.")

    def __enter__(self) -> Subscriber:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _interval(self) -> float:
        return _LOCAL_INTERVAL if self._log.directory.is_local else _REMOTE_INTERVAL

    @property
    def _is_following(self) -> bool:
        follower = self._follower
        return follower is not None and follower.is_alive()  # A fork leaves it behind.

    def _await_first(self, timeout: float) -> None:
        end = time.monotonic() + timeout
        while True:
            if not (self._is_following or self._is_torn):
                self.poll()
            if self._served or self._is_torn:
                return
            if isinstance(error := self.error, Misfit):
                raise Misfit(str(error))
            if (left := end - time.monotonic()) <= 0:
                cause = error or "Check the path, and that the trainer publishes there."
                raise CheckpointError(
                    f"no version of {self._log} is loaded after {timeout:g} s. {cause}"
                )
            time.sleep(min(left, _LOCAL_INTERVAL if self._is_following else self._interval))

    def _follow(self, interval: float, closed: threading.Event) -> None:
        nap = 0.0
        # Not a daemon, which could be ended inside torch, but gone soon after the main thread.
        while not closed.wait(min(nap, 0.1)) and threading.main_thread().is_alive():
            if (nap := nap - 0.1) > 0:
                continue
            began = time.monotonic()
            try:
                self.poll()
            except CheckpointError as error:
                self._report(error)
            except Exception as error:  # The next version may be fine, so the thread lives on.
                self._report(CheckpointError(describe(error)))
            # Finding damage can take much reading, which should not be repeated without rest.
            rest = min(10 * (time.monotonic() - began), _LONGEST_RETRY) if self.error else 0
            nap = max(interval, rest)

    def _report(self, error: CheckpointError) -> None:
        if str(error) != str(self.error):
            serving = (
                "Nothing is served yet" if self.step is None else f"Still serving step {self.step}"
            )
            logger.warning("%s: %s", serving, error)
        self.error = error

    def _is_current(self, number: int) -> bool:
        return self._served is not None and self._seen == (number, self._log.stamp(number))

    def _unserved(self, served: Manifest | None, newest: int) -> Iterator[int]:
        """Oldest first. The log is listed only if the first that comes to mind cannot be read."""
        last = min(served.number, newest - 1) if served else 0
        yield last + 1
        yield from (number for number in self._log.folders() if number > last + 1)

    def _catch_up(self) -> None:
        """Serves the newest version, or else the newest good one and then raises."""
        if pin := self._serving_pin():
            if not (self._served and self._served.key == pin.key):
                log = SearchedLog(self._log)
                self._apply(log, Pins(log).version_of(SERVING, pin).number, pin)
            return
        newest = self._log.newest()
        if newest is None and self._served:
            raise CheckpointError(f"{self._log} has no versions any more. Check the store.")
        if newest is None or self._is_current(newest):
            return
        log = SearchedLog(self._log)
        served, damage = first_usable(self._candidates(log, newest), partial(self._apply, log))
        if damage and (served is None or served < newest):
            raise damage

    def _serving_pin(self) -> Pin | None:
        pins, (seen, pin) = Pins(self._log), self._pin
        if (stamp := pins.stamp(SERVING)) != seen:
            self._pin = stamp, (pin := pins.get(SERVING))
        return pin

    def _candidates(self, log: VersionLog, newest: int) -> Iterator[int]:
        yield newest
        for number in log.newest_first():  # Retention may have raced us, so this looks afresh.
            if self._served and number <= self._served.number <= newest:
                return
            yield number

    def _apply(self, log: VersionLog, number: int, pin: Pin | None = None) -> int:
        seen, manifest = (number, log.stamp(number)), log.manifest(number)
        if not (self._served and self._served.key == manifest.key):
            flatten, load = partial(flat_state, self._model, None, for_serving=True), None
            wanted = is_of_model if self._strict else _needed_by(flatten(), log, manifest)
            chain = self._read(log, manifest, wanted, pin.rollback if pin else None)
            # A larger model that has served nothing yet is more likely another one.
            rules = Rules(self._strict, may_grow=True, may_shrink=bool(pin or self._seen))
            with chain.distrusted(), suppress(Misfit):
                load = ModelLoad(chain, flatten(), strict=self._strict)
            if chain.plan.is_short_cut:
                chain.decode_ahead(self._buffer, _DECODED_AHEAD_BYTES)
            # Tensors made in inference mode can be written only in it, and it is set by thread.
            parameters = (each for each in self._model.parameters() if not is_lazy(each))
            is_frozen = any(each.is_inference() for each in parameters)
            with torch.inference_mode(is_frozen), self._writing():
                with ExitStack() as undo, chain.distrusted():
                    load = load or ModelLoad.reshaping(chain, flatten, self._buffers, undo, rules)
                    load.try_out(undo)
                    undo.pop_all()
                try:
                    load.apply()
                except BaseException:
                    self._served, self._is_torn = None, True
                    raise
                self._served, self._is_torn = manifest, False
            for news in (each for each in load.unmatched if each not in self._told):
                self._told.add(news)
                level = logging.INFO if news.startswith("the model lacks") else logging.WARNING
                logger.log(level, "Step %d is served, but %s.", manifest.step, news)
        self._seen = seen
        return number

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A reader's kernels may outlast its block, on any stream, and so may an update's."""
        while True:
            with self._lock.writing():
                if not devices.in_use():
                    yield
                    return
                # A capture may open a `read()`, or be inside one, so neither lock can come first.
                if graphs.NO_CAPTURE.acquire(timeout=_LOCAL_INTERVAL):
                    try:
                        devices.synchronize()
                        yield
                        return
                    finally:
                        devices.synchronize()
                        graphs.NO_CAPTURE.release()
            time.sleep(_LOCAL_INTERVAL)

    def _read(
        self,
        log: VersionLog,
        manifest: Manifest,
        wanted: Callable[[str], bool],
        rollback: Rollback | None,
    ) -> Chain:
        if served := self._served:
            rollback = rollback if rollback and served.id in rollback.versions else None
            with suppress(Unusable):  # A base may lead round the damage.
                return Chain(log, manifest, wanted=wanted, since=served.key, rollback=rollback)
        return Chain(log, manifest, wanted=wanted)


def _needed_by(model: FlatState, log: VersionLog, manifest: Manifest) -> Callable[[str], bool]:
    """A tied tensor may be stored under a name that this part of the model lacks."""
    state = Chain(log, manifest, wanted=lambda _: False, checked=False)
    with state.distrusted():
        names = stored_shapes(state)[1]
    keyed = {name for name, entry in model.entries.items() if entry.records}
    return (keyed | {names[key] for key in model.state["model"] if key in names}).__contains__
