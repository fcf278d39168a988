"""A source's own random number generators, and the states of any generator as text."""

from __future__ import annotations

import base64
import random
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils.data import DataLoader

from torchdelta.pipeline.reachable import is_generator, reachable

States = dict[str, str]
"""By the generator's name. Text is cheap to compare, to send from a worker, and to store."""

Saved = Mapping[str, str] | Sequence[torch.Tensor]

GLOBALS: dict[str, Any] = {
    "torch": torch.default_generator,
    "numpy": np.random.random.__self__,  # type: ignore[attr-defined]
    "python": random.random.__self__,  # type: ignore[attr-defined]
}

_PARTS = ("sampler", "batch_sampler", "dataset")
_GIVEN = re.compile(rf"(\.({'|'.join(_PARTS)}))*\.generator")


class Generators:
    """The generators that a source can reach, named by the path to them. None is a global one.

    Those that are `followed` are known to draw only during a fetch, or on the trainer's behalf, so
    their states between two batches mean something. The others may belong to a thread of the
    source, and are only set between passes.
    """

    def __init__(self, source: Any, *, follows_all: bool) -> None:
        self.found: dict[str, Any] = {}
        self.followed: dict[str, Any] = {}
        # A loader keeps its iterator, which leads here. In a cycle, its workers would end late.
        self._source = weakref.ref(source) if isinstance(source, DataLoader) else lambda: source
        self._follows_all = follows_all
        self._missing: States = {}  # States that were set for names which it does not have yet.
        self.refresh()

    def refresh(self, *, is_in_use: bool = False) -> None:
        """Looks again, since a source may make or replace its generators as a pass begins."""
        parts = reachable(self._source(), skip=GLOBALS.values())
        self.found = found = {path: each for path, each in parts if is_generator(each)}
        self.followed = {
            path: each
            for path, each in found.items()
            if self._follows_all or _GIVEN.fullmatch(path)
        }
        self._missing = {} if is_in_use else self._missing

    def get(self) -> States:
        return self._missing | states_of(self.found)

    def set(self, states: Saved, *, only_followed: bool = False) -> None:
        """The states may be of global generators too."""
        for name, state in self._named(states).items():
            if (generator := GLOBALS.get(name) or self.found.get(name)) is None:
                self._missing[name] = state
            elif not only_followed or name in self.followed:
                set_state(generator, state)

    def make_missing(self, first_use: Callable[[], object]) -> None:
        """For generators that the source makes only at its `first_use`, whose draws are undone."""
        if states := self._missing and self._missing | states_of(GLOBALS | self.found):
            first_use()
            self.refresh()
            self.set(states)
            self._missing = {}

    def _named(self, states: Saved) -> Mapping[str, str]:
        if isinstance(states, Mapping):
            return states
        # Format 1 lists the states of torch's generators that were given as `generator=`.
        of_torch = (path for path, each in self.found.items() if isinstance(each, torch.Generator))
        given = list(filter(_GIVEN.fullmatch, of_torch))
        given.sort(key=lambda path: (path.count("."), [*map(_PARTS.index, path.split(".")[1:-1])]))
        return dict(zip(given, map(_as_text, states), strict=False))


def states_of(generators: Mapping[str, Any]) -> States:
    return {name: _state_of(generator) for name, generator in generators.items()}


def _state_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return _as_text(generator.get_state())
    if isinstance(generator, random.Random):
        state: Any = generator.getstate()
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.bit_generator.state
    return msgspec.json.encode(state, enc_hook=_pack).decode()


def set_state(generator: Any, text: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        version, words, gauss = msgspec.json.decode(text)
        generator.setstate((version, tuple(words), gauss))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_unpack(msgspec.json.decode(text)))
    else:
        generator.bit_generator.state = _unpack(msgspec.json.decode(text))


def _as_text(state: torch.Tensor) -> str:
    return base64.b64encode(state.numpy().data).decode()


def _pack(array: Any) -> list[Any]:
    return [array.dtype.str, array.tobytes()]


def _unpack(state: Any) -> Any:
    if isinstance(state, list):
        return np.frombuffer(base64.b64decode(state[1]), state[0])
    if not isinstance(state, dict):
        return state
    if "pos" in state and not 0 <= state["pos"] <= 624:  # Numpy would read outside the key.
        raise ValueError("numpy's generator is at no position")
    return {key: _unpack(value) for key, value in state.items()}
