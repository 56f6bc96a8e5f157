"""Hidden states are transformers', and have the same bits however they were come by."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from engine.models.comparison import read_expected
from goldens.families.cases import CASES, EXPECTED, FAMILIES, HERE, STATES_EVERY
from numpy.testing import assert_array_equal
from scaffold_cpu import RequestError, SamplingParams
from support.sampling import exactly

PROMPT = list(range(10, 50))
SAMPLED = exactly(30, n=3, seed=1, temperature=0.5, top_k=3, hidden_layers=[2, 0, 1])


def read(llm, tokens, layers, **more):
    return llm.generate(tokens, SamplingParams(max_tokens=0, hidden_layers=layers, **more))


def assert_same_states(result, expected):
    assert_array_equal(result.hidden_states, expected.hidden_states, strict=True)
    for output, other in zip(result.outputs, expected.outputs, strict=True):
        assert output.token_ids == other.token_ids
        assert_array_equal(output.hidden_states, other.hidden_states, strict=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_layer_equals_that_of_transformers(name, load, tmp_path):
    expected = read_expected(EXPECTED, name)
    llm = load(CASES[name].write(tmp_path), quantization="none")

    states = read(llm, expected["ids"].tolist(), range(llm.model_info.num_layers + 1)).hidden_states

    scale = np.abs(expected["states"]).max(axis=(0, 2), keepdims=True)
    np.testing.assert_allclose(
        states[::STATES_EVERY] / scale, expected["states"] / scale, atol=1e-4
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "lfm2", "qwen3_5", "gemma4"])
def test_a_generated_token_has_the_state_of_a_given_one(family, load):
    guessing = load(HERE / family, draft_model=HERE / family)
    other = replace(SAMPLED, hidden_layers=[1], seed=2)
    result, *_ = guessing.generate([PROMPT, PROMPT[5:], PROMPT], [SAMPLED, exactly(9), other])
    plain = load(HERE / family, max_num_tokens=7, max_batch_size=1, enable_speculation=False)

    # A full batch leaves no time for guesses.
    lone = replace(SAMPLED, n=1, max_tokens=70)
    for _ in range(3):
        assert_same_states(guessing.generate(PROMPT, lone), plain.generate(PROMPT, lone))
    assert guessing.stats().accepted_tokens > 0
    assert_same_states(result, plain.generate(PROMPT, SAMPLED))
    for output in result.outputs:
        whole = read(plain, PROMPT + output.token_ids[:-1], SAMPLED.hidden_layers).hidden_states
        assert_array_equal(result.hidden_states, whole[:40], strict=True)
        assert_array_equal(output.hidden_states, whole[39:], strict=True)


def test_the_cache_supplies_what_is_before_logits_from(load, tiny_dir):
    llm = load(tiny_dir)
    whole = read(llm, PROMPT, [1], prompt_logprobs=0)

    for more in ({}, {"prompt_logprobs": 0}, {"return_context_logits": True}):
        last = read(llm, PROMPT, [1], logits_from=-3, **more)
        assert last.cached_tokens >= 32
        assert_array_equal(last.hidden_states, whole.hidden_states[-3:], strict=True)


def test_preemption_repeats_no_state(load, tiny_dir, tiny_llm):
    crowded = load(tiny_dir, kv_cache_bytes=6 * tiny_llm.model_info.kv_page_bytes)
    params = replace(SAMPLED, n=8, max_tokens=90)

    assert_same_states(crowded.generate(PROMPT, params), tiny_llm.generate(PROMPT, params))
    assert crowded.stats().preemptions > 0


@pytest.mark.parametrize("first", [None, -1, 7])
@pytest.mark.parametrize("tokens", [1, 12, 30, 45])
def test_a_sample_that_was_stored_without_states_is_replayed_with_them(
    load, tiny_dir, tiny_llm, tmp_path, tokens, first
):
    stored = load(tiny_dir, sample_store=tmp_path / "store")
    stored.generate(PROMPT, replace(SAMPLED, hidden_layers=None))
    params = replace(SAMPLED, max_tokens=tokens, logits_from=first)

    assert_same_states(stored.generate(PROMPT, params), tiny_llm.generate(PROMPT, params))
    # The step that met the stored limit holds for that limit only.
    assert stored.stats().replayed_tokens == 3 * (tokens if tokens <= 30 else 29)
    with pytest.raises(RequestError, match="holds 9"):
        stored.generate(PROMPT, replace(params, hidden_layers=[9]))


def test_a_stream_and_a_pickle_have_them(tiny_llm):
    params = replace(SAMPLED, n=1)
    stream = tiny_llm.generate_async(PROMPT, params, streaming=True)

    assert [len(each.outputs[0].hidden_states) for each in stream] == list(range(1, 31))
    assert_same_states(pickle.loads(pickle.dumps(stream)), tiny_llm.generate(PROMPT, params))


@pytest.mark.parametrize("layers", [None, []])
def test_asking_for_none_gives_none(tiny_llm, layers):
    result = tiny_llm.generate(PROMPT, exactly(2, hidden_layers=layers))

    assert result.hidden_states is None and result.outputs[0].hidden_states is None


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hidden_layers": [3]}, "holds 3, but the model has 2 layers"),
        ({"hidden_layers": [-1]}, "not negative"),
        ({"hidden_layers": 1}, "a list of layer counts"),
        ({"hidden_layers": [1] * 10_000, "n": 1024}, "hidden_layers, for up to .* tokens"),
    ],
)
def test_what_cannot_be_given_is_refused(tiny_llm, fields, cause):
    with pytest.raises(RequestError, match=cause):
        tiny_llm.generate(PROMPT, SamplingParams(**fields))
