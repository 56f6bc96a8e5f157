"""Tools and reasoning through `LLM.chat` and `ChatTask`."""

import asyncio
import json
import pickle
import re
from dataclasses import replace

import jsonschema
import pytest
from scaffold_cpu import LLM, GuidedDecodingParams, RequestError, SamplingParams
from scaffold_cpu.scaffolding import ChatTask, CpuWorker
from support.checkpoints import write_checkpoint
from support.replying import (
    ADD,
    HERMES_TEMPLATE,
    LLAMA3_TEMPLATE,
    NOW,
    THINKING_CALL,
    write_replying_model,
)
from support.vocabularies import EOS, byte_ids, byte_level

ASK = [{"role": "user", "content": "What is 2 + 3?"}]
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
SAMPLES = SamplingParams(n=32, temperature=1, seed=0, max_tokens=600)
NAMED = {"type": "function", "function": {"name": "add"}}
STRICT_ADD = {"type": "function", "function": {**ADD["function"], "strict": True}}


@pytest.fixture(scope="module", params=[(), MARKERS], ids=["plain markers", "special markers"])
def special(request):
    return request.param


@pytest.fixture(scope="module")
def caller(tmp_path_factory, special):
    folder = write_replying_model(
        tmp_path_factory.mktemp("caller"),
        THINKING_CALL,
        special=[*special, "<|noise|>"],
        template=HERMES_TEMPLATE,
    )
    with LLM(folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def babbler(tmp_path_factory, special):
    """A random model with a token for each marker."""
    tokenizer = byte_level(extra_special_tokens=MARKERS)
    for token in tokenizer["added_tokens"][-len(MARKERS) :]:
        token["special"] = bool(special)
    with LLM(write_checkpoint(tmp_path_factory.mktemp("babbler"), tokenizer=tokenizer)) as llm:
        yield llm


def babble(llm, template, *, fond_of=(), guide=None, think="closed", **options):
    bias = {llm.tokenizer.token_to_id(token): 4 for token in fond_of}
    params = replace(SAMPLES, logit_bias=bias | {EOS: 4}, guided_decoding=guide)
    template_options = {"chat_template": template, "think": think}
    return llm.chat(ASK, params, chat_template_kwargs=template_options, **options).outputs


def check_calls(output):
    schemas = {"add": ADD["function"]["parameters"], "now": {"const": {}}}
    for call in output.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


def prompt_of(llm, messages, template=None, **options):
    options["chat_template_kwargs"] = {"chat_template": template}
    result = llm.chat(messages, SamplingParams(max_tokens=0), **options)
    return llm.tokenizer.decode(result.prompt_token_ids)


def test_a_reply_is_split_into_reasoning_content_and_a_call(caller):
    result = caller.chat(ASK, tools=[ADD])

    output = pickle.loads(pickle.dumps(result)).outputs[0]
    assert (output.reasoning_content, output.text) == ("Two and three.", "Let me add.")
    (call,) = output.tool_calls
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 2, "b": 3}')
    assert (output.finish_reason, output.reasoning_tokens) == ("tool_calls", 4)
    assert len(output.token_ids) == len(THINKING_CALL) + 1


def test_a_stream_shows_no_marker_and_ends_like_the_whole_reply(caller):
    stream = caller.chat_async(ASK, tools=[ADD], streaming=True)

    assert "".join(result.outputs[0].text_diff for result in stream) == "Let me add."
    assert stream.outputs == caller.chat(ASK, tools=[ADD]).outputs


def test_special_tokens_stay_on_request(caller):
    output = caller.chat(ASK, SamplingParams(skip_special_tokens=False), tools=[ADD]).outputs[0]

    assert (output.text, len(output.tool_calls)) == ("Let me add.\n<|noise|>", 1)


def test_a_call_that_is_cut_off_stays_in_the_text(caller):
    output = caller.chat(ASK, SamplingParams(max_tokens=8), tools=[ADD]).outputs[0]

    assert output.text == 'Let me add.\n<tool_call>\n{"name": "add", '
    assert (output.tool_calls, output.finish_reason) == ([], "length")


def test_tool_choice_none_neither_shows_nor_parses_tools(caller):
    result = caller.chat(ASK, tools=[ADD], tool_choice="none")

    assert result.prompt_token_ids == caller.chat(ASK).prompt_token_ids
    assert (result.outputs[0].tool_calls, result.outputs[0].finish_reason) == ([], "stop")


def test_a_chat_task_gets_the_same_reply_and_can_continue(caller):
    expected = caller.chat(ASK, tools=[ADD]).outputs[0]
    task = ChatTask.create_from_messages(ASK, [ADD])

    asyncio.run(CpuWorker(caller).run_task(task))

    reply = task.messages[-1]
    assert (reply.content, reply.tool_calls) == (expected.text, expected.tool_calls)
    assert (reply.reasoning_content, task.reasoning_tokens_num) == ("Two and three.", 4)
    assert task.finish_reason == reply.finish_reason == "tool_calls"
    assert '"arguments": {"a": 2, "b": 3}' in prompt_of(caller, task.messages_to_dict_content())


def test_a_chat_task_can_require_a_call(tiny_llm):
    task = ChatTask(messages=list(ASK), tools=[ADD, NOW], tool_choice=NAMED)

    asyncio.run(CpuWorker(tiny_llm).run_task(task))

    assert [call.function.name for call in task.messages[-1].tool_calls] == ["add"]


def test_a_llama3_call_is_parsed_and_shown_again(tmp_path):
    pieces = ["<|python_tag|>", '{"name": "add", ', '"parameters": {"a": 2, "b": 3}}']
    write_replying_model(tmp_path, pieces, special=pieces[:1], template=LLAMA3_TEMPLATE)
    with LLM(tmp_path) as llm:
        output = llm.chat(ASK, tools=[ADD]).outputs[0]
        turns = [*ASK, output.to_message(), {"role": "tool", "content": "5"}]
        turns.append({"role": "assistant", "content": "Five.", "tool_calls": None})
        prompt = prompt_of(llm, turns, tools=[ADD])

    assert (output.text, output.finish_reason) == ("", "tool_calls")
    assert f"{pieces[1]}{pieces[2]}</s>\n<s>ipython\n5</s>\n<s>assistant\nFive." in prompt


@pytest.mark.parametrize("template", [HERMES_TEMPLATE, LLAMA3_TEMPLATE, None], ids=["h", "l", "-"])
@pytest.mark.parametrize(("choice", "names"), [("required", {"add", "now"}), (NAMED, {"add"})])
def test_a_required_call_is_made_even_by_a_random_model(babbler, template, choice, names):
    outputs = babble(babbler, template, tools=[ADD, NOW], tool_choice=choice)

    assert {(output.text, output.finish_reason) for output in outputs} == {("", "tool_calls")}
    assert {call.function.name for output in outputs for call in output.tool_calls} == names
    for output in outputs:
        check_calls(output)


@pytest.mark.parametrize("parallel", [True, False])
def test_several_calls_are_made_only_if_allowed(babbler, parallel):
    options = {"tools": [NOW], "tool_choice": "required", "parallel_tool_calls": parallel}

    outputs = babble(babbler, HERMES_TEMPLATE, fond_of=["Ċ"], **options)

    assert (max(len(output.tool_calls) for output in outputs) > 1) == parallel


@pytest.mark.parametrize("think", ["open", "free"])
def test_a_model_may_reason_before_a_required_call(babbler, think):
    options = {"think": think, "tools": [ADD], "tool_choice": NAMED}

    outputs = babble(babbler, HERMES_TEMPLATE, fond_of=MARKERS[:2], **options)

    assert all(len(output.tool_calls) == 1 and output.text == "" for output in outputs)
    assert any(output.reasoning_content for output in outputs)


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        ({"json": {"type": "array", "const": [1, 2]}}, r"\[1, ?2\]"),
        ({"regex": r"a/b\/|c\.[0-9]{2}"}, r"a/b/|c\.[0-9]{2}"),
        ({"choice": ["x", "xy"]}, "xy?"),
        ({"grammar": 'start: "(" rule_0 ")"\nrule_0: "k"'}, r"\(k\)"),
    ],
)
def test_a_guide_applies_to_the_answer_after_the_reasoning(babbler, guide, pattern):
    guide = GuidedDecodingParams(**guide)

    outputs = babble(babbler, HERMES_TEMPLATE, fond_of=["</think>"], think="open", guide=guide)

    assert [output for output in outputs if not re.fullmatch(pattern, output.text)] == []
    assert any(output.reasoning_content for output in outputs)


@pytest.mark.parametrize("template", [HERMES_TEMPLATE, LLAMA3_TEMPLATE], ids=["hermes", "llama3"])
@pytest.mark.parametrize("value", [{"done": True}, {"name": "Ada"}], ids=str)
def test_a_guided_answer_leaves_room_for_calls(babbler, template, value):
    answer = {"type": "object", "const": value}

    outputs = babble(babbler, template, guide=GuidedDecodingParams(json=answer), tools=[NOW])

    assert {output.finish_reason for output in outputs} == {"stop", "tool_calls"}
    assert all(o.tool_calls or json.loads(o.text) == value for o in outputs)


@pytest.mark.parametrize(
    ("template", "start"),
    [(HERMES_TEMPLATE, "<tool_call>"), (LLAMA3_TEMPLATE, "{")],
    ids=["h", "l"],
)
@pytest.mark.parametrize("think", ["closed", "free"])
def test_a_strict_tool_is_optional_but_called_correctly(babbler, template, start, think):
    outputs = babble(babbler, template, fond_of=[start], think=think, tools=[STRICT_ADD])

    assert {output.finish_reason for output in outputs} == {"stop", "tool_calls"}
    for output in outputs:
        # Llama's format has no marker: there, only a reply's start can be a call.
        assert not output.text.startswith(start) if start == "{" else start not in output.text
        check_calls(output)


def test_a_strict_tool_can_be_thought_about_freely(tmp_path):
    # The markers are plain tokens, as in Qwen3. A grammar bars special ones from the thinking.
    pieces = ["<think>", "No ", "<tool_call>", " here.", "</think>", "Five."]
    write_replying_model(tmp_path, pieces, template=HERMES_TEMPLATE)
    with LLM(tmp_path) as llm:
        output = llm.chat(ASK, SamplingParams(max_tokens=20), tools=[STRICT_ADD]).outputs[0]

    assert (output.reasoning_content, output.text) == ("No <tool_call> here.", "Five.")


def test_an_enforced_call_cannot_be_padded(tiny_llm):
    params = SamplingParams(logit_bias=dict.fromkeys(byte_ids(" \n\t"), 100), max_tokens=200)

    output = tiny_llm.chat(ASK, params, tools=[ADD], tool_choice=NAMED).outputs[0]

    assert re.fullmatch(r'\{"a": \d, "b": \d\}', output.tool_calls[0].function.arguments)


def test_tools_go_through_a_template_that_knows_them(tiny_llm):
    assert json.dumps([ADD]) in prompt_of(tiny_llm, ASK, HERMES_TEMPLATE, tools=[ADD])


def test_a_template_without_tools_gets_them_as_text(tiny_llm):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    turns = [{"role": "developer", "content": "Be brief."}, *ASK]
    turns += [{"role": "assistant", "content": None, "tool_calls": [call, call]}]
    turns += [{"role": "tool", "tool_call_id": "1", "content": time} for time in ("9:00", "9:01")]

    prompt = prompt_of(tiny_llm, turns, tools=[NOW])

    assert re.findall(r"<s>(\w+)", prompt) == ["system", "user", "assistant", "user", "assistant"]
    assert prompt.startswith(f"<s>system\nBe brief.\n\n<tools>\n{json.dumps(NOW['function'])}")
    assert prompt.count('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>') == 2
    assert "9:00\n</tool_response>\n<tool_response>\n9:01" in prompt
    withheld = prompt_of(tiny_llm, turns, tools=[NOW], tool_choice="none")
    assert "9:01" in withheld and "<tool" not in withheld


def test_a_template_with_another_call_format_draws_a_warning(tiny_llm):
    with pytest.warns(UserWarning, match="stay in the text"):
        prompt_of(tiny_llm, ASK, "[TOOLS]{{ tools }}{{ messages }}", tools=[ADD])


def test_the_real_model_fills_in_a_named_call(llm):
    output = llm.chat(ASK, SamplingParams(max_tokens=64), tools=[ADD], tool_choice=NAMED).outputs[0]

    assert len(output.tool_calls) == 1
    check_calls(output)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": ADD}, "must be a list"),
        ({"tools": [ADD["function"]]}, r"tools\[0\]"),
        ({"tools": [ADD, ADD]}, "two tools"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": 1}}]}, "schema"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [NOW], "tool_choice": NAMED}, "not among"),
        ({"tools": [ADD], "tool_choice": "add"}, "tool_choice must be"),
        ({"chat_template_kwargs": {"tokenize": False}}, "cannot set tokenize"),
    ],
)
def test_bad_tool_options_are_refused(tiny_llm, options, cause):
    with pytest.raises(RequestError, match=cause):
        tiny_llm.chat(ASK, **options)


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_a_required_call_is_of_an_allowed_tool(babbler):
    outputs = babble(
        babbler, HERMES_TEMPLATE, tools=[ADD, NOW], tool_choice=allowing("required", "now")
    )

    assert {call.function.name for output in outputs for call in output.tool_calls} == {"now"}


def test_a_tool_that_is_not_allowed_is_neither_shown_nor_called(caller):
    result = caller.chat(ASK, tools=[ADD, NOW], tool_choice=allowing("auto", "now"))

    assert "Add two digits" not in caller.tokenizer.decode(result.prompt_token_ids)
    assert result.outputs[0].tool_calls == []
    with pytest.raises(RequestError, match="'absent'"):
        caller.chat(ASK, tools=[ADD], tool_choice=allowing("auto", "absent"))
