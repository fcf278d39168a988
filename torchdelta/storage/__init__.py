"""The version log: numbered, immutable versions on any fsspec file system."""

from torchdelta.storage.log import Version, list_versions

__all__ = ["Version", "list_versions"]
