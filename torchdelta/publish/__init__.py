"""Keeping serving replicas fresh."""

from torchdelta.publish.hook import DeltaPublish
from torchdelta.publish.subscriber import Subscriber

__all__ = ["DeltaPublish", "Subscriber"]
