"""Fixtures for the whole suite. The real model is loaded once and shared."""

import os
import signal

import pytest
from scaffold_cpu import LLM, _hub
from scaffold_cpu._model_files import Parts
from support.checkpoints import write_checkpoint

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A background job ignores Ctrl-C, which the processes that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def model_id():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def model_dir(model_id):
    """The real model's folder, as a `Path`. It is downloaded on first use."""
    return _hub.locate(model_id, None, Parts.WEIGHTS | Parts.TOKENIZER).path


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
