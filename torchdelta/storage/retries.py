"""Trying a remote store again, for as long as its trouble may pass."""

from __future__ import annotations

import errno
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from torchdelta import interrupts
from torchdelta.errors import Unreachable, describe

logger = logging.getLogger("torchdelta")

T = TypeVar("T")

_FIRST_NAP, _LONGEST_NAP = 0.05, 5.0
_JITTER = random.SystemRandom()  # The global generator is the trainer's.

_PASSING_ERRNOS = {
    getattr(errno, name, errno.EIO)
    for name in ("EIO", "EREMOTEIO", "EBUSY", "EAGAIN", "ENETDOWN", "ENETUNREACH", "EHOSTUNREACH")
}
# By name, since each store's client has classes of its own.
_PASSING_KINDS = ("Connection", "Timeout", "HTTPClient", "IncompleteRead", "Payload", "gaierror")
_PASSING_STATUSES = {408, 409, 429, 500, *range(502, 600)}
_PASSING_CODES = ("Throttl", "SlowDown", "RequestTimeout")  # Some come with status 400.


def retry(work: Callable[[], T], what: str, seconds: float) -> T:
    """Raises Unreachable if `work` still fails after `seconds`, and any lasting error at once."""
    began, nap = time.monotonic(), _FIRST_NAP
    while True:
        try:
            return work()
        except Exception as error:
            if not may_pass(error):
                raise
            if (left := began + seconds - time.monotonic()) <= 0:
                raise Unreachable(
                    f"cannot {what}, after trying for {seconds:g} s ({describe(error)}). Check the "
                    "store, or raise `retry_seconds` in `storage_options`."
                ) from error
            logger.info("Trying again to %s, after %s", what, describe(error))
        interrupts.wait(time.sleep, min(nap * _JITTER.uniform(0.5, 1), left))
        nap = min(2 * nap, _LONGEST_NAP)


def may_pass(error: BaseException) -> bool:
    # If the answer to an upload's last request is lost, s3fs aborts what has been completed.
    if "NoSuchUpload" in str(error.__cause__):
        return True
    if isinstance(error, FileNotFoundError | FileExistsError | PermissionError):
        return False
    if status := _http_status(error) or _http_status(error.__cause__):
        return status in _PASSING_STATUSES or any(
            c in f"{error}{error.__cause__}" for c in _PASSING_CODES
        )
    if any(word in kind.__name__ for kind in type(error).__mro__ for word in _PASSING_KINDS):
        return True
    return isinstance(error, OSError) and error.errno in _PASSING_ERRNOS


def _http_status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int) and status >= 400), None)
