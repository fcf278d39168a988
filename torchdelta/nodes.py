"""FullSync as a `torchdata.nodes` node. It needs torchdata 0.10 or later."""

from __future__ import annotations

from typing import Any, TypeVar

from torchdelta.pipeline.controller import EpochIterator
from torchdelta.pipeline.stage import Stage

try:
    from torchdata.nodes import BaseNode, Loader
except ImportError as error:
    raise ImportError(
        "torchdelta.nodes needs a torchdata that has nodes: pip install 'torchdata>=0.10'."
    ) from error

__all__ = ["FullSync"]

T = TypeVar("T")


class FullSync(Stage, BaseNode[T]):
    """The last node of a graph, with the arguments and methods of `torchdelta.FullSync`.

    Iterate it directly or through a Loader. It resumes from its source's state, with no replay.

    Examples:
        >>> from torchdata.nodes import IterableWrapper
        >>> from torchdelta.nodes import FullSync
        >>> with FullSync(IterableWrapper(range(3))) as batches:
        ...     list(batches)
        [0, 1, 2]
    """

    def __init__(self, source: BaseNode[T], *args: Any, **kwargs: Any) -> None:
        if not isinstance(source, BaseNode):
            raise TypeError(
                f"`source` must be a node, not {type(source).__name__}. Wrap it in an "
                "IterableWrapper, or use `torchdelta.FullSync`."
            )
        BaseNode.__init__(self)
        self._batches: EpochIterator | None = None
        super().__init__(Loader(source, restart_on_stop_iteration=False), *args, **kwargs)

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        """Starts a pass: from `initial_state`, from a position just restored, or else afresh."""
        super().reset(initial_state)
        self._batches = None
        self._controller.runtime.resume(only_own=True)
        if initial_state is not None:
            self.load_state_dict(initial_state)

    def __iter__(self) -> FullSync[T]:
        if self._batches is not None and self._batches.ended:
            self.reset()  # Or a loop over epochs would silently train in the first alone.
        return self

    def next(self) -> T:
        if self._batches is None:
            self._batches = self._controller.begin(self.source)
        return next(self._batches)

    def get_state(self) -> dict[str, Any]:
        return self.state_dict()
