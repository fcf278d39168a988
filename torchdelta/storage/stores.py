"""From a user's path or URL to a directory."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from torchdelta.arguments import is_number
from torchdelta.storage.directory import Directory, PathLike, StorageOptions
from torchdelta.storage.local import LocalDirectory
from torchdelta.storage.remote import RemoteDirectory

RETRY_SECONDS = 60.0


def open_directory(
    path: PathLike, storage_options: StorageOptions = None, retry_seconds: float = RETRY_SECONDS
) -> Directory:
    """Touches no store. The options go to fsspec, except for `retry_seconds`."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a directory's path or URL, not {path!r}.")
    if not (url := os.fspath(path)):
        raise ValueError("`path` is empty. Name a directory for the versions.")
    scheme = url.partition(":/")[0]
    if "://" not in url and scheme != url and scheme in fsspec.available_protocols():
        raise ValueError(f"{url} has lost a slash, as a URL does in a Path. Give it as a string.")
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"`storage_options` must be a dict, not {type(storage_options).__name__}.")
    options = dict(storage_options or {})
    seconds = options.pop("retry_seconds", retry_seconds)
    if not (is_number(seconds) and 0 <= seconds < 1e9):
        raise ValueError(f"`retry_seconds` must be a number of seconds, not {seconds!r}.")
    if "://" not in url or scheme in LocalFileSystem.protocol:
        return LocalDirectory(LocalFileSystem._strip_protocol(url))
    if any(layer.endswith("cache") for layer in url.split("::")[:-1]):
        raise ValueError(f"{url} goes through a cache, which would hide new versions. Remove it.")
    return RemoteDirectory(partial(_connect, url, options), float(seconds))


def _connect(url: str, options: dict[str, Any]) -> tuple[fsspec.AbstractFileSystem, str]:
    is_s3 = url.startswith(("s3://", "s3a://"))
    if is_s3:  # The client's own retries would multiply ours, and outlast their deadline.
        config = {"retries": {"total_max_attempts": 1}, **(options.get("config_kwargs") or {})}
        options = {**options, "config_kwargs": config}
    try:
        # A client of our own, since its settings are about to change.
        fs, root = fsspec.core.url_to_fs(url, **{**options, "skip_instance_cache": True})
    except ImportError as error:
        if is_s3:
            raise ImportError(f"{url} needs s3fs: pip install 'torchdelta[s3]'") from error
        raise
    fs.dircache.use_listings_cache = False
    if is_s3:
        fs.retries = 1
    return fs, root
