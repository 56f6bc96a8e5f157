"""The engine follows a sample's thinking, and can carry a sample on."""

import pytest
from scaffold_cpu import GuidedDecodingParams, RequestError, SamplingParams, _native, records
from scaffold_cpu.records.sampling_params import engine_fields
from scaffold_cpu.text.thinking import THINK, thinking_rule
from support.sampling import exactly
from support.thinking import MUSINGS, REPLY, write_thinking_model


@pytest.fixture(params=[False, True], ids=["plain markers", "special markers"])
def thinker(request, load, tmp_path):
    return load(write_thinking_model(tmp_path, special_markers=request.param))


def writes(llm, text, prompt="Q\n", **fields):
    guide = GuidedDecodingParams(choice=[text])
    return llm.generate(prompt, SamplingParams(guided_decoding=guide, **fields)).outputs[0]


@pytest.mark.parametrize(("budget", "musings"), [(0, 0), (1, 0), (3, 2)])
def test_the_budget_closes_the_thinking_and_the_model_answers(thinker, budget, musings):
    output = thinker.generate("Q:", SamplingParams(max_thinking_tokens=budget)).outputs[0]

    assert output.text == "".join(["<think>", *MUSINGS[:musings], THINK.closing, *REPLY])
    assert output.finish_reason == "stop"


def test_the_budget_counts_from_a_prompt_that_left_the_thinking_open(thinker):
    output = thinker.generate("<think>", SamplingParams(max_thinking_tokens=1)).outputs[0]

    assert output.text == "".join([MUSINGS[0], THINK.closing, *REPLY])


def test_max_tokens_covers_the_thinking_and_the_reply(thinker):
    output = thinker.generate("Q:", SamplingParams(max_thinking_tokens=3, max_tokens=7)).outputs[0]

    assert (output.finish_reason, len(output.token_ids)) == ("length", 7)


def test_a_budget_changes_nothing_until_it_is_reached(tiny_llm):
    def sample(prompt, **fields):
        return tiny_llm.generate(prompt, exactly(40, seed=1, temperature=1.0, **fields)).outputs[0]

    assert sample("No thought", max_thinking_tokens=0) == sample("No thought")
    closed, free = sample("<think>", max_thinking_tokens=20), sample("<think>")
    assert closed.logprobs[:20] == free.logprobs[:20]
    assert THINK.closing in closed.text


def test_a_guide_delays_the_closing_until_it_allows_one(tiny_llm):
    guide = GuidedDecodingParams(regex="a{5,99}</think>done")
    params = SamplingParams(guided_decoding=guide, max_thinking_tokens=2, logit_bias={100: 50})

    assert tiny_llm.generate("<think>", params).outputs[0].text == "aaaaa</think>done"


@pytest.mark.parametrize(
    ("stop", "in_thinking", "expected"),
    [
        ("Q:", False, "<think>a Q:\n\nb</think>\n\nc\n\nd "),
        ("\n\n", False, "<think>a Q:\n\nb</think>\n\nc"),
        ("</think>", False, "<think>a Q:\n\nb"),
        ("Q:", True, "<think>a "),
        ("Q:", None, "<think>a "),
    ],
)
def test_stop_strings_can_be_kept_to_the_reply(tiny_llm, stop, in_thinking, expected):
    text = "<think>a Q:\n\nb</think>\n\nc\n\nd Q: e"

    assert writes(tiny_llm, text, stop=stop, stop_in_thinking=in_thinking).text == expected


@pytest.mark.parametrize(("name", "value"), [("max_thinking_tokens", -1), ("stop_in_thinking", 1)])
def test_a_bad_value_is_named(tiny_llm, name, value):
    with pytest.raises(RequestError, match=name):
        tiny_llm.generate("a", SamplingParams(**{name: value}))


@pytest.mark.parametrize(
    "fields",
    [
        {"frequency_penalty": 0.5, "stop": ["never"], "max_thinking_tokens": 6},
        {"guided_decoding": GuidedDecodingParams(regex="[a-c]{9}é{20}"), "stop": ["ééx"]},
    ],
)
def test_a_sample_resumes_from_any_of_its_tokens(tiny_dir, tiny_llm, fields):
    engine, prompt = (
        _native.Engine(str(tiny_dir), {}, records),
        tiny_llm.tokenizer.encode("<think>"),
    )
    params = exactly(24, seed=3, temperature=1.0, **fields)
    thinking = thinking_rule(tiny_llm.tokenizer, prompt, params, len(prompt))

    def steps(**more):
        engine.submit([_native.Request(prompt, thinking=thinking, **engine_fields(params) | more)])
        found = []
        while sum(step.is_final for step in found) < more.get("n", 1):
            found += engine.pull_tokens(None)
        last = [step for step in found if step.index == more.get("n", 1) - 1]
        return [(step.token_id, step.log_prob, step.text) for step in last]

    whole = steps(n=3)
    for cut in range(len(whole)):
        given = [token for token, _, _ in whole[:cut]]
        assert steps(sample_index=2, resume=given) == whole[cut:]
        if cut:
            shorter = "".join(text for _, _, text in steps(sample_index=2, max_tokens=cut))
            ((_, _, held),) = steps(sample_index=2, resume=given, max_tokens=cut)
            assert "".join(text for _, _, text in whole[:cut]) + held == shorter
    engine.shutdown()
