"""Spreading the buckets of a model's keyed tables over the ranks."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchdelta.embeddings.base import KeyedTable
from torchdelta.embeddings.kv import KVEmbedding, KVEmbeddingBag
from torchdelta.embeddings.routing import Router
from torchdelta.embeddings.zch import ZchEmbedding, ZchEmbeddingBag, ZchEmbeddingCollection

logger = logging.getLogger("torchdelta")

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Sharder:
    """Selects the keyed tables in every module of one type, for `shard`."""

    module_type: type[nn.Module]

    def tables(self, module: nn.Module) -> list[KeyedTable]:
        if not isinstance(module, self.module_type):
            return []
        return [table for table in module.modules() if isinstance(table, KeyedTable)]


def get_default_sharders() -> list[Sharder]:
    """One sharder for each of our modules."""
    kinds = ZchEmbedding, ZchEmbeddingBag, ZchEmbeddingCollection, KVEmbedding, KVEmbeddingBag
    return [Sharder(kind) for kind in kinds]


def shard(
    model: Model, group: dist.ProcessGroup | None = None, sharders: Iterable[Sharder] | None = None
) -> Model:
    """Leaves each rank of `group` its share of every keyed table, in place, and returns `model`.

    Collective, as the tables' lookups and backward passes are from then on. Call it on the module
    that DDP will wrap, before DDP and the optimizer are built. It does nothing if there is no
    process group. A table that fails to open on one rank raises on all.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an nn.Module, not a {type(model).__name__}.")
    if isinstance(model, DistributedDataParallel):
        raise ValueError("Call td.shard before DDP is built, on the module that it will wrap.")
    chosen = get_default_sharders() if sharders is None else list(sharders)
    if not all(isinstance(sharder, Sharder) for sharder in chosen):
        raise TypeError("`sharders` must be like those of td.get_default_sharders().")
    if not (dist.is_available() and dist.is_initialized()):
        return model
    router = Router(group)
    if router.index < 0:
        raise ValueError("This rank is not in `group`. Only the group's ranks call td.shard.")
    picked = {table for module in model.modules() for one in chosen for table in one.tables(module)}
    tables = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, KeyedTable) and module in picked and not module.is_sharded
    }
    _check_alike(router, tables)
    with router.together():
        for name, table in tables.items():
            table._prepare_shard(router, name)
    for number, (name, table) in enumerate(tables.items()):
        table._keep_shard(router)
        table._router, table._number = router, number
        if table.num_buckets < router.size and router.index == 0:
            logger.warning(
                "Table %r has %d bucket(s) for %d ranks, so some ranks hold none of it. "
                "To spread it, raise `num_buckets`.",
                *(name, table.num_buckets, router.size),
            )
    _hide_from_ddp(model)
    return model


def _check_alike(router: Router, tables: dict[str, KeyedTable]) -> None:
    own = [(name, table.layout, table.num_buckets) for name, table in tables.items()]
    digests = router.swap_numbers([zlib.crc32(repr(own).encode())] * router.size)
    if (digests != digests[0]).any():
        raise ValueError(
            f"{router.name((digests != digests[0]).nonzero()[0])} built other keyed tables than "
            f"{router.name([0])}. Give them the same names, sizes and seeds on every rank."
        )


def _hide_from_ddp(model: nn.Module) -> None:
    names = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    for prefix, table in model.named_modules(remove_duplicate=False):
        if isinstance(table, KeyedTable) and table.is_sharded:
            for name, _ in (*table.named_parameters(prefix), *table.named_buffers(prefix)):
                names |= {name, f"_orig_mod.{name}"}  # torch.compile may yet wrap the model.
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(names))
