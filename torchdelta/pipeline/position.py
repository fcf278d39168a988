"""How far training has got in the data."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Mapping
from enum import Enum
from types import MappingProxyType
from typing import Any, NamedTuple

from torchdelta.errors import PositionError
from torchdelta.pipeline.draws import DrawRecord
from torchdelta.pipeline.generators import Saved
from torchdelta.pipeline.preparation import PreparationRecord
from torchdelta.pipeline.rng import RngState
from torchdelta.pipeline.samplers import IndexRecord
from torchdelta.pipeline.workers import WorkerRecord

FORMAT = 2


class Phase(Enum):
    BEFORE = "before"  # The epoch has not begun.
    WITHIN = "within"
    ENDED = "ended"  # Its end is agreed, but the loop has not yet been told.


class SourceState(NamedTuple):
    """How to get a source back to just after its `offset`th batch of a pass.

    One with `indices` skips those. Any other is opened under `start`, the RNG when the pass began.
    If it is `stateful`, it then gets its `state`, and else it is replayed.

    Attributes:
        first: The fingerprint of a replay's first batch, and `last` that of all.
        generators: The states of the source's own, after that batch.
        length: The source's, if it has one.
        has_drawn: Whether its order may depend on the global RNG.
        draws: What a replay must know of the RNG, if that was recorded.
        earlier: Where `state` alone may not do: a number of batches, and the state before them.
        refetched: The worker of each batch that a StatefulDataLoader is to fetch again.
        is_foreign: Whether it is of a job with another number of ranks.
        is_last: Whether no batch follows, if the source is read one ahead.
        ahead: The RNG from which that next batch was drawn.
        is_cut: Whether the pass ended here, with no call for another batch.
        shared: What an adapter knows of the one order from which all ranks take their batches.
    """

    offset: int
    start: RngState | None = None
    stateful: bool = False
    state: Any = None
    first: int = 0
    last: int = 0
    generators: Saved = ()
    length: int | None = None
    has_drawn: bool = False
    indices: IndexRecord | None = None
    workers: WorkerRecord | None = None
    draws: DrawRecord | None = None
    earlier: tuple[int, Any] | None = None
    refetched: tuple[int, ...] = ()
    preparation: PreparationRecord | None = None
    is_foreign: bool = False
    is_last: bool | None = None
    ahead: RngState | None = None
    is_cut: bool = False
    shared: dict[str, Any] | None = None


class Fetched(NamedTuple):
    """A batch, and the source's state after it."""

    batch: Any
    state: SourceState


class Progress(Enum):
    """What a resume says while it looks for its place."""

    REPLAYED = "a batch was skipped"
    REOPENING = "the source is about to find its own place, which may take as long as a replay"


Opening = Generator[Progress, None, Iterator[Fetched]]
"""Finds a place in a pass, and returns the rest of it."""


class Position(NamedTuple):
    """`passes` counts those begun, finished or not. `seed` is for sources that we seed.

    All but `step` are of the data named `data_id`. `finished` has each finished name's epochs.
    """

    step: int = 0
    epoch: int = 0
    passes: int = 0
    phase: Phase = Phase.BEFORE
    source_state: SourceState | None = None
    seed: int | None = None
    data_id: str | None = None
    finished: Mapping[str, int] = MappingProxyType({})

    @property
    def is_inside_epoch(self) -> bool:
        """Whether batches may be left of the present one."""
        state = self.source_state
        is_at_end = state and (state.is_last or state.offset >= (state.length or math.inf))
        return self.phase is Phase.WITHIN and not is_at_end

    def moved_on(self, data_id: str) -> Position:
        """The start of other data."""
        epochs = self.epoch + (self.phase is not Phase.BEFORE)
        done = {} if self.data_id is None else {self.data_id: epochs}
        return Position(self.step, data_id=data_id, finished={**self.finished, **done})

    def closed(self) -> Position:
        """That of a run which has ended well. If that is between epochs, its data is finished."""
        if self.data_id is None or self.phase is not Phase.BEFORE or not self.epoch:
            return self
        return self._replace(finished={**self.finished, self.data_id: self.epoch})

    def next_epoch(self) -> Position:
        return self._replace(epoch=self.epoch + 1, phase=Phase.BEFORE)

    def epoch_restarted(self) -> Position:
        if self.phase is Phase.WITHIN:
            return self._replace(phase=Phase.BEFORE, source_state=None)
        return self._replace(source_state=None)

    def resized(self) -> Position:
        """For a job with another number of ranks, which has no use for the old ones' generators."""
        state = self.source_state if self.phase is Phase.WITHIN else None
        state = state and state._replace(generators={}, workers=None, ahead=None, is_foreign=True)
        return self._replace(source_state=state)

    def with_generators(self, rng: RngState) -> Position:
        """For when the loop may have drawn from the source's generators since the last fetch."""
        state = self.source_state and self.source_state._replace(generators=rng["generators"])
        return self._replace(source_state=state)

    def to_state(self, rng: RngState, world_size: int) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "step": self.step,
            "epoch": self.epoch,
            "passes": self.passes,
            "phase": self.phase.value,
            "bookmark": self.source_state and self.source_state._asdict(),
            "seed": self.seed,
            "data_id": self.data_id,
            "finished": dict(self.finished),
            "world_size": world_size,
            "rng": rng,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> tuple[Position, RngState, int]:
        try:
            if state["format"] > FORMAT:
                raise PositionError(
                    f"this position has format {state['format']}, and this release reads up to "
                    f"{FORMAT}. Upgrade torchdelta."
                )
            source = state["bookmark"] and SourceState(**state["bookmark"])
            counts = state["step"], state["epoch"], state["passes"]
            if not all(type(n) is int and n >= 0 for n in (*counts, state["world_size"])):
                raise ValueError("a count is not a whole number")
            names = state.get("data_id"), dict(state.get("finished", {}))
            position = cls(*counts, Phase(state["phase"]), source, state["seed"], *names)
            return position, state["rng"], state["world_size"]
        except (TypeError, ValueError, LookupError) as error:
            raise ValueError(f"This is not a `FullSync.state_dict()`: {error!r}.") from error
