"""Exact delta checkpoints and fresh serving replicas for PyTorch recommenders."""

import importlib as _importlib
import importlib.util as _importlib_util
from typing import Any as _Any

from torch.utils.data import IterDataPipe as _IterDataPipe

from torchdelta.checkpoint.hook import DeltaCheckpointing
from torchdelta.checkpoint.reading import load_state_dict
from torchdelta.checkpoint.versions import list_versions, pin, unpin
from torchdelta.embeddings.handles import KVTensor, RocksDBCheckpointHandle
from torchdelta.embeddings.kv import KVEmbedding, KVEmbeddingBag
from torchdelta.embeddings.sharding import get_default_sharders, shard
from torchdelta.embeddings.zch import ZchEmbedding, ZchEmbeddingBag, ZchEmbeddingCollection
from torchdelta.errors import (
    CheckpointError,
    Damaged,
    Misfit,
    PeerFailedError,
    PlanFileError,
    PlanMismatchError,
    PositionError,
    Preempted,
    SyncTimeoutError,
    TorchDeltaError,
    TrackingError,
    Unreachable,
)
from torchdelta.optim import LazyAdamW
from torchdelta.pipeline.hooks import Boundary, Hook
from torchdelta.pipeline.stage import FullSync
from torchdelta.plans.store import PlanStore
from torchdelta.publish.feed import changes
from torchdelta.publish.hook import DeltaPublish
from torchdelta.publish.subscriber import Subscriber
from torchdelta.tracking.base import ModelDeltaTracker, TrackingMode, UniqueRows
from torchdelta.tracking.delta_tracker import DeltaTracker
from torchdelta.tracking.raw_id_tracker import RawIdTracker

__all__ = [
    "Boundary",
    "CheckpointError",
    "Damaged",
    "DeltaCheckpointing",
    "DeltaPublish",
    "DeltaTracker",
    "FullSync",
    "Hook",
    "KVEmbedding",
    "KVEmbeddingBag",
    "KVTensor",
    "LazyAdamW",
    "Misfit",
    "ModelDeltaTracker",
    "PeerFailedError",
    "PlanFileError",
    "PlanMismatchError",
    "PlanStore",
    "PositionError",
    "Preempted",
    "RawIdTracker",
    "RocksDBCheckpointHandle",
    "Subscriber",
    "SyncTimeoutError",
    "TorchDeltaError",
    "TrackingError",
    "TrackingMode",
    "UniqueRows",
    "Unreachable",
    "ZchEmbedding",
    "ZchEmbeddingBag",
    "ZchEmbeddingCollection",
    "changes",
    "get_default_sharders",
    "list_versions",
    "load_state_dict",
    "pin",
    "shard",
    "unpin",
]


def _delta_sync(source: _Any, *args: _Any, **kwargs: _Any) -> FullSync:
    """Ends a graph with a FullSync stage, of the kind that DataLoader2 needs if it is installed."""
    if _importlib_util.find_spec("torchdata.dataloader2") is None:
        return FullSync(source, *args, **kwargs)
    return _importlib.import_module("torchdelta.dataloader2").FullSync(source, *args, **kwargs)


_IterDataPipe.register_function("delta_sync", _delta_sync)
