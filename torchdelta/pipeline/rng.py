"""This process's random number generators, as state that needs no pickle."""

from __future__ import annotations

import logging
import random
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from torchdelta import devices
from torchdelta.pipeline.generators import Generators

logger = logging.getLogger("torchdelta")

RngState = dict[str, Any]

_PROBES = 16  # Each costs some tens of microseconds.


def capture(generators: Generators | None = None) -> RngState:
    """The global generators of torch, Python, numpy and each device in use, and a source's own."""
    version, words, gauss = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    if "key" in numpy["state"] and numpy["bit_generator"] == "MT19937":
        numpy["state"]["key"] = _pack(numpy["state"]["key"])
    state = {
        "torch": torch.get_rng_state(),
        "python": [version, _pack(words), gauss],
        "numpy": numpy,
        "generators": generators.get() if generators else {},
    }
    if (used := devices.in_use()) and hasattr(torch.get_device_module(used[0]), "get_rng_state"):
        first, *others = map(torch.get_device_module(used[0]).get_rng_state, used)
        state[used[0].type] = first
        state["other_devices"] = dict(zip(map(str, used[1:]), others, strict=True))
    return state


def apply(state: RngState, generators: Generators | None = None) -> None:
    _set_globals(state, torch.default_generator, random, np.random)
    if generators:
        generators.set(state["generators"])
    kind = torch.accelerator.current_accelerator()
    if kind and kind.type in state and (module := torch.get_device_module(kind)).is_available():
        for name, own in state.get("other_devices", {}).items():
            if torch.device(name).index < module.device_count():
                module.set_rng_state(own, torch.device(name))
        # The rank may have been given another device than it had.
        module.set_rng_state(state[kind.type], next(iter(devices.in_use()), kind))


def check(state: RngState) -> None:
    """Raises what `apply` would, on generators that nobody uses."""
    kind = getattr(np.random, state["numpy"]["bit_generator"], None)
    is_known = isinstance(kind, type) and issubclass(kind, np.random.BitGenerator)
    numpy = np.random.RandomState(kind(0) if is_known else 0)  # type: ignore[misc]
    _set_globals(state, torch.Generator(), random.Random(0), numpy)
    own = state["generators"]
    kind, states = (str, own.values()) if isinstance(own, Mapping) else (torch.Tensor, own)
    if not all(isinstance(each, kind) for each in states):
        raise ValueError(f"a generator's state is no {kind.__name__}")


def derive(saved: RngState, size: int, index: int | None) -> None:
    """Seeds the global generators for one of `size` ranks, from those of a job of another size.

    With no `index`, ranks get the same as each other if, and only if, they have the same now.
    """
    digest = xxhash.xxh3_128(repr((size, index, saved["numpy"]["state"].get("pos"))).encode())
    for state in (saved, capture()) if index is None else (saved,):
        for words in (state["torch"], state["python"][1], state["numpy"]["state"].get("key", ())):
            digest.update(np.asarray(words).tobytes())
    of_torch, python, numpy = np.random.SeedSequence(digest.intdigest()).generate_state(3).tolist()
    torch.manual_seed(of_torch)
    random.seed(python)
    np.random.seed(numpy)


def _set_globals(state: RngState, of_torch: torch.Generator, python: Any, numpy: Any) -> None:
    of_torch.set_state(state["torch"])
    version, words, gauss = state["python"]
    python.setstate((version, tuple(_unpack(words).tolist()), gauss))
    own = state["numpy"]
    if own["bit_generator"] == "MT19937":
        if not 0 <= own["state"]["pos"] <= 624:  # Numpy would read outside the key.
            raise ValueError("numpy's generator is at no position")
        own = {**own, "state": {**own["state"], "key": _unpack(own["state"]["key"])}}
    numpy.set_state(own)


@contextmanager
def preserved(generators: Generators | None = None) -> Iterator[None]:
    state = capture(generators)
    try:
        yield
    finally:
        apply(state, generators)


def global_digest() -> int:
    """A number that changes whenever anything draws from a global CPU generator."""
    numpy: Any = np.random.get_state(legacy=False)["state"]
    words = tuple(np.asarray(part).tobytes() for part in numpy.values() if np.ndim(part))
    counters = tuple(part for part in numpy.values() if not np.ndim(part))
    return hash((torch.get_rng_state().numpy().tobytes(), random.getstate(), words, counters))


class RaceProbe:
    """Notices that a source draws from the global RNG, when the user has it fetched ahead.

    While the trainer waits, any draw must be the source's.
    """

    def __init__(self, *, enabled: bool) -> None:
        self._left = _PROBES if enabled else 0

    @property
    def is_untried(self) -> bool:
        return self._left == _PROBES

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._left:
            yield
            return
        self._left -= 1
        before = global_digest()
        yield
        if global_digest() != before:
            self._left = 0
            logger.warning(
                "The source draws from the global RNG while it is prefetched, which races with the "
                "trainer's own draws, such as dropout. For runs that repeat exactly, leave "
                "`prefetch` out, or give the source its own generator or workers."
            )


def _pack(words: Any) -> torch.Tensor:
    packed = np.frombuffer(array("I", words), np.int32) if type(words) is tuple else words
    return torch.from_numpy(packed.view(np.int32))


def _unpack(words: torch.Tensor) -> Any:
    return words.numpy().view(np.uint32)
