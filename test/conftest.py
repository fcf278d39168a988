import os

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
torch.set_num_threads(1)
pytest.register_assert_rewrite("test.support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
