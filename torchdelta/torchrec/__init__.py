"""All that needs TorchRec."""

from importlib.util import find_spec

if find_spec("torchrec") is None:
    raise ImportError("torchdelta.torchrec needs TorchRec: pip install 'torchdelta[torchrec]'")

from torchdelta.torchrec.plan_json import plan_from_json, plan_to_json
from torchdelta.torchrec.planning import plan, stored_name

__all__ = ["plan", "plan_from_json", "plan_to_json", "stored_name"]
