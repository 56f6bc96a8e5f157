import contextlib
import itertools

import pytest
from scaffold_cpu import LLM
from support.checkpoints import tiny_config, write_checkpoint
from support.waiting import wait_until_idle


@pytest.fixture
def load():
    """`LLM(...)`, shut down when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(LLM(model, **options))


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
