"""Ctrl-C at a chosen moment."""

import signal
import sys
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def ctrl_c_at(moment):
    """Sends SIGINT at that one of the points where Python looks for signals, and catches it.

    It gives an object with the `moments` that have passed, and whether it was `caught`.
    """
    outcome = SimpleNamespace(moments=0, caught=False)

    def count(frame, event, _):
        if sys.version_info < (3, 11) and event == "call" and frame.f_lasti >= 0:
            return  # A profiler's error would end that generator without running its `finally`.
        # Python prints an exception in a finalizer, and drops it.
        if event in ("call", "c_return") and not (_is_ours(frame) or _is_finalizing(frame)):
            outcome.moments += 1
            if outcome.moments == moment:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        try:
            sys.setprofile(count)
            yield outcome
        finally:
            sys.setprofile(None)
    except KeyboardInterrupt:
        outcome.caught = True
    finally:
        signal.signal(signal.SIGINT, earlier)


def _is_ours(frame):
    """Whether it only enters or leaves the block."""
    is_contextlibs = "contextlib" in frame.f_code.co_filename
    generator = getattr(frame.f_locals.get("self"), "gen", None) if is_contextlibs else None
    return (generator.gi_code if generator else frame.f_code).co_filename == __file__


def _is_finalizing(frame):
    while frame is not None:
        code = frame.f_code
        if code.co_name == "__del__" or "weakref" in code.co_filename:
            return True
        frame = frame.f_back
    return False
