"""Row access to embedding modules, whatever their kind."""

from torchdelta.tables.base import RecordTable, RowTable, SlotTable, Table
from torchdelta.tables.names import plain_name
from torchdelta.tables.registry import find_tables

__all__ = ["RecordTable", "RowTable", "SlotTable", "Table", "find_tables", "plain_name"]
