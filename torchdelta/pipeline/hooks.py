"""What runs between steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchdelta.pipeline.stage import Stage


@dataclass(frozen=True)
class Boundary:
    """The moment after `step`, counted from 1 over all epochs, and before the next."""

    step: int
    epoch: int
    end_of_epoch: bool = False


class Hook(ABC):
    """Work at boundaries. It runs on the training thread of every rank, with the clocks stopped.

    If it raises on one rank, the others get PeerFailedError before any goes on.
    """

    predictable = False
    """Whether `due` answers alike on all ranks. If not, they vote at each boundary."""

    catches_up = False
    """Whether a run that resumes from an epoch's end offers it that boundary, even if it had it."""

    def attach(self, stage: Stage) -> None:  # noqa: B027
        """Called once, when the stage is built."""

    def due(self, boundary: Boundary) -> bool:
        """Whether to run. If any rank says yes, the hook runs on all."""
        return True

    @abstractmethod
    def __call__(self, boundary: Boundary) -> None:
        """Does the work."""

    def source_failed(self, boundary: Boundary) -> None:  # noqa: B027
        """Called on all ranks when one's source has raised, before the loop gets the error."""

    def close(self) -> None:  # noqa: B027
        """Called once, when the stage shuts down."""


class _Adapted(Hook):
    """A plain callable, or an object that has some of a hook's methods."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self.predictable = getattr(target, "predictable", not hasattr(target, "due"))
        for member in ("catches_up", "attach", "due", "source_failed", "close"):
            if hasattr(target, member):
                setattr(self, member, getattr(target, member))

    def __call__(self, boundary: Boundary) -> None:
        self._target(boundary)


def named_hooks(hooks: Any) -> dict[str, Hook]:
    """The hooks in order, under the names that errors and `stats()` use."""
    if callable(hooks) or not hasattr(hooks, "__iter__"):
        raise TypeError("`hooks` must be a list, such as `hooks=[checkpoints]`.")
    named: dict[str, Hook] = {}
    for hook in hooks:
        if not callable(hook) or isinstance(hook, type):
            raise TypeError(f"A hook must be a Hook or a function of a Boundary, not {hook!r}.")
        name = getattr(hook, "__name__", type(hook).__name__)
        name = f"{name}#{len(named)}" if name in named else name
        named[name] = hook if isinstance(hook, Hook) else _Adapted(hook)
    return named
