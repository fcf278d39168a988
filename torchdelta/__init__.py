"""Exact delta checkpoints and fresh serving replicas for PyTorch recommenders."""

import importlib as _importlib
import importlib.util as _importlib_util
from typing import Any as _Any

from torch.utils.data import IterDataPipe as _IterDataPipe

from torchdelta.checkpoint import DeltaCheckpointing, load_state_dict
from torchdelta.embeddings import (
    KVEmbedding,
    KVEmbeddingBag,
    KVTensor,
    RocksDBCheckpointHandle,
    ZchEmbedding,
    ZchEmbeddingBag,
    ZchEmbeddingCollection,
    get_default_sharders,
    shard,
)
from torchdelta.errors import (
    CheckpointError,
    PeerFailedError,
    PlanMismatchError,
    PositionError,
    Preempted,
    SyncTimeoutError,
    TorchDeltaError,
    TrackingError,
)
from torchdelta.pipeline import Boundary, FullSync, Hook
from torchdelta.plans import PlanStore
from torchdelta.publish import DeltaPublish, Subscriber
from torchdelta.storage import list_versions
from torchdelta.tracking import (
    DeltaTracker,
    ModelDeltaTracker,
    RawIdTracker,
    TrackingMode,
    UniqueRows,
)

__all__ = [
    "Boundary",
    "CheckpointError",
    "DeltaCheckpointing",
    "DeltaPublish",
    "DeltaTracker",
    "FullSync",
    "Hook",
    "KVEmbedding",
    "KVEmbeddingBag",
    "KVTensor",
    "ModelDeltaTracker",
    "PeerFailedError",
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
    "ZchEmbedding",
    "ZchEmbeddingBag",
    "ZchEmbeddingCollection",
    "get_default_sharders",
    "list_versions",
    "load_state_dict",
    "shard",
]


def _delta_sync(source: _Any, *args: _Any, **kwargs: _Any) -> FullSync:
    """Ends a graph with a FullSync stage, of the kind that DataLoader2 needs if it is installed."""
    if _importlib_util.find_spec("torchdata.dataloader2") is None:
        return FullSync(source, *args, **kwargs)
    return _importlib.import_module("torchdelta.dataloader2").FullSync(source, *args, **kwargs)


_IterDataPipe.register_function("delta_sync", _delta_sync)
