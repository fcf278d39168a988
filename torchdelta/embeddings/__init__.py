"""Embedding tables keyed by raw id, and their sharding."""

from torchdelta.embeddings.base import KeyedTable, RowChange
from torchdelta.embeddings.handles import KVTensor, RocksDBCheckpointHandle
from torchdelta.embeddings.kv import KVEmbedding, KVEmbeddingBag
from torchdelta.embeddings.kv_table import KVTable
from torchdelta.embeddings.sharding import Sharder, get_default_sharders, shard
from torchdelta.embeddings.zch import ZchEmbedding, ZchEmbeddingBag, ZchEmbeddingCollection
from torchdelta.embeddings.zch_table import ZchTable

__all__ = [
    "KVEmbedding",
    "KVEmbeddingBag",
    "KVTable",
    "KVTensor",
    "KeyedTable",
    "RocksDBCheckpointHandle",
    "RowChange",
    "Sharder",
    "ZchEmbedding",
    "ZchEmbeddingBag",
    "ZchEmbeddingCollection",
    "ZchTable",
    "get_default_sharders",
    "shard",
]
