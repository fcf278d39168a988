"""Ways to write to a tensor behind a tracker's back, and a count of the comparisons they cost."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from torchdelta.tracking import row_hashes


def through_data(tensor, row):
    tensor.data[row] += 1


def in_place(tensor, row):
    tensor.detach()[row] += 1


def through_numpy(tensor, row):
    tensor.detach().numpy()[row] += 1


def through_dlpack(tensor, row):
    torch.from_dlpack(tensor.detach())[row] += 1


def through_the_storage(tensor, row):
    other = torch.empty(0, dtype=tensor.dtype)
    other.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape)[row] += 1


def from_another_process(tensor, row):
    tensor.share_memory_()
    if not (child := os.fork()):
        try:
            tensor.detach().numpy()[row] += 1
        finally:
            os._exit(0)
    os.waitpid(child, 0)


EDITS = [through_data, in_place, through_numpy, through_dlpack, through_the_storage]

# Each is made once and kept, so a write through it asks torch for nothing.
VIEWS = {
    "numpy": lambda tensor: tensor.detach().numpy(),
    "dlpack": lambda tensor: np.from_dlpack(tensor.detach() if tensor.requires_grad else tensor),
    "capsule": lambda tensor: torch.from_dlpack(to_dlpack(tensor)),
}


@contextmanager
def scans():
    """A list that gains an entry each time that all rows of a table are hashed."""
    found, real = [], row_hashes._hash_rows

    def counted(tensors, ids):
        found.extend([list(tensors)] if ids is None else [])
        return real(tensors, ids)

    with mock.patch.object(row_hashes, "_hash_rows", counted):
        yield found
