"""The version log: numbered, immutable versions on any fsspec file system."""
