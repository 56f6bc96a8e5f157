import pytest
from support.serving import serving


@pytest.fixture(scope="session")
def server(model_dir):
    """The real model, with default options."""
    with serving(model_dir) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture(scope="session")
def tiny_server(tiny_dir):
    """The random model, with a key and low limits."""
    limits = ("--max-body-bytes", "64K", "--max-n", "8", "--max-queue", "12")
    with serving(tiny_dir, "--api-key", "secret", *limits) as server:
        yield server


def pytest_configure(config):
    # The official client marks the whole completions route in this way.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")
