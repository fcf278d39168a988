"""Row access to embedding modules, whatever their kind."""

from torchdelta.tables.base import Table
from torchdelta.tables.names import plain_name
from torchdelta.tables.registry import find_tables

__all__ = ["Table", "find_tables", "plain_name"]
