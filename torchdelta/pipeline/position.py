"""How far training has got in the data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import torch

from torchdelta.errors import PositionError
from torchdelta.pipeline.rng import RngState

FORMAT = 1


class Phase(Enum):
    BEFORE = "before"  # The epoch has not begun.
    WITHIN = "within"
    ENDED = "ended"  # Its end is agreed, but the loop has not yet been told.


class SourceState(NamedTuple):
    """How to get a source back to just after its `offset`th batch of a pass.

    The pass is opened under `start`, the RNG when it began. A `stateful` source then gets its
    `state`. Any other is replayed, and checked by the fingerprints of the `first` batch and of all
    up to the `last`. `generators` has the states of the source's own, after that batch.
    """

    offset: int
    start: RngState
    stateful: bool
    state: Any = None
    first: int = 0
    last: int = 0
    generators: tuple[torch.Tensor, ...] = ()


@dataclass(frozen=True)
class Position:
    """`passes` counts those begun, finished or not. `seed` is for sources that we seed."""

    step: int = 0
    epoch: int = 0
    passes: int = 0
    phase: Phase = Phase.BEFORE
    source_state: SourceState | None = None
    seed: int | None = None

    def next_epoch(self) -> Position:
        return replace(self, epoch=self.epoch + 1, phase=Phase.BEFORE)

    def epoch_restarted(self) -> Position:
        if self.phase is Phase.WITHIN:
            return replace(self, phase=Phase.BEFORE, source_state=None)
        return replace(self, source_state=None)

    def with_generators(self, rng: RngState) -> Position:
        """For when the loop may have drawn from the source's generators since the last fetch."""
        generators = tuple(rng["generators"])
        state = self.source_state and self.source_state._replace(generators=generators)
        return replace(self, source_state=state)

    def to_state(self, rng: RngState, world_size: int) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "step": self.step,
            "epoch": self.epoch,
            "passes": self.passes,
            "phase": self.phase.value,
            "bookmark": self.source_state and self.source_state._asdict(),
            "seed": self.seed,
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
            position = cls(*counts, Phase(state["phase"]), source, state["seed"])
            return position, state["rng"], state["world_size"]
        except (TypeError, ValueError, LookupError) as error:
            raise ValueError(f"This is not a `FullSync.state_dict()`: {error!r}.") from error
