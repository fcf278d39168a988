"""Looking at a log's files, and harming them."""

import itertools
import shutil
from unittest import mock

import torchdelta as td
from torchdelta.errors import Unreachable
from torchdelta.storage.log import VersionLog


def steps(path, options=None):
    return [version.step for version in td.list_versions(path, storage_options=options)]


def kinds(path):
    return [version.kind for version in td.list_versions(path)]


def folder(path, number):
    return path / f"{number:010d}"


def deliver(source, path, *numbers):
    """Copies versions into another log, each all at once."""
    path.mkdir(exist_ok=True)
    for number in numbers:
        shutil.copytree(folder(source, number), path / "arriving")
        (path / "arriving").rename(folder(path, number))


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def file_of(path, number, label):
    """With "manifest" the root, and with "-manifest" the rank's own."""
    (file,) = folder(path, number).glob("manifest.json" if label == "manifest" else f"*{label}*")
    return file


def files_of(path, manifest, options=None):
    """Those of its base first, if it has one."""
    log = VersionLog(path, options)
    return log.files(manifest, manifest.base_parts or ()) + log.files(manifest, manifest.parts)


def flip_bit(file, at=-5):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


def outage_at(number):
    """A `VersionLog.manifest` that finds the store down once, at a read of that version."""
    real, reads = VersionLog.manifest, itertools.count()

    def manifest(log, wanted):
        if wanted == number and next(reads) == 0:
            raise Unreachable("the store is down.")
        return real(log, wanted)

    return mock.patch.object(VersionLog, "manifest", manifest)
