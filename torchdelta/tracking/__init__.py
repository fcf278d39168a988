"""Which rows changed, for each consumer."""

from torchdelta.tracking.base import Delta, ModelDeltaTracker, TrackingMode, UniqueRows
from torchdelta.tracking.delta_tracker import DeltaTracker
from torchdelta.tracking.raw_id_tracker import RawIdTracker

__all__ = [
    "Delta",
    "DeltaTracker",
    "ModelDeltaTracker",
    "RawIdTracker",
    "TrackingMode",
    "UniqueRows",
]
