"""Refusing a trainer that would ask for a batch before it has trained on the last."""

from __future__ import annotations

import sys
import traceback

from torchdelta.errors import TorchDeltaError

_PASSING_ON = ("torchdelta.pipeline", "torchdelta.dataloader2", "torch.utils.data", "tqdm")
_LIGHTNING = "Give it the loader itself, and the callbacks of `torchdelta.lightning`."
_CURES = {
    "lightning.pytorch": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "accelerate.data_loader": "Prepare the loader first: `FullSync(accelerator.prepare(loader))`.",
    "torchrec.distributed": "Pass `auto_boundary=False`, and use `torchdelta.torchrec.progress`.",
    "transformers.trainer": "Pass `auto_boundary=False`, and call `step_done()` for each batch.",
}


def refuse_trainers_that_pull_ahead() -> None:
    """Looks at who is asking for a batch. Skipping one looks the same from inside the stage."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    caller = next((name for name in modules if not name.startswith(_PASSING_ON)), "")
    for library, cure in _CURES.items():
        if caller.startswith(library):
            raise TorchDeltaError(
                f"{library} keeps its own count of batches and may pull them ahead, so a "
                f"checkpoint would count one that is not trained. {cure}"
            )
