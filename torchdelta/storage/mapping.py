"""A safetensors file's tensors, mapped, so that they take no memory of their own."""

from __future__ import annotations

import errno
import json
import os
import tempfile
from collections.abc import Callable

import safetensors
import torch
import xxhash

from torchdelta.errors import Unreachable, describe
from torchdelta.storage.parallel import in_parallel
from torchdelta.storage.tensors import DTYPE_CODES, checked_spec

PART_BYTES = 8 << 20  # Of a file that travels. S3 takes parts of 5 MiB to 5 GiB.
PARTS_AT_ONCE = 4

_HASHED_AT_ONCE = 512 << 10
_DTYPES_BY_CODE = {code: dtype for dtype, code in DTYPE_CODES.items()}


def map_tensors(path: str, checksum: str | None) -> dict[str, torch.Tensor]:
    """Raises ValueError on damage. The library's loader would page in part of every tensor."""
    size = os.path.getsize(path)
    try:
        content = torch.from_file(path, shared=False, size=size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        os.stat(path)  # If it is still there, the limit is ours, and the file may be whole.
        raise OSError(errno.ENOMEM, str(error).partition("\n")[0]) from error
    if checksum is not None and checksum != _checksum(path):
        raise ValueError("its checksum does not match")
    try:
        # The library checks the header.
        with safetensors.safe_open(path, "numpy"), open(path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = content[file.tell() :]
        header.pop("__metadata__", None)
        return {name: _view(data, **entry) for name, entry in header.items()}
    except (safetensors.SafetensorError, RuntimeError, TypeError, LookupError) as error:
        raise ValueError(describe(error).partition("\n")[0]) from error


def map_copy(
    where: str, nbytes: int, checksum: str | None, read: Callable[[int, int], bytes]
) -> dict[str, torch.Tensor]:
    """The same for a file that cannot be mapped, of which `read` gives a range of bytes."""
    with tempfile.NamedTemporaryFile() as copy:

        def fetch(start: int) -> None:
            part = read(start, min(start + PART_BYTES, nbytes))
            try:
                with open(copy.name, "r+b") as file:
                    file.seek(start)
                    file.write(part)
            except OSError as error:
                raise Unreachable(
                    f"cannot keep {where} in {tempfile.gettempdir()} ({describe(error)}). Set "
                    "TMPDIR to a disk with room for the model."
                ) from error

        in_parallel(fetch, range(0, nbytes, PART_BYTES), PARTS_AT_ONCE)
        return map_tensors(copy.name, checksum)


def _checksum(path: str) -> str:
    # Read, not mapped: then a bad sector is an error, where a mapping would kill the process.
    digest, block = xxhash.xxh3_64(), memoryview(bytearray(_HASHED_AT_ONCE))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


def _view(
    data: torch.Tensor, dtype: str, shape: list[int], data_offsets: list[int]
) -> torch.Tensor:
    spec = checked_spec(_DTYPES_BY_CODE[dtype], tuple(shape))
    return data[slice(*data_offsets)].view(spec.dtype).view(spec.shape)
