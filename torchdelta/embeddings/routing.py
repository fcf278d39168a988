"""Carrying ids to the ranks that own them, rows back, and gradients to the owners again."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torchdelta.arrays import Ints, group_order
from torchdelta.devices import in_use
from torchdelta.embeddings.hashing import split_evenly
from torchdelta.errors import TorchDeltaError, describe, name_ranks

_REFUSED = -1  # In place of a lookup's tag.
_NUMBERS = itertools.count()
_AWAITING_BACKWARD: weakref.WeakKeyDictionary[ShardedRoute, torch.device] = (
    weakref.WeakKeyDictionary()
)


def is_one_of_several_ranks() -> bool:
    """Whether this process's tables are yet to be sharded, even before its group is made."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") != "1"


class Router:
    """A process group, and which of its ranks owns which buckets."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.index, self.size = dist.get_rank(group), dist.get_world_size(group)

    def __deepcopy__(self, _: Any) -> Router:
        return self  # A process group cannot be copied.

    def buckets(self, num_buckets: int) -> range:
        """This rank's buckets. Rank 0 has some, however few there are."""
        edges = self._edges(num_buckets)
        return range(edges[self.index], edges[self.index + 1])

    def owners(self, buckets: Ints, num_buckets: int) -> Ints:
        return buckets * self.size // num_buckets

    def swap(self, tensor: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """One all_to_all, of that many rows to and from each rank."""
        device = torch.device("cpu")
        if "gloo" not in dist.get_backend(self.group):
            bound = (self.group or dist.group.WORLD).bound_device_id  # type: ignore[union-attr]
            device = bound or next(
                iter(in_use()), torch.accelerator.current_accelerator() or device
            )
        result = torch.empty(sum(received), *tensor.shape[1:], dtype=tensor.dtype, device=device)
        dist.all_to_all_single(result, tensor.to(device).contiguous(), received, sent, self.group)
        return result.to(tensor.device)

    def swap_numbers(self, numbers: Any) -> Ints:
        """Sends entry r to rank r, and returns the entry from each."""
        ones = [1] * self.size
        return self.swap(torch.from_numpy(np.asarray(numbers, np.int64)), ones, ones).numpy()

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. Collective."""
        try:
            yield
        except Exception as error:
            self._share_failures(describe(error).encode())
            raise
        if failures := self._share_failures(b""):
            raise TorchDeltaError(failures)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Local unless the block raises. Then the lookup that the others begin next raises too."""
        try:
            yield
        except Exception as error:
            self.announce(np.zeros(self.size, np.int64), _REFUSED, describe(error))
            raise

    def announce(self, sent: Ints, tag: int, failure: str = "") -> tuple[Ints, Ints]:
        """A lookup's first exchange. Returns how many ids each rank will send, and its tag."""
        received, tags = self.swap_numbers(np.stack([sent, np.full_like(sent, tag)], 1)).T
        if (tags == _REFUSED).any():
            failures = self._share_failures(failure.encode())
            if not failure:
                raise TorchDeltaError(failures)
        return received, tags

    def name(self, indexes: Any) -> str:
        ranks = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        return name_ranks(ranks[index] for index in indexes)

    def _edges(self, num_buckets: int) -> list[int]:
        return (num_buckets - split_evenly(num_buckets, self.size)[::-1]).tolist()

    def _share_failures(self, text: bytes) -> str:
        lengths = self.swap_numbers([len(text)] * self.size)
        if not lengths.any():
            return ""
        copies = torch.tensor(list(text) * self.size, dtype=torch.uint8)
        texts = self.swap(copies, [len(text)] * self.size, lengths.tolist()).numpy().tobytes()
        failed = lengths.nonzero()[0]
        return f"{self.name(failed)} failed: {texts[: lengths[failed[0]]].decode()}"


class Route:
    """One lookup of an unsharded table. `ids` are distinct and sorted, with their `counts`.

    A later lookup has a higher `number`.
    """

    def __init__(self, ids: Ints, counts: Ints) -> None:
        self.ids, self.counts, self.number = ids, counts, next(_NUMBERS)

    def expect_backward_on(self, device: torch.device) -> None:
        """Raises if `to_owners` could then run beside another lookup's, on another thread."""

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()

    def to_askers(self, rows: torch.Tensor) -> torch.Tensor:
        return rows

    def to_owners(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class ShardedRoute(Route):
    """The same across ranks: `ids` are those of all ranks that this one owns. All collective."""

    def __init__(self, router: Router, ids: Ints, counts: Ints, owners: Ints, tag: int) -> None:
        self._router = router
        order = group_order(owners, router.size)
        sent = np.bincount(owners, minlength=router.size)
        received, tags = router.announce(sent, tag)
        if (tags != tags[0]).any():
            raise TorchDeltaError(
                f"{router.name((tags != tags[0]).nonzero()[0])} looked up another table than "
                f"{router.name([0])}, or in another mode. Every rank must call the same sharded "
                "tables in the same order, alike in train(), eval() and no_grad()."
            )
        self._sent, self._received = sent.tolist(), received.tolist()
        asked = torch.from_numpy(np.stack([ids[order], counts[order]], 1))
        arrived = router.swap(asked, self._sent, self._received).numpy()
        own, inverse = np.unique(arrived[:, 0], return_inverse=True)
        super().__init__(own, np.bincount(inverse, arrived[:, 1], len(own)).astype(np.int64))
        self._order, self._inverse = torch.from_numpy(order), torch.from_numpy(inverse)

    def expect_backward_on(self, device: torch.device) -> None:
        for route, other in list(_AWAITING_BACKWARD.items()):
            if other != device and route._router.group is self._router.group:
                raise TorchDeltaError(
                    f"Sharded ZCH tables got ids on {other} and on {device}, so ranks could send "
                    "their gradients in different orders. Put the ids of all on one device."
                )
        _AWAITING_BACKWARD[self] = device

    def together(self) -> AbstractContextManager[None]:
        return self._router.together()

    def to_askers(self, rows: torch.Tensor) -> torch.Tensor:
        answers = rows.index_select(0, self._inverse.to(rows.device))
        arrived = self._router.swap(answers, self._received, self._sent)
        return torch.empty_like(arrived).index_copy_(0, self._order.to(rows.device), arrived)

    def to_owners(self, gradient: torch.Tensor) -> torch.Tensor:
        """The mean over ranks, as DDP takes it for the dense part."""
        _AWAITING_BACKWARD.pop(self, None)
        ordered = gradient.index_select(0, self._order.to(gradient.device))
        arrived = self._router.swap(ordered, self._sent, self._received)
        total = arrived.new_zeros(len(self.ids), gradient.shape[1])
        return total.index_add_(0, self._inverse.to(total.device), arrived).div_(self._router.size)
