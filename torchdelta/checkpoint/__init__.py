"""Checkpoints that resume exactly."""

from torchdelta.checkpoint.hook import DeltaCheckpointing
from torchdelta.checkpoint.reading import load_state_dict

__all__ = ["DeltaCheckpointing", "load_state_dict"]
