"""Fixtures for the whole suite. The real model is loaded once and shared."""

import contextlib
import itertools
import os
import signal
import tempfile

import pytest
from scaffold_cpu import LLM
from scaffold_cpu.engine.store.database import CACHE_VARIABLE
from scaffold_cpu.hub.files import Needed
from scaffold_cpu.hub.location import locate
from support.checkpoints import tiny_config, write_checkpoint
from support.engines import tapped_llm
from support.waiting import wait_until_idle

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A background job ignores Ctrl-C, which the processes that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _cache_of_the_run(tmp_path_factory):
    """Nothing touches the user's sample store: no shared fixture, and no child process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _cache_of_the_test(_cache_of_the_run):
    """No test replays the samples of another."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, folder)
        yield


@pytest.fixture(scope="session")
def model_id():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def model_dir(model_id):
    """The real model's folder, as a `Path`. It is downloaded on first use."""
    return locate(model_id, None, Needed.WEIGHTS | Needed.TOKENIZER).path


@pytest.fixture(scope="session")
def llm(model_dir):
    """The real model with default options. Tests must not shut it down or leave work running."""
    with LLM(model_dir) as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny_dir(tmp_path_factory):
    """A random checkpoint that loads in milliseconds: see `support.checkpoints`."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_llm(tiny_dir):
    """The random checkpoint, shared in the same way as `llm`."""
    with LLM(tiny_dir) as llm:
        yield llm


@pytest.fixture
def load():
    """`LLM(...)`, shut down when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(LLM(model, **options))


@pytest.fixture
def load_tapped():
    """`tapped_llm(...)`, shut down when the test ends."""
    with contextlib.ExitStack() as stack:

        def load(model, **options):
            llm, tap = tapped_llm(model, **options)
            return stack.enter_context(llm), tap

        yield load


@pytest.fixture
def checkpoint(tmp_path):
    """`write_checkpoint(...)` into a new folder."""
    numbers = itertools.count()
    return lambda **options: write_checkpoint(tmp_path / f"model{next(numbers)}", **options)


@pytest.fixture(scope="session")
def long_dir(tmp_path_factory):
    """A tiny model whose context is so long that no request fills it during a test."""
    config = tiny_config(max_position_embeddings=131_072)
    return write_checkpoint(tmp_path_factory.mktemp("long"), config=config)


@pytest.fixture
def long_llm(load, long_dir):
    """That model, which the test must leave with no request running and no page held."""
    llm = load(long_dir)
    yield llm
    wait_until_idle(llm)
