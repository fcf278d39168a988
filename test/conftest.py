import gc
import os
from contextlib import suppress

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
# An S3 client must find neither a metadata service nor a real account.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
os.environ |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
torch.set_num_threads(1)
# With more ranks than cores, gloo's threads preempt the holder of a lock and then spin on it.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
pytest.register_assert_rewrite("test.support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Or each full collection spends a second on torch's modules, perhaps inside a short timeout.
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys):
    from test.support.commands import Commands  # Only now, or its asserts would not be rewritten.

    return Commands(capsys)
