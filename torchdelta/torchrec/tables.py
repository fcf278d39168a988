"""The adapters for the tables of TorchRec's collections."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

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
from torchdelta.tables.base import OnChange, Removable, RowTable, Span, Table
from torchdelta.tables.placement import Placement
from torchdelta.tables.torch_nn import TorchAdapter
from torchdelta.torchrec.kernels import KernelUpdates, Listener, account_for_views
from torchdelta.torchrec.optimizers import FusedUpdater

_KERNELS = ("dense", "fused", "fused_uvm", "fused_uvm_caching")
_FUSED = (FusedEmbeddingBagCollection, FusedEmbeddingCollection)


class _Member(RowTable):
    """A table of a collection, where its own name and its features name it too."""

    def __init__(self, collection: Any, config: Any) -> None:
        folder = _folder(collection)
        super().__init__(getattr(collection, folder)[config.name])
        self.path, self.short_name = f"{folder}.{config.name}", config.name
        self.features = tuple(config.feature_names)


class CollectionAdapter(_Member, TorchAdapter):
    """A table of an unsharded collection: torch's own module."""

    @classmethod
    def adapts(cls, module: nn.Module) -> bool:
        return isinstance(module, EmbeddingBagCollection | EmbeddingCollection)

    @classmethod
    def within(cls, module: Any) -> Iterator[Table]:
        is_bag = isinstance(module, EmbeddingBagCollection)
        for config in module.embedding_bag_configs() if is_bag else module.embedding_configs():
            if TorchAdapter.adapts(getattr(module, _folder(module))[config.name]):
                yield cls(module, config)


class FusedAdapter(_Member):
    """A table of an unsharded collection that has its optimizer fused into its kernel."""

    sparse, is_fused = False, True

    def __init__(self, collection: Any, kernel: Any, place: int) -> None:
        super().__init__(collection, kernel._embedding_tables[place])
        self._collection, self._kernel, self._place = collection, kernel, place
        owners = [kernel.fused_optimizer()]
        self.updater = FusedUpdater(kernel._emb_module, [place], self.rows, owners)

    @classmethod
    def adapts(cls, module: nn.Module) -> bool:
        return isinstance(module, _FUSED)

    @classmethod
    def within(cls, module: Any) -> Iterator[Table]:
        for kernel in module._emb_modules:
            for place in range(len(kernel._embedding_tables)):
                yield cls(module, kernel, place)

    @property
    def is_planned(self) -> bool:
        return True  # As if on one rank, so that its moments fit those of any plan.

    def on_change(self, hook: OnChange) -> Removable:
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                f"Table {self.short_name!r} is fused and not sharded, so each rank trains a copy "
                "of its own, which a version cannot hold. Shard it with DistributedModelParallel."
            )
        account_for_views(self._collection)
        tables = self._kernel._feature_table_map
        features = [at for at, place in enumerate(tables) if place == self._place] or [0, -1]
        updates = KernelUpdates.of(self._kernel, partial(_flat_lookup, len(tables)))
        return updates.listen(Listener(hook, features[0], features[-1] + 1, self.rows))


class Seat(NamedTuple):
    """A table's shards on this rank are numbers `places` among those of `kernel`."""

    kernel: Any
    places: list[int]


class ShardedAdapter(_Member):
    """A table of a sharded collection. `weight` has this rank's column shards one below another."""

    sparse = False

    def __init__(self, collection: Any, config: Any, seat: Seat | None) -> None:
        super().__init__(collection, config)
        self.collection, sharding = collection, collection.module_sharding_plan[config.name]
        self.is_fused = sharding.compute_kernel != "dense"
        self._config, self._sharding, self._seat = config, sharding, seat
        own = [seat.kernel._config.embedding_tables[at] for at in seat.places] if seat else []
        self._corners = [tuple(t.local_metadata.shard_offsets) for t in own if t.local_metadata]

    @classmethod
    def adapts(cls, module: nn.Module) -> bool:
        return isinstance(module, ShardedEmbeddingBagCollection | ShardedEmbeddingCollection)

    @classmethod
    def within(cls, module: Any) -> Iterator[Table]:
        _refuse_unsupported(module)
        seats: dict[str, Seat] = {}
        for lookup in module._lookups:
            for kernel in getattr(lookup, "module", lookup)._emb_modules:
                for place, table in enumerate(kernel._config.embedding_tables):
                    seats.setdefault(table.name, Seat(kernel, [])).places.append(place)
        for name, config in module._table_name_to_config.items():
            yield cls(module, config, seats.get(name))

    @property
    def rows(self) -> int:
        return len(self.weight) // max(1, len(self._corners))

    @property
    def span(self) -> Span | None:
        if self._sharding.sharding_type == "data_parallel":
            return None
        return Span(self._corners[0][0] if self._corners else 0, self._config.num_embeddings)

    @property
    def is_planned(self) -> bool:
        return self.is_sharded

    @cached_property
    def column_cuts(self) -> list[int]:  # type: ignore[override]
        shards = getattr(self._sharding.sharding_spec, "shards", ())
        return sorted({0, *(int(shard.shard_offsets[1]) for shard in shards)})

    @cached_property
    def updater(self) -> FusedUpdater | None:  # type: ignore[override]
        if self._seat is None or not self.is_fused:
            return None
        kernel, places = self._seat
        owners = [kernel.fused_optimizer, *self.weight._in_backward_optimizers]  # type: ignore[attr-defined]
        return FusedUpdater(kernel.emb_module, places, len(self.weight), owners)

    def on_change(self, hook: OnChange) -> Removable | None:
        account_for_views(self.collection)
        if self._seat is None or not self.is_fused:
            return None
        kernel, places = self._seat
        features = [at for at, place in enumerate(kernel._feature_table_map) if place in places]
        updates = KernelUpdates.of(kernel, _jagged_lookup)
        return updates.listen(Listener(hook, features[0], features[-1] + 1, self.rows))

    def kernel_tensors(self) -> list[torch.Tensor]:
        """A view of each storage that its fused kernel writes, which other tables may share."""
        if self._seat is None or not self.is_fused:
            return []
        return KernelUpdates.of(self._seat.kernel, _jagged_lookup).tensors

    @contextmanager
    def already_loaded(self) -> Iterator[None]:
        # The collection's own loading would first copy the table, to join its shards.
        shards = self.collection._model_parallel_name_to_local_shards
        self.collection._model_parallel_name_to_local_shards = {}
        try:
            yield
        finally:
            self.collection._model_parallel_name_to_local_shards = shards

    def by_row(self, tensor: torch.Tensor) -> torch.Tensor:
        if len(self._corners) < 2 or len(tensor) != len(self.weight):
            return tensor
        return tensor.unflatten(0, (len(self._corners), self.rows)).transpose(0, 1)

    def place(self, tensor: torch.Tensor) -> Placement:
        if not self.is_sharded:
            return super().place(tensor)
        rows, columns = self._config.num_embeddings, self._config.embedding_dim
        if not self._corners:
            return Placement(Spec(data_type_to_dtype(self._config.data_type), (rows, columns)), ())
        if tensor.dim() == 1:  # Not of the kernel, whose moments `FusedUpdater` makes columns.
            return super().place(tensor)
        corners = self._corners
        if tensor.shape != self.weight.shape:  # One value for each row and column shard.
            corners = [(row, self.column_cuts.index(column)) for row, column in corners]
            columns = len(self.column_cuts)
        blocks = tensor.detach().chunk(len(corners))
        return Placement(Spec(tensor.dtype, (rows, columns)), tuple(map(Shard, blocks, corners)))

    def blank_rows(self, spec: Spec) -> torch.Tensor | None:
        if spec.shape == (self._config.num_embeddings, self._config.embedding_dim):
            return blank(Spec(spec.dtype, tuple(self.weight.shape)))
        if spec.shape == (self._config.num_embeddings, len(self.column_cuts)):
            return blank(Spec(spec.dtype, (len(self.weight), 1)))
        return None


def _jagged_lookup(args: Any) -> tuple[torch.Tensor, Sequence[int]]:
    return args[0].values(), args[0].offset_per_key()


def _flat_lookup(features: int, args: Any) -> tuple[torch.Tensor, Sequence[int]]:
    ids, offsets = args[:2]
    batch_size = (len(offsets) - 1) // features
    return ids, offsets[::batch_size].tolist() if batch_size else [0] * (features + 1)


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
