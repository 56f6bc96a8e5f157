"""`--strategy`, or the field `strategy`, puts a controller behind the chat route."""

import json

import openai
import pytest
from goldens.families.cases import HERE as FAMILIES
from scaffold_cpu import GuidedDecodingParams
from scaffold_cpu.scaffolding import CpuWorker, ScaffoldingLlm, Strategy, chat_prompt
from scaffold_cpu.scaffolding.methods.strategy import STRATEGY_NAMES
from support.replying import ADD, HERMES_TEMPLATE, THINKING_CALL, write_replying_model
from support.serving import MODEL, serving
from support.waiting import wait_until

ASK = [{"role": "user", "content": "Pick a number."}]
DIGIT = {"guided_decoding": {"regex": "It is [1-3]"}}


@pytest.fixture(scope="module")
def voter(tiny_dir):
    with serving(tiny_dir, "--strategy", "vote", "--samples", "7", "--max-tokens", "9") as server:
        yield server


def chat(server, **options):
    return server.chat.completions.create(model=MODEL, messages=ASK, **options)


def test_a_vote_over_http_is_the_vote_in_process(voter, tiny_llm):
    settings = {"seed": 5, "guided_decoding": GuidedDecodingParams(**DIGIT["guided_decoding"])}
    strategy = Strategy("vote", sampling_params=settings, samples=7)
    with ScaffoldingLlm(*strategy.build(CpuWorker(tiny_llm))) as llm:
        expected = llm.generate(chat_prompt(tiny_llm.tokenizer, ASK))

    reply = chat(voter, seed=5, extra_body=DIGIT)

    (choice,) = reply.choices
    assert choice.message.content == expected.outputs[0].text
    assert [tuple(vote) for vote in choice.metadata["votes"]] == expected.metadata["votes"]
    assert len(choice.metadata["votes"]) > 1
    assert reply.usage.completion_tokens == expected.generated_tokens


def test_a_request_overrides_the_command_line(voter):
    endless = {"extra_body": {"ignore_eos": True}}

    assert chat(voter, **endless).usage.completion_tokens == 7 * 9
    assert chat(voter, max_tokens=2, **endless).usage.completion_tokens == 7 * 2


def test_an_empty_stop_list_overrides_the_command_line(tmp_path):
    write_replying_model(tmp_path, ["One", " two", " three"])

    with serving(tmp_path, "--strategy", "vote", "--samples", "2", "--stop", " two") as server:
        replies = [chat(server, **fields) for fields in ({}, {"stop": []})]

    assert [reply.choices[0].message.content for reply in replies] == ["One", "One two three"]


def test_each_streamed_choice_is_a_vote_of_its_own(voter):
    whole = [choice.message.content for choice in chat(voter, n=2, seed=1).choices]

    chunks = [chunk.choices[0] for chunk in chat(voter, n=2, seed=1, stream=True)]

    assert [(chunk.index, chunk.delta.content) for chunk in chunks] == list(enumerate(whole))
    assert whole[0] != whole[1]


@pytest.mark.parametrize("field", [{"logprobs": True}, {"temperature": -1}], ids=str)
@pytest.mark.parametrize("stream", [False, True])
def test_a_field_that_cannot_be_honoured_is_a_400(voter, field, stream):
    with pytest.raises(openai.BadRequestError, match=next(iter(field))):
        chat(voter, stream=stream, **field)


def test_a_dropped_connection_cancels_every_sample(voter):
    before = voter.metric("generated_tokens_total")
    body = {"messages": ASK, "max_tokens": 8000, "ignore_eos": True}
    connection = voter.send("/v1/chat/completions", body)
    wait_until(lambda: voter.metric("running") == 7)

    connection.close()

    voter.wait_until_idle()
    assert voter.metric("generated_tokens_total") - before < 7 * 8000


def test_the_winners_reasoning_and_calls_are_parsed(tmp_path):
    special = [piece for piece in THINKING_CALL if piece.startswith("<")]
    write_replying_model(tmp_path, THINKING_CALL, special=special, template=HERMES_TEMPLATE)

    with serving(tmp_path, "--strategy", "best-of-n") as server:
        (choice,) = chat(server, tools=[ADD]).choices

    message = choice.message
    assert (message.reasoning_content, message.content) == ("Two and three.", "Let me add.")
    assert (message.tool_calls[0].function.name, choice.finish_reason) == ("add", "tool_calls")


@pytest.mark.heavy
@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_every_strategy_can_be_served(tiny_dir, name):
    with serving(tiny_dir, "--strategy", name) as server:
        (choice,) = chat(server, max_tokens=12, seed=0).choices
        status, _ = server.call("/v1/chat/completions", {"messages": ASK, **DIGIT})

    assert 0 < len(choice.token_ids) <= 12
    assert status == (400 if name in ("beam", "particles", "mcts", "dynasor") else 200)


def test_a_request_chooses_the_vote_that_the_command_line_would(voter, tiny_server):
    expected = chat(voter, seed=5, extra_body=DIGIT)

    reply = chat(tiny_server, seed=5, extra_body=DIGIT | {"strategy": "vote", "samples": 7})

    assert reply.choices == expected.choices


def test_a_request_varies_the_servers_strategy_and_keeps_its_limits(voter):
    def tokens(**fields):
        return chat(voter, extra_body={"ignore_eos": True, **fields}).usage.completion_tokens

    assert tokens(samples=2) == tokens(strategy="best-of-n", samples=2) == 2 * 9
    assert tokens(strategy="greedy") == 9
    assert tokens() == 7 * 9


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_a_request_can_choose_every_method(tiny_server, name):
    size = {} if name == "greedy" else {"samples": 2}

    reply = chat(tiny_server, max_tokens=6, seed=0, extra_body={"strategy": name, **size})

    assert 0 < len(reply.choices[0].token_ids) <= 6


def test_the_samples_that_a_request_asks_for_fill_the_queue(tiny_server):
    body = {"messages": ASK, "max_tokens": 8000, "ignore_eos": True, "strategy": "vote"}
    holder = tiny_server.send("/v1/chat/completions", body | {"samples": 4, "n": 2})
    wait_until(lambda: tiny_server.metric("queued_choices") == 8)

    status, _ = tiny_server.call("/v1/chat/completions", body | {"samples": 5})
    holder.close()

    assert status == 429
    tiny_server.wait_until_idle()


def test_a_vote_compares_whole_calls_and_not_their_last_numbers(tiny_server):
    bits = {"properties": {"a": {"enum": [0, 1]}, "b": {"const": 7}}, "required": ["a", "b"]}
    tool = {"type": "function", "function": {"name": "add", "parameters": bits}}
    options = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}

    # So hot that both values come up.
    options |= {"seed": 0, "temperature": 2.0}

    (choice,) = chat(tiny_server, extra_body={"strategy": "vote"}, **options).choices

    votes = {
        json.loads(ballot.removeprefix("add(").removesuffix(")"))["a"]: count
        for ballot, count in choice.metadata["votes"]
    }
    assert sorted(votes) == [0, 1] and sum(votes.values()) == 8
    winner = json.loads(choice.message.tool_calls[0].function.arguments)["a"]
    assert votes[winner] == max(votes.values())


def test_a_reward_model_scores_for_the_requests_that_choose_a_method(tiny_dir, tiny_llm):
    scorer = FAMILIES / "llama_classifier"
    settings = {"seed": 5, "max_tokens": 8}
    best = Strategy("best-of-n", sampling_params=settings, samples=4, reward_model=scorer)
    with best, ScaffoldingLlm(*best.build(CpuWorker(tiny_llm))) as llm:
        expected = llm.generate(chat_prompt(tiny_llm.tokenizer, ASK))

    with serving(tiny_dir, "--reward-model", scorer) as server:
        plain = chat(server, **settings)
        reply = chat(server, extra_body={"strategy": "best-of-n", "samples": 4}, **settings)

    assert reply.choices[0].metadata == json.loads(json.dumps(expected.metadata))
    assert not hasattr(plain.choices[0], "metadata")


def test_a_judge_is_shown_the_conversation(tiny_dir):
    options = ("--strategy", "best-of-n", "--samples", "2", "--option", "scorer=judge")
    messages = [{"role": "user", "content": "A long question. " * 20}]
    with serving(tiny_dir, *options) as server:
        reply = server.chat.completions.create(model=MODEL, messages=messages, max_tokens=4)

        # One sample and both verdicts find the prompt in the cache.
        assert server.metric("cached_tokens_total") > 2.5 * reply.usage.prompt_tokens


def test_a_request_for_greedy_cannot_also_sample(tiny_server):
    with pytest.raises(openai.BadRequestError, match="temperature"):
        chat(tiny_server, temperature=0.7, extra_body={"strategy": "greedy"})
