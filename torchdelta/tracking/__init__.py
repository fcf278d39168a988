"""Which rows changed, for each consumer."""

from torchdelta.tracking.base import Delta, ModelDeltaTracker, TrackingMode, UniqueRows
from torchdelta.tracking.delta_tracker import DeltaTracker

__all__ = ["Delta", "DeltaTracker", "ModelDeltaTracker", "TrackingMode", "UniqueRows"]
