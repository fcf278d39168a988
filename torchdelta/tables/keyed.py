"""The adapters for our own tables, which are keyed by raw id."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from torchdelta.arrays import Floats, Ints
from torchdelta.embeddings.base import RowChange
from torchdelta.embeddings.handles import KVTensor
from torchdelta.embeddings.kv_table import KVTable
from torchdelta.embeddings.zch_table import ZchTable
from torchdelta.tables.base import OnChange, Records, RecordTable, SlotTable, Table
from torchdelta.tables.layout import Layout

_READ_ROWS = 1 << 14


def tables_in(module: nn.Module) -> Iterator[tuple[str, Table]]:
    if isinstance(module, ZchTable):
        yield "", ZchAdapter(module)
    elif isinstance(module, KVTable):
        yield "", KVAdapter(module)


class _BucketLayout(Layout):
    @property
    def span(self) -> tuple[int, int] | None:
        module = self._module
        return (module.row_offset, module.num_embeddings) if module.is_sharded else None


class ZchAdapter(SlotTable):
    module: ZchTable

    def __init__(self, module: ZchTable) -> None:
        super().__init__(module)
        self.layout = _BucketLayout(module)

    @property
    def share(self) -> tuple[int, int] | None:
        return self.module.share

    def settings(self, *, for_serving: bool) -> dict[str, Any]:
        return self.module.layout

    def on_change(self, hook: OnChange, undo: ExitStack) -> None:
        def name_slots(change: RowChange) -> None:
            if change.slots is not None:
                hook(change.slots.numpy())

        undo.enter_context(self.module.register_change_hook(name_slots))

    def row_tensors(self) -> dict[str, torch.Tensor]:
        return {"weight": self.weight, **self.module.row_buffers()}

    def owners(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.module.owners_of(rows)

    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        return self.module.slots_of(ids)

    def rows_loaded(self, rows: torch.Tensor | None) -> None:
        if rows is not None:
            rows = rows - self.module.row_offset
            rows = rows[(rows >= 0) & (rows < len(self.weight))]
        self.module.rows_loaded(rows)


class KVAdapter(RecordTable):
    module: KVTable

    @property
    def share(self) -> tuple[int, int] | None:
        return self.module.share

    @property
    def approximate_rows(self) -> int:
        return self.module.approximate_rows

    @property
    def version(self) -> int:
        return self.module.version

    def settings(self, *, for_serving: bool) -> dict[str, Any]:
        return {"embedding_dim": self.module.embedding_dim} if for_serving else self.module.layout

    def width(self, *, for_serving: bool) -> int:
        return self.module.embedding_dim if for_serving else self.module.record_width

    def on_change(self, hook: OnChange, undo: ExitStack) -> None:
        undo.enter_context(self.module.register_change_hook(lambda rows: hook(rows.ids.numpy())))

    def on_move(self, hook: Callable[[Ints, Floats], None], undo: ExitStack) -> None:
        handle = undo.enter_context(RemovableHandle(self.module._move_hooks))
        self.module._move_hooks[handle.id] = hook

    @property
    def moment_columns(self) -> tuple[str, slice] | None:
        width = self.module.embedding_dim
        adagrad, adam = ("sum", slice(width, width + 1)), ("exp_avg", slice(width, 2 * width))
        return {"rowwise_adagrad": adagrad, "adam": adam}.get(self.module.optimizer)

    def read(self, ids: torch.Tensor) -> Records:
        return self.module.find_records(ids)

    def write(self, ids: torch.Tensor, records: torch.Tensor) -> None:
        own = self.module.owns(ids)
        if records.shape[1] != self.module.record_width:  # Another optimizer's, for a replica.
            records = records[:, : self.module.embedding_dim]
        self.module.write_records(ids[own], records[own])

    def clear(self) -> None:
        self.module.clear()

    def snapshot(self, ids: torch.Tensor | None = None) -> Iterator[Records]:
        if ids is not None and len(ids) <= max(self.module.cache_rows, _READ_ROWS):
            return iter([self.read(part) for part in ids.split(_READ_ROWS)])
        # A copy would outgrow the cache, and training would wait while it is read from the disk.
        return _read_once(KVTensor(self.module.create_checkpoint()), ids)

    def prefetch(self, ids: torch.Tensor) -> None:
        self.module.prefetch(ids)


def _read_once(view: KVTensor, ids: torch.Tensor | None) -> Iterator[Records]:
    with view.handle:
        yield from view.chunks() if ids is None else map(view.find_records, ids.split(_READ_ROWS))
