import pytest


@pytest.fixture
def store(tmp_path):
    return tmp_path / "new földer #1 at 100%25" / "samples.sqlite"
