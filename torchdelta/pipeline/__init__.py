"""The stage: prefetch, agreement between ranks, pause, and the position in the data."""

from torchdelta.pipeline.hooks import Boundary, Hook
from torchdelta.pipeline.stage import FullSync, Stage, controller_of

__all__ = ["Boundary", "FullSync", "Hook", "Stage", "controller_of"]
