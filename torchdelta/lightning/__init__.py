"""Callbacks for a Lightning Trainer. `loop.py` and `state.py` have all use of its private names."""

try:
    import lightning.pytorch  # noqa: F401
except ImportError as error:
    raise ImportError("This needs Lightning: pip install 'torchdelta[lightning]'") from error

from torchdelta.lightning.callbacks import DeltaCheckpoint, DeltaPublisher

__all__ = ["DeltaCheckpoint", "DeltaPublisher"]
