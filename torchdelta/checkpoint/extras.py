"""The user's other objects that have a state: a scheduler, a scaler."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from torchdelta.errors import CheckpointError, describe
from torchdelta.snapshot.modules import live_state_dict
from torchdelta.storage import tagged

logger = logging.getLogger("torchdelta")


class Extras:
    def __init__(self, objects: Mapping[str, Any] | None) -> None:
        objects = {} if objects is None else objects
        if not isinstance(objects, Mapping) or not all(type(name) is str for name in objects):
            raise TypeError('`extra` must be a dict by name, such as `{"scheduler": scheduler}`.')
        for name, extra in objects.items():
            if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
                raise TypeError(
                    f"extra[{name!r}] needs `state_dict` and `load_state_dict`, which "
                    f"{type(extra).__name__} lacks."
                )
        self.objects = dict(objects)
        tagged.encode(self.state(), lambda _: "", "extra")  # Now, not an hour into the run.

    def state(self) -> dict[str, Any]:
        return {name: _state_of(extra) for name, extra in self.objects.items()}

    @contextmanager
    def loading(self, states: Mapping[str, Any]) -> Iterator[None]:
        """Loads the states, and undoes that if one is refused or the block raises."""
        if unused := sorted(states.keys() - self.objects.keys()):
            logger.warning("The checkpoint has %s, which `extra` lacks. It is left out.", unused)
        earlier = {}
        try:
            for name, extra in self.objects.items():
                earlier[name] = copy.deepcopy(extra.state_dict())
                try:
                    extra.load_state_dict(states[name])
                except Exception as error:
                    raise CheckpointError(
                        f"extra[{name!r}] refused its saved state ({describe(error)}). Nothing was "
                        "changed. Build it as it was, or leave it out of `extra`."
                    ) from error
            yield
        except BaseException:
            for name, state in earlier.items():
                self.objects[name].load_state_dict(state)
            raise


def _state_of(extra: Any) -> Any:
    # A module's very tensors can be copied behind training, and views of them cannot.
    return live_state_dict(extra) if isinstance(extra, nn.Module) else extra.state_dict()
