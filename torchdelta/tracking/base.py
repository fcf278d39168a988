"""The contract between a tracker and those who read it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import nn

from torchdelta.tracking.dirty import Taken

HOOK_CONSUMERS = "torchdelta/"
"""The prefix of the consumers that hooks register. They need ids only, in any mode."""


class TrackingMode(Enum):
    """What `get_unique` gives for a dirty row, beside its id. The names are TorchRec's.

    Attributes:
        ID_ONLY: Nothing.
        EMBEDDING: Its value before its first change since the last clear.
        MOMENTUM_LAST: The norm of its optimizer's first moment, before its last update.
        MOMENTUM_DIFF: That moment now, less what it was at the last clear.
        ROWWISE_ADAGRAD: The same, but only for Adagrad's sum of squares.

    Examples:
        >>> tracker = td.DeltaTracker(model, optimizer, mode=td.TrackingMode.MOMENTUM_LAST)
        >>> train_step(loader[0])
        >>> tracker.get_unique()["users"].states.shape
        torch.Size([8])
    """

    ID_ONLY = "id_only"
    EMBEDDING = "embedding"
    MOMENTUM_LAST = "momentum_last"
    MOMENTUM_DIFF = "momentum_diff"
    ROWWISE_ADAGRAD = "rowwise_adagrad"

    @property
    def moments(self) -> tuple[str, ...]:
        """Torch's names for the optimizer state that it follows."""
        if self in (TrackingMode.ID_ONLY, TrackingMode.EMBEDDING):
            return ()
        is_adagrad = self is TrackingMode.ROWWISE_ADAGRAD
        return ("sum",) if is_adagrad else ("sum", "exp_avg", "momentum_buffer", "momentum1")


class UniqueRows(NamedTuple):
    """A table's dirty rows: sorted int64 `ids`, and the `states` that its TrackingMode gives.

    Examples:
        >>> _ = model.users(torch.tensor([5]))
        >>> tracker.get_unique()["users"]
        UniqueRows(ids=tensor([5]), states=None)
    """

    ids: torch.Tensor
    states: torch.Tensor | None = None


class LazyIds(Mapping[str, torch.Tensor | None]):
    """Each table's ids, which are sorted only when they are asked for, and so not at a boundary."""

    def __init__(self, taken: dict[str, Taken | None]) -> None:
        self.taken, self._sorted = taken, dict[str, torch.Tensor]()

    def __getitem__(self, table: str) -> torch.Tensor | None:
        if table not in self._sorted and (taken := self.taken[table]):
            self._sorted[table] = torch.from_numpy(taken())
        return self._sorted.get(table)

    def __iter__(self) -> Iterator[str]:
        return iter(self.taken)

    def __len__(self) -> int:
        return len(self.taken)


@dataclass(frozen=True)
class Delta:
    """The rows taken from one consumer. For each table: sorted int64 ids, or None for all rows.

    `compared` names the tables whose rows are found by comparison. Their other rows may have
    changed and changed back, so a copy that was taken meanwhile cannot be trusted. `reasons` says
    for a table why its rows will go on being unknown, and what would cure that.
    """

    consumer: str
    ids: Mapping[str, torch.Tensor | None]
    states: dict[str, torch.Tensor] = field(default_factory=dict)
    compared: frozenset[str] = frozenset()
    reasons: Mapping[str, str] = field(default_factory=dict)

    def known_tables(self) -> set[str]:
        """Those that have ids."""
        ids = self.ids.taken if isinstance(self.ids, LazyIds) else self.ids
        return {table for table, rows in ids.items() if rows is not None}


class ModelDeltaTracker(ABC):
    """Knows which rows of a model's tables changed since each consumer last looked.

    Every method is local, returns at once, and belongs to the training thread. Tables go by their
    module's qualified name, and rows by their number in the whole table, however it is sharded.
    A tracker may report too many rows but never too few, and that includes those
    that a restore overwrites.

    Examples:
        >>> tracker.register("mirror")
        >>> train_step(loader[0])
        >>> delta = tracker.take("mirror")
        >>> delta.ids["users"].equal(loader[0]["user"].unique())
        True
        >>> tracker.commit(delta)
    """

    model: nn.Module
    optimizers: Sequence[torch.optim.Optimizer]

    @abstractmethod
    def observe(self, batch: Any) -> None:
        """Sees a batch as it is handed to the training loop."""

    def prefetch(self, batch: Any) -> None:  # noqa: B027
        """Sees a batch early, on the fetching thread, to warm caches. It must mark nothing."""

    def step(self) -> None:  # noqa: B027
        """Learns that a training step is over."""

    @abstractmethod
    def get_unique(self, consumer: str = "default") -> dict[str, UniqueRows]:
        """The consumer's dirty rows, by table. Reading does not clear them."""

    def get_unique_ids(self, consumer: str = "default") -> dict[str, torch.Tensor]:
        """The ids of the consumer's dirty rows, by table, as sorted int64."""
        return {name: rows.ids for name, rows in self.get_unique(consumer).items()}

    def clear(self, consumer: str = "default") -> None:
        """Empties the consumer's dirty set."""
        self.commit(self.take(consumer))

    @abstractmethod
    def register(self, consumer: str) -> None:
        """Adds a consumer, with no dirty rows, unless it exists."""

    def release(self, consumer: str) -> Callable[[], None]:
        """Stops keeping rows for a consumer, as for a hook that is closed. By default it goes on.

        Returns a function that brings the consumer back, with all that may have changed as dirty.
        """
        return lambda: None

    def restored(self) -> None:  # noqa: B027
        """Learns that a restore has just overwritten every table."""

    @abstractmethod
    def take(self, consumer: str) -> Delta:
        """Swaps the consumer's dirty rows out. A table left out counts as changed in every row."""

    def commit(self, delta: Delta) -> None:  # noqa: B027
        """Learns that the rows taken are stored."""

    @abstractmethod
    def abort(self, delta: Delta) -> None:
        """Puts the rows taken back."""
