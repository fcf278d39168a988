"""All that needs TorchRec. The trackers load what they need of it by themselves."""

from importlib.util import find_spec

if not all(map(find_spec, ("torchrec", "fbgemm_gpu"))):
    raise ImportError(
        "torchdelta.torchrec needs TorchRec and fbgemm: pip install 'torchdelta[torchrec]'. With "
        "no CUDA, follow docs/torchrec.md instead."
    )

from torchdelta.torchrec.cpu_reset import supply_cpu_reset
from torchdelta.torchrec.pipelines import progress
from torchdelta.torchrec.planning import plan
from torchdelta.torchrec.recorded_plans import recorded_plan
from torchdelta.torchrec.trec_tracker import TrecTracker

__all__ = [
    "TrecTracker",
    "plan",
    "progress",
    "recorded_plan",
]

supply_cpu_reset()
