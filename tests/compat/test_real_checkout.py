"""Runs when TRTLLM_SOURCE names a clone of TensorRT-LLM, and needs the compat extra."""

import os

import pytest
from scaffold_cpu import SamplingParams

CHECKOUT = os.environ.get("TRTLLM_SOURCE")

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not CHECKOUT, reason="TRTLLM_SOURCE is unset")]


@pytest.fixture
def run_upstream(run, model_dir):
    checkout = os.path.abspath(CHECKOUT)
    return lambda *command: run(
        "--trtllm", checkout, "--model", model_dir, "--max-tokens", 8, *command
    )


def test_upstreams_worker_and_runtime_give_our_greedy_text(run_upstream, miniature, llm):
    prompt = "The capital of France is"
    process = run_upstream(miniature / "examples/generate.py", prompt)
    expected = llm.generate(prompt, SamplingParams(max_tokens=8)).outputs[0].token_ids
    assert str(expected) in process.stdout


def test_upstreams_own_example_runs(run_upstream):
    example = os.path.abspath(f"{CHECKOUT}/examples/scaffolding/run_basic_generation.py")
    process = run_upstream(example, "--model_dir", "DeepSeek-R1/DeepSeek-R1-Distill-Qwen-7B")
    assert "using max_tokens=8 instead of" in process.stderr
    # Upstream prints a request's exception and carries on.
    assert "Traceback" not in process.stderr


def test_the_contrib_example_runs_under_upstreams_runtime(run_upstream, contrib_example):
    process = run_upstream(contrib_example)
    assert process.stdout.strip() not in ("", "None")
    assert "Traceback" not in process.stderr
