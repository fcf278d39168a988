"""The adapters for the tables of TorchRec's collections."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardingEnv2D
from torchrec.modules.embedding_configs import data_type_to_dtype
from torchrec.modules.fused_embedding_modules import (
    FusedEmbeddingBagCollection,
    FusedEmbeddingCollection,
)

from torchdelta.storage.tensors import Shard, Spec, blank
from torchdelta.tables.base import FusedState, OnChange, RowTable, Table
from torchdelta.tables.layout import Layout, Placement
from torchdelta.tables.torch_nn import TorchTable, is_torch_table
from torchdelta.torchrec.kernels import KernelUpdates, account_for_views
from torchdelta.torchrec.optimizers import KernelOptimizer

_KERNELS = ("dense", "fused", "fused_uvm", "fused_uvm_caching")


Seat = tuple[Any, list[int]]
"""A kernel, and the places among its tables of one table's shards on this rank."""


def tables_in(module: nn.Module) -> Iterator[tuple[str, Table]]:
    tables: Iterable[CollectionTable] = ()
    if isinstance(module, EmbeddingBagCollection | EmbeddingCollection):
        tables = UnshardedTable.within(module)
    elif isinstance(module, FusedEmbeddingBagCollection | FusedEmbeddingCollection):
        tables = FusedTable.within(module)
    elif isinstance(module, ShardedEmbeddingBagCollection | ShardedEmbeddingCollection):
        tables = ShardedTable.within(module)
    return ((table.path, table) for table in tables)


class CollectionTable(RowTable):
    """A table of a collection, which has it at `path`.

    It `is_planned` if a plan decides which ranks have it, and which optimizer updates it.
    """

    is_planned = False
    column_cuts = [0]  # noqa: RUF012

    def __init__(self, collection: Any, config: Any) -> None:
        folder = _folder(collection)
        super().__init__(getattr(collection, folder)[config.name])
        self.collection, self.path = collection, f"{folder}.{config.name}"
        self.short_name, self.features = config.name, tuple(config.feature_names)

    @property
    def optimizer(self) -> KernelOptimizer | None:
        """The one that is fused into its kernel, on a rank that has rows of it."""
        return self.fused if isinstance(self.fused, KernelOptimizer) else None

    @property
    def updates(self) -> KernelUpdates | None:
        """Those of its fused kernel, on a rank that has rows of it."""
        return None

    def refresh(self) -> None:
        if updates := self.updates:
            updates.flush()

    def purge_cache(self) -> None:
        if self.optimizer:
            self.optimizer.purge_cache()

    def stand_ins(self) -> dict[str, torch.Tensor]:
        """The `row_tensors` that are stored in place of the collection's state, by its keys."""
        return {f"{self.path}.weight": self.weight} if self.is_planned else {}

    def already_loaded(self) -> AbstractContextManager[None]:
        """A block in which `load_state_dict` can do without the keys that have stand-ins."""
        return nullcontext()


class UnshardedTable(CollectionTable, TorchTable):
    """A table of an unsharded collection: torch's own module."""

    @classmethod
    def within(cls, module: Any) -> Iterator[Any]:
        is_bag = isinstance(module, EmbeddingBagCollection)
        for config in module.embedding_bag_configs() if is_bag else module.embedding_configs():
            if is_torch_table(getattr(module, _folder(module))[config.name]):
                yield cls(module, config)


class FusedTable(CollectionTable):
    """A table of an unsharded collection that has its optimizer fused into its kernel."""

    is_planned = True  # As if on one rank, so that its moments fit those of any plan.

    def __init__(self, collection: Any, kernel: Any, place: int) -> None:
        super().__init__(collection, kernel._embedding_tables[place])
        self._kernel, self._place = kernel, place
        owners = [kernel.fused_optimizer()]
        self.fused = KernelOptimizer(kernel._emb_module, [place], self.layout.rows, owners)

    @classmethod
    def within(cls, module: Any) -> Iterator[Any]:
        for kernel in module._emb_modules:
            for place in range(len(kernel._embedding_tables)):
                yield cls(module, kernel, place)

    def on_change(self, hook: OnChange, undo: ExitStack) -> None:
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                f"Table {self.short_name!r} is fused and not sharded, so each rank trains a copy "
                "of its own, which a version cannot hold. Shard it with DistributedModelParallel."
            )
        account_for_views(self.collection)
        tables = self._kernel._feature_table_map
        features = [at for at, place in enumerate(tables) if place == self._place] or [0, -1]
        self.updates.listen(hook, range(features[0], features[-1] + 1), self, undo)

    @property
    def updates(self) -> KernelUpdates:
        features = len(self._kernel._feature_table_map)
        return KernelUpdates.of(self._kernel, partial(_flat_lookup, features))


class ShardedTable(CollectionTable):
    """A table of a sharded collection."""

    layout: ShardLayout

    def __init__(self, collection: Any, config: Any, seat: Seat | None) -> None:
        super().__init__(collection, config)
        sharding = collection.module_sharding_plan[config.name]
        self.is_planned = sharding.sharding_type != "data_parallel"
        self.layout = ShardLayout(self.module, config, sharding, seat)
        self._is_fused = sharding.compute_kernel != "dense"
        self._fused_seat = seat if self._is_fused else None

    @classmethod
    def within(cls, module: Any) -> Iterator[Any]:
        _refuse_unsupported(module)
        seats: dict[str, Seat] = {}
        for lookup in module._lookups:
            for kernel in getattr(lookup, "module", lookup)._emb_modules:
                for place, table in enumerate(kernel._config.embedding_tables):
                    seats.setdefault(table.name, (kernel, []))[1].append(place)
        for name, config in module._table_name_to_config.items():
            yield cls(module, config, seats.get(name))

    @property
    def column_cuts(self) -> list[int]:  # type: ignore[override]
        return self.layout.column_cuts

    @cached_property
    def fused(self) -> FusedState | None:  # type: ignore[override]
        if self._fused_seat is None:
            return FusedState() if self._is_fused else None
        kernel, places = self._fused_seat
        owners = [kernel.fused_optimizer, *self.weight._in_backward_optimizers]  # type: ignore[attr-defined]
        return KernelOptimizer(kernel.emb_module, places, len(self.weight), owners)

    def on_change(self, hook: OnChange, undo: ExitStack) -> None:
        account_for_views(self.collection)
        if self._fused_seat is None or self.updates is None:
            return
        kernel, places = self._fused_seat
        features = [at for at, place in enumerate(kernel._feature_table_map) if place in places]
        self.updates.listen(hook, range(features[0], features[-1] + 1), self, undo)

    @property
    def updates(self) -> KernelUpdates | None:
        return KernelUpdates.of(self._fused_seat[0], _jagged_lookup) if self._fused_seat else None

    def kernel_tensors(self) -> list[torch.Tensor]:
        """A view of each storage that its fused kernel writes, which other tables may share."""
        return self.updates.tensors if self.updates else []

    @contextmanager
    def already_loaded(self) -> Iterator[None]:
        # The collection's own loading would first copy the table, to join its shards.
        shards = self.collection._model_parallel_name_to_local_shards
        self.collection._model_parallel_name_to_local_shards = {}
        try:
            yield
        finally:
            self.collection._model_parallel_name_to_local_shards = shards


class ShardLayout(Layout):
    """A sharded table's weight has this rank's column shards one below another."""

    def __init__(self, module: nn.Module, config: Any, sharding: Any, seat: Seat | None) -> None:
        super().__init__(module)
        self._config, self._sharding = config, sharding
        own = [seat[0]._config.embedding_tables[at] for at in seat[1]] if seat else []
        self._corners = [tuple(t.local_metadata.shard_offsets) for t in own if t.local_metadata]

    @property
    def span(self) -> tuple[int, int] | None:
        if self._sharding.sharding_type == "data_parallel":
            return None
        return self._corners[0][0] if self._corners else 0, self._config.num_embeddings

    @property
    def rows(self) -> int:
        return len(self._weight) // max(1, len(self._corners))

    @cached_property
    def column_cuts(self) -> list[int]:
        shards = getattr(self._sharding.sharding_spec, "shards", ())
        return sorted({0, *(int(shard.shard_offsets[1]) for shard in shards)})

    def by_row(self, tensor: torch.Tensor) -> torch.Tensor:
        if len(self._corners) < 2 or len(tensor) != len(self._weight):
            return tensor
        return tensor.unflatten(0, (len(self._corners), self.rows)).transpose(0, 1)

    def place(self, tensor: torch.Tensor) -> Placement:
        if not self.span:
            return super().place(tensor)
        rows, columns = self._config.num_embeddings, self._config.embedding_dim
        if not self._corners:
            return Placement(Spec(data_type_to_dtype(self._config.data_type), (rows, columns)), ())
        if tensor.dim() == 1:  # Not of the kernel, whose moments `KernelOptimizer` makes columns.
            return super().place(tensor)
        corners = self._corners
        if tensor.shape != self._weight.shape:  # One value for each row and column shard.
            corners = [(row, self.column_cuts.index(column)) for row, column in corners]
            columns = len(self.column_cuts)
        blocks = tensor.detach().chunk(len(corners))
        return Placement(Spec(tensor.dtype, (rows, columns)), tuple(map(Shard, blocks, corners)))

    def blank_rows(self, spec: Spec) -> torch.Tensor | None:
        if spec.shape == (self._config.num_embeddings, self._config.embedding_dim):
            return blank(Spec(spec.dtype, tuple(self._weight.shape)), self._weight.device)
        if spec.shape == (self._config.num_embeddings, len(self.column_cuts)):
            return blank(Spec(spec.dtype, (len(self._weight), 1)), self._weight.device)
        return None


def _jagged_lookup(args: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Its `offset_per_key` would wait for the device."""
    ids = args[0]
    if not ids.variable_stride_per_key():
        return _flat_lookup(len(ids.keys()), (ids.values(), ids.offsets()))
    ends = torch.tensor([0, *itertools.accumulate(ids.stride_per_key())], device="cpu")
    return ids.values(), ids.offsets()[ends.to(ids.device(), non_blocking=True)]


def _flat_lookup(features: int, args: Any) -> tuple[torch.Tensor, torch.Tensor]:
    ids, offsets = args[:2]
    batch_size = (len(offsets) - 1) // features
    return ids, offsets[::batch_size] if batch_size else offsets.new_zeros(features + 1)


def _folder(collection: nn.Module) -> str:
    return "embedding_bags" if hasattr(collection, "embedding_bags") else "embeddings"


def _refuse_unsupported(collection: Any) -> None:
    if isinstance(collection._env, ShardingEnv2D):
        raise ValueError(
            "Tables under 2D parallelism differ between their replicas, which a version cannot "
            "hold. Use DistributedModelParallel in place of DMPCollection."
        )
    if not hasattr(collection, _folder(collection)):
        raise ValueError(
            "TorchRec gives sharded tables no state without a process group. Call "
            "`init_process_group` first, even for one rank."
        )
    for name, sharding in collection.module_sharding_plan.items():
        if sharding.compute_kernel not in _KERNELS:
            raise ValueError(
                f"Table {name!r} uses the {sharding.compute_kernel} kernel, whose rows are not a "
                f"tensor's. Use one of {', '.join(_KERNELS)}, or a `td.KVEmbeddingBag`."
            )
