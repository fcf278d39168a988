"""What the rest of the library needs to know of an embedding module."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from torchdelta.arrays import Ints
from torchdelta.storage.tensors import Shard, Spec, blank
from torchdelta.tables.placement import Placement, placement_of

Records = tuple[torch.Tensor, torch.Tensor]
"""Raw ids in rising order, and a row for each."""

OnChange = Callable[[Ints], None]


class Removable(Protocol):
    def remove(self) -> None: ...


class Handles(list[Removable | None]):
    def remove(self) -> None:  # type: ignore[override]
        for handle in filter(None, self):
            handle.remove()


class Order(NamedTuple):
    """The state dict has these `keys` sorted by the first, apart for the rows from each cut on."""

    keys: list[str]
    cuts: list[int]


class Updater(ABC):
    """An optimizer that is fused into a table's backward. `groups` are its parameter groups."""

    kind: str
    groups: list[dict[str, Any]]
    moves_every_row: bool

    @abstractmethod
    def moments(self) -> dict[str, torch.Tensor]:
        """Live tensors, each with a row for each of the weight's."""

    @abstractmethod
    def counters(self) -> dict[str, Any]:
        """The numbers that it keeps outside its groups, `lr` among them."""

    @abstractmethod
    def load_counters(self, counters: dict[str, Any]) -> None: ...


class Span(NamedTuple):
    """Where one rank's rows lie in a sharded table."""

    first_row: int
    all_rows: int


class Table(ABC):
    """An adapter around one embedding module. It is a RowTable or a RecordTable."""

    takes_raw_ids = False
    path = ""  # From the module that it was found in, to `module`.
    short_name = ""  # With `features`, what else a batch's ids may be listed under.
    features: tuple[str, ...] = ()

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @classmethod
    @abstractmethod
    def adapts(cls, module: nn.Module) -> bool:
        """Whether `module` is of this adapter's kind, or a collection of such."""

    @classmethod
    def within(cls, module: Any) -> Iterator[Table]:
        yield cls(module)

    @property
    def is_sharded(self) -> bool:
        return False

    @property
    def share(self) -> tuple[int, int] | None:
        """If sharded by hash: this rank's index, and their number. Equal shares own equal ids."""
        return None

    @property
    def lookup_writes(self) -> bool:
        """Whether a lookup can rewrite the rows that it reads, on this rank alone."""
        return False

    def layout(self, *, for_serving: bool) -> dict[str, Any]:
        """The settings without which stored rows would mean something else."""
        return {}

    def layout_faults(self, stored: Mapping[str, Any], *, for_serving: bool) -> Iterator[str]:
        for setting, now in self.layout(for_serving=for_serving).items():
            if (then := stored.get(setting)) != now:
                yield f"had {setting}={then!r} and now has {now!r}"

    def on_change(self, hook: OnChange) -> Removable | None:
        """Has the module name the rows that it is about to write by itself, if it ever does."""
        return None

    def already_loaded(self) -> AbstractContextManager[object]:
        """A block in which `load_state_dict` can do without the keys that have stand-ins."""
        return nullcontext()

    def hidden_state(self) -> dict[str, Any]:
        """What this rank needs to resume, and the state dict lacks."""
        return {}

    def load_hidden_state(self, state: Mapping[str, Any] | None) -> None:  # noqa: B027
        """None starts it afresh."""


class RowTable(Table):
    """A table whose rows are those of a parameter."""

    is_fused = False  # If so, the ranks that have rows of it have an `updater`.
    updater: Updater | None = None
    column_cuts = [0]  # noqa: RUF012

    @property
    def weight(self) -> nn.Parameter:
        """The live parameter, or this rank's rows of it."""
        return self.module._parameters["weight"]  # type: ignore[return-value]

    @property
    @abstractmethod
    def sparse(self) -> bool:
        """Whether lookups give sparse gradients."""

    def looked_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
        """The rows that a call of the module reads, or None if its arguments do not tell."""
        return None

    @property
    def span(self) -> Span | None:
        """None if this rank has the whole table."""
        return None

    @property
    def is_sharded(self) -> bool:
        return self.span is not None

    @property
    def is_planned(self) -> bool:
        """Whether a plan decides which ranks have it, and which optimizer updates it."""
        return False

    @property
    def rows(self) -> int:
        """How many this rank has."""
        return self.weight.shape[0]

    def by_row(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of a tensor that `has_rows`, with one entry for each of `rows`."""
        return tensor

    def place(self, tensor: torch.Tensor) -> Placement:
        """Where a tensor that `has_rows` lies in that of all ranks."""
        if (span := self.span) is None:
            return placement_of(tensor)
        shard = Shard(tensor.detach(), (span.first_row, *[0] * (tensor.dim() - 1)))
        return Placement(Spec(tensor.dtype, (span.all_rows, *tensor.shape[1:])), (shard,))

    def blank_rows(self, spec: Spec) -> torch.Tensor | None:
        """The reverse: new memory for this rank's part of such a tensor, if `spec` is one's."""
        if spec.shape[:1] != self.place(self.weight).spec.shape[:1]:
            return None
        return blank(Spec(spec.dtype, (self.rows, *spec.shape[1:])))

    def refresh(self) -> None:
        """Brings `row_tensors` up to date, for a table where some are copies."""

    def stand_ins(self) -> dict[str, torch.Tensor]:
        """The `row_tensors` that are stored in place of what the state dict has, by its keys.

        Like `path`, those count from the module that the table was found in.
        """
        return {f"{self.path}.weight": self.weight} if self.is_planned else {}

    def order(self) -> Order | None:
        return None

    def row_tensors(self) -> dict[str, torch.Tensor]:
        """The module's own tensors that have one row for each of the weight's."""
        return {"weight": self.weight}

    def has_rows(self, value: Any) -> bool:
        """Whether `value`, from an optimizer's state for the weight, has one row for each id."""
        return (
            isinstance(value, torch.Tensor)
            and value.layout is torch.strided
            and value.shape[:1] == self.weight.shape[:1]
        )


class SlotTable(RowTable):
    """A RowTable that lends its rows to raw ids."""

    takes_raw_ids = True

    @abstractmethod
    def owners(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The raw id of each of these local rows, and whether it has one."""

    @abstractmethod
    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        """The local row of each raw id, or -1."""

    @abstractmethod
    def rows_loaded(self, rows: torch.Tensor | None) -> None:
        """Learns that these global rows, or all, were written straight into its tensors."""


class RecordTable(Table):
    """A table outside the state dict: for each raw id, an embedding and its optimizer state."""

    takes_raw_ids = True

    @abstractmethod
    def width(self, *, for_serving: bool) -> int:
        """Of a record, or of its embedding, which comes first."""

    @property
    @abstractmethod
    def approximate_rows(self) -> int: ...

    @property
    @abstractmethod
    def version(self) -> int:
        """Grows with each write that `on_change` does not announce."""

    @abstractmethod
    def read(self, ids: torch.Tensor) -> Records:
        """The records of those among the sorted `ids` that have one on this rank."""

    @abstractmethod
    def write(self, ids: torch.Tensor, records: torch.Tensor) -> None:
        """Sets the records of those ids that belong on this rank."""

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def begin_run(self) -> None:
        """Keeps the rows that it has now, or goes back to those that an earlier run kept."""

    @abstractmethod
    def forget_first_rows(self) -> None:
        """Learns that a checkpoint can take their place."""

    @abstractmethod
    def snapshot(self, ids: torch.Tensor | None = None) -> Iterator[Records]:
        """This rank's records as they are now, all or the sorted `ids`, for any thread to read."""

    @abstractmethod
    def prefetch(self, ids: torch.Tensor) -> None:
        """A hint, from any thread."""
