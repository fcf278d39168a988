"""Data that draws random numbers as it is loaded."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from test.support.models import ROWS
from test.support.resume import Ratings


class Negatives(Ratings):
    def __getitem__(self, index):
        item = torch.stack([torch.tensor(index * 31 % ROWS), torch.randint(ROWS, ())])
        return {"user": index, "item": item, "label": float(index % 2)}


class Stream(IterableDataset):
    def __init__(self, size):
        self.samples = Negatives(size)

    def __iter__(self):
        return map(self.samples.__getitem__, torch.randperm(self.samples.size).tolist())


def act_as_launched():
    """Tells a framework of the process group that the test has made, if any."""
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}
        os.environ |= {"LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
