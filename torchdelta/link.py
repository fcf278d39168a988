"""Messages between two processes, on a gloo connection of their own.

When a socket breaks, gloo wakes only the transfers that have not begun. One that has begun waits
out its deadline. So a link waits for nothing but the arrival of a few bytes, which come whole or
not at all: a message's first frame, the mark after a long message, and the receipt for one.
"""

from __future__ import annotations

import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

LEAST_WAIT = 0.005  # Past the deadline, this is still spent on a link that is silent.

_FRAME_BYTES = 512
_LEAST_WAIT_FOR_REST = 0.5
_MESSAGE, _RECEIPT, _UNUSED = range(3)  # Gloo's tags. Transfers with one tag keep their order.


class Link:
    """The two sides take turns to send. A missed deadline breaks the link for good."""

    def __init__(self, store: dist.Store, side: int, timeout: float) -> None:
        self._other = 1 - side
        self._gloo: Any = dist.ProcessGroupGloo(store, side, 2, timedelta(seconds=timeout))
        self._inbox = bytearray(_FRAME_BYTES)
        # Gloo needs a send's buffer until it is out. A turn has at most a receipt and a frame.
        self._unawaited: deque[Any] = deque(maxlen=2)
        self._listen()
        # Gloo leaves its keys in the store. They can go once both sides are known to be through.
        self.send(b"", time.monotonic() + timeout)
        self.receive(time.monotonic() + timeout)
        with suppress(RuntimeError):
            store.delete_key(f"0/{side}")

    def send(self, message: bytes, deadline: float) -> None:
        whole = bytearray(len(message).to_bytes(8, "little") + message).ljust(_FRAME_BYTES)
        if len(whole) == _FRAME_BYTES:
            self._unawaited.append(self._post("send", whole))  # Its receive is posted already.
            return
        receipt = self._post("recv", bytearray(1), _RECEIPT)
        parts = whole[:_FRAME_BYTES], whole[_FRAME_BYTES:], bytearray(1)
        sends = [self._post("send", part) for part in parts]
        _await([receipt, *sends], deadline)

    def receive(self, deadline: float) -> bytes:
        _await([self._arrival or self._post("recv", self._inbox)], deadline)
        size = int.from_bytes(self._inbox[:8], "little")
        message = self._inbox[8 : 8 + size]
        if len(message) < size:
            rest = bytearray(size - len(message))
            body, mark = self._post("recv", rest), self._post("recv", bytearray(1))
            _await([mark, body], max(deadline, time.monotonic() + _LEAST_WAIT_FOR_REST))
            message += rest
            with suppress(RuntimeError):  # The message is whole, whatever became of its sender.
                self._unawaited.append(self._post("send", bytearray(1), _RECEIPT))
        self._listen()
        return bytes(message)

    def close(self) -> None:
        # Gloo has no abort, but a receive that times out closes the socket and wakes all waiters.
        with suppress(RuntimeError):
            self._post("recv", bytearray(1), _UNUSED).wait(timedelta(milliseconds=1))
        self._gloo = self._arrival = None
        self._unawaited.clear()

    def _listen(self) -> None:
        # With a receive always posted, the other side can send while we are busy.
        self._arrival = None
        with suppress(RuntimeError):
            self._arrival = self._post("recv", self._inbox)

    def _post(self, operation: str, buffer: bytearray, tag: int = _MESSAGE) -> Any:
        gloo = self._gloo
        if gloo is None:
            raise RuntimeError("the link is closed")
        tensor = torch.frombuffer(buffer, dtype=torch.uint8)
        return getattr(gloo, operation)([tensor], self._other, tag)


def _await(transfers: list[Any], deadline: float) -> None:
    """Only the first can take time: it ends after the others."""
    for transfer in transfers:
        transfer.wait(timedelta(seconds=max(deadline - time.monotonic(), LEAST_WAIT)))
