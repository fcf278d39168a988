"""The version log: numbered, immutable versions on any fsspec file system."""

from torchdelta.storage.log import Version, list_versions
from torchdelta.storage.plan_store import PlanStore

__all__ = ["PlanStore", "Version", "list_versions"]
