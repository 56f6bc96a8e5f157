"""`/v1/completions` and the small routes, through the official client."""

import json

import openai
import pytest
from scaffold_cpu import SamplingParams
from support.checkpoints import write_checkpoint
from support.serving import MODEL, serving
from support.vocabularies import sentencepiece

PROMPT = "The capital of France is"


def complete(client, prompt=PROMPT, **options):
    defaults = {"max_tokens": 4, "temperature": 0}
    return client.completions.create(model=MODEL, prompt=prompt, **defaults | options)


def test_a_completion_is_what_the_python_api_gives(client, llm):
    expected = llm.generate(PROMPT, SamplingParams(max_tokens=4))

    reply = complete(client)

    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (expected.outputs[0].text, "length")
    assert choice.token_ids == expected.outputs[0].token_ids
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (5, 9)


def test_choices_are_numbered_by_prompt_then_sample_and_ids_equal_text(client, llm):
    prompts = [PROMPT, "One, two,"]
    results = llm.generate(prompts, SamplingParams(max_tokens=4, n=2, temperature=1, seed=1))
    options = {"n": 2, "temperature": 1, "seed": 1}

    for form in (prompts, [result.prompt_token_ids for result in results]):
        choices = complete(client, form, **options).choices
        assert [c.index for c in choices] == [0, 1, 2, 3]
        assert [c.text for c in choices] == [o.text for r in results for o in r.outputs]
    assert complete(client, results[0].prompt_token_ids, **options).choices == choices[:2]


def test_stop_may_be_one_string(client):
    choice = complete(client, "1, 2, 3, 4,", stop=" 6", max_tokens=12).choices[0]

    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 5,", "stop", " 6")


def test_null_options_are_as_good_as_none(client):
    names = "best_of echo frequency_penalty logit_bias logprobs n seed stop stream suffix top_p"
    nulls = dict.fromkeys([*names.split(), "stream_options"])

    assert complete(client, **nulls).choices == complete(client).choices


def test_the_defaults_are_openais(tiny_server):
    options = {"model": MODEL, "prompt": "Hi", "n": 2, "extra_body": {"ignore_eos": True}}

    first, second = tiny_server.client.completions.create(seed=-1, **options).choices

    assert len(first.token_ids) == 16
    assert first.token_ids != second.token_ids


def test_a_null_token_limit_means_the_rest_of_the_context(tiny_server):
    guide = {"guided_decoding": {"regex": "a{40}"}}

    reply = complete(tiny_server.client, max_tokens=None, extra_body=guide)

    assert reply.choices[0].text == "a" * 40


def test_logit_bias_takes_ids_as_strings(client):
    assert complete(client, logit_bias={"1000": 100}).choices[0].token_ids == [1000] * 4


def test_usage_counts_cached_tokens(client):
    prompt = list(range(2000, 2080))

    cold, warm = (complete(client, prompt, max_tokens=1).usage for _ in range(2))

    assert cold.prompt_tokens_details.cached_tokens == 0
    assert 64 <= warm.prompt_tokens_details.cached_tokens < 80


def echo(server, prompt, **options):
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    status, text = server.call("/v1/completions", body | options)
    assert status == 200, text
    return text if options.get("stream") else json.loads(text)["choices"][0]


def test_echo_gives_the_prompt_its_scores_and_offsets(client, llm):
    params = SamplingParams(max_tokens=1, prompt_logprobs=1, logprobs=1)
    expected = llm.generate(PROMPT, params)
    output = expected.outputs[0]
    ids, scores = expected.prompt_token_ids + output.token_ids, output.prompt_logprobs
    scores = scores + output.logprobs

    choice = complete(client, echo=True, logprobs=1, max_tokens=1).choices[0]

    layout = choice.logprobs
    assert choice.text == "".join(layout.tokens) == PROMPT + output.text
    assert layout.token_logprobs[0] is layout.top_logprobs[0] is None
    assert layout.token_logprobs[1:] == [scores[i][ids[i]].logprob for i in range(1, 6)]
    assert layout.text_offset == [0, 3, 11, 14, 21, 24]
    assert [max(top.values()) for top in layout.top_logprobs[1:]] == [
        next(iter(options.values())).logprob for options in scores[1:]
    ]


def test_offsets_count_characters_and_part_of_one_is_spelt_as_bytes(tiny_server):
    layout = echo(tiny_server, "aéb", max_tokens=0)["logprobs"]

    assert layout["tokens"] == ["a", r"bytes:\xc3", r"bytes:\xa9", "b"]
    assert layout["text_offset"] == [0, 1, 1, 2]


def test_offsets_skip_what_the_tokenizer_adds(tmp_path):
    with serving(write_checkpoint(tmp_path, tokenizer=sentencepiece())) as server:
        choice = echo(server, "Paris Paris", max_tokens=0)

    assert choice["text"] == "Paris Paris"
    assert choice["logprobs"]["tokens"] == ["<s>", " Paris", " Paris"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 5]


def test_a_streamed_echo_adds_up_to_the_whole_one(server):
    whole = echo(server, PROMPT, max_tokens=3)

    *events, _, _ = echo(server, PROMPT, max_tokens=3, stream=True).split("\n\n")

    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices) == whole["text"]
    for column, values in whole["logprobs"].items():
        assert [value for choice in choices for value in choice["logprobs"][column]] == values


def test_the_model_is_listed_and_another_is_not_found(client):
    assert [model.id for model in client.models.list()] == [MODEL]
    assert client.models.retrieve(MODEL).max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match=MODEL):
        client.completions.create(model="another", prompt=PROMPT)


def test_text_goes_to_tokens_and_back(server, llm):
    tokens = json.loads(server.call("/tokenize", {"model": MODEL, "prompt": "A 🦙"})[1])
    text = json.loads(server.call("/detokenize", {"tokens": tokens["tokens"]})[1])

    assert tokens["tokens"] == llm.tokenizer.encode("A 🦙")
    assert (tokens["count"], text["prompt"]) == (len(tokens["tokens"]), "A 🦙")
    assert json.loads(server.call("/tokenizer_info")[1])["eos_token"] == "<|im_end|>"
