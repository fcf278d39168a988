"""The serving side."""

from __future__ import annotations

import logging

from torch import nn

from torchdelta.capture.loading import ModelLoad, is_of_model
from torchdelta.errors import CheckpointError, Misfit
from torchdelta.storage.chain import Chain
from torchdelta.storage.directory import PathLike
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest

logger = logging.getLogger("torchdelta")


class Subscriber:
    """Keeps `model` equal to the newest version under `path`, which need not exist yet.

    `error` says why the newest version is not the one served, and is otherwise None.
    """

    def __init__(self, path: PathLike, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be an nn.Module, not {type(model).__name__}.")
        self.error: CheckpointError | None = None
        self._log, self._model = VersionLog(path), model
        self._served: Manifest | None = None

    @property
    def step(self) -> int | None:
        """The step being served, or None before the first."""
        return self._served.step if self._served else None

    def poll(self) -> int | None:
        """Catches up, in place, and returns `step`. Local and blocking; it needs no process group.

        A damaged version is logged and not applied. One of another model raises CheckpointError.
        """
        try:
            if (number := next(self._log.newest_first(), None)) is not None:
                self._apply(self._log.manifest(number))
            self.error = None
        except Misfit:
            raise
        except CheckpointError as error:
            if str(error) != str(self.error):
                logger.warning("Still serving step %s: %s", self.step, error)
            self.error = error
        return self.step

    def _apply(self, manifest: Manifest) -> None:
        since = self._served.id if self._served else None
        if manifest.id != since:
            chain = Chain(self._log, manifest, wanted=is_of_model, since=since)
            load = ModelLoad(chain, self._model)
            self._served = None  # Were this interrupted, the next poll must start from a base.
            chain.fill(load.targets)
            load.finish()
            self._served = manifest
