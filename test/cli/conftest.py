import pytest

from test.support.serving import Commands


@pytest.fixture
def cli(capsys):
    return Commands(capsys)
