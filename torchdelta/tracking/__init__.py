"""Which rows changed, for each consumer."""

from torchdelta.tracking.base import Delta

__all__ = ["Delta"]
