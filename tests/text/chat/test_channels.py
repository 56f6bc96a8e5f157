"""Gemma 4 and gpt-oss mark their thinking with channels, which are special tokens."""

import json

import jsonschema
import pytest
from scaffold_cpu import GuidedDecodingParams, SamplingParams
from scaffold_cpu.scaffolding import CpuWorker, NativeGenerationController, ScaffoldingLlm
from scaffold_cpu.text.chat import formats
from scaffold_cpu.text.chat.prepare import prepare_chat
from scaffold_cpu.text.thinking import GEMMA, HARMONY, split_thinking
from support.replying import ADD, write_replying_model
from support.thinking import leaves_thinking_open
from support.vocabularies import EOS, byte_level

ASK = {"role": "user", "content": "What is 2 + 3?"}
GEMMA_TEMPLATE = "{# <channel|> #}{{ messages[0].content }}{{ '<s>model\\n' }}"
HARMONY_TEMPLATE = (
    "{% for t in tools or () %}{{ t.function.name + t.function.description }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
    "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}<|end|>"
    "{% endfor %}<|start|>assistant"
)
THOUGHT = f"{HARMONY.start}Hm.{HARMONY.end}"
CALL = 'to=functions.add <|constrain|>json<|message|>{"a": 1}'


@pytest.fixture
def harmony(load, checkpoint):
    folder = checkpoint(
        tokenizer=byte_level(extra_special_tokens=[*HARMONY.tokens, "<|constrain|>"])
    )
    (folder / "chat_template.jinja").write_text(HARMONY_TEMPLATE)
    return load(folder)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<|channel>thought\nHm.\n<channel|>5", ("Hm.", "5", False)),
        ("<|channel>thought\nHm.", ("Hm.", "", True)),
        (f"{THOUGHT}{HARMONY.reply_start}5", ("Hm.", "5", False)),
        (f"{HARMONY.reply_start}5", ("", "5", False)),
        (f"{THOUGHT}<|channel|>final json<|message|>5", ("Hm.", "5", False)),
        (f"{THOUGHT}{THOUGHT}{HARMONY.reply_start}5", ("Hm.\n\nHm.", "5", False)),
        (f"{THOUGHT}<|channel|>final", ("Hm.", "", True)),
        (f"{HARMONY.start}Hm. </think>", ("Hm. </think>", "", True)),
    ],
)
def test_a_sample_is_split(text, parts):
    split = split_thinking(text)
    assert split_thinking(text, False) == split
    assert (split.thinking, split.reply, split.unfinished) == parts


def test_an_open_channel_is_seen_however_long_it_has_been_open(harmony):
    for length in range(45):
        ids = harmony.tokenizer.encode(f"<|start|>assistant{HARMONY.start}{'x' * length}")
        assert leaves_thinking_open(harmony.tokenizer, ids)
    assert not leaves_thinking_open(harmony.tokenizer, harmony.tokenizer.encode(THOUGHT))


def test_gemmas_thinking_is_set_apart_in_a_chat_and_in_a_task(load, tmp_path):
    pieces = ["<|channel>", "thought", " Maybe 3.", " Or 4.", "<channel|>", "It is 5."]
    llm = load(
        write_replying_model(tmp_path, pieces, special=GEMMA.tokens, template=GEMMA_TEMPLATE)
    )
    for budget, thinking in ((None, "Maybe 3. Or 4."), (3, "Maybe 3.")):
        params = {"max_tokens": 30, "max_thinking_tokens": budget, "stop": ["Maybe", "|"]}
        output = llm.chat([ASK], SamplingParams(**params)).outputs[0]
        assert (output.reasoning_content, output.text) == (thinking, "It is 5.")

        workers = {NativeGenerationController.WorkerTag.GENERATION: CpuWorker(llm)}
        with ScaffoldingLlm(NativeGenerationController(sampling_params=params), workers) as runner:
            output = runner.generate("model\n").outputs[0]
        assert (output.thinking, output.reply) == (thinking, "It is 5.")


def test_the_engine_marks_harmonys_thinking_where_its_text_does(load, tmp_path):
    pieces = ["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant"]
    folder = write_replying_model(
        tmp_path, pieces, special=HARMONY.tokens, template=HARMONY_TEMPLATE
    )
    workers = {NativeGenerationController.WorkerTag.GENERATION: CpuWorker(load(folder))}
    for count in (4, 5, 7):
        controller = NativeGenerationController({"max_tokens": count})
        with ScaffoldingLlm(controller, workers) as runner:
            output = runner.generate("model\n").outputs[0]
        split = split_thinking(output.text)
        assert (output.thinking, output.reply) == (split.thinking, split.reply)
        assert output.thinking.startswith("Hm.") and not output.reply


@pytest.mark.parametrize("cut", [list, lambda text: [text]], ids=["by character", "whole"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{HARMONY.reply_start}It is 5.", ("Hm.", "It is 5.", [])),
        (f"{HARMONY.reply_start}Use to=functions.add", ("", "Use to=functions.add", [])),
        (f"{THOUGHT}<|channel|>commentary {CALL}", ("Hm.", "", ["add"])),
        (f"{THOUGHT}<|channel|>analysis {CALL}", ("Hm.", "", ["add"])),
        (" to=functions.add<|channel|>commentary json<|message|>{}", ("", "", ["add"])),
        (f"<|channel|>commentary<|message|>Wait.{HARMONY.end} {CALL}", ("", "Wait.", ["add"])),
        (" to=functions.other<|message|>{}", ("", " to=functions.other<|message|>{}", [])),
        (f"{THOUGHT}<|channel|>fin", ("Hm.", "", [])),
        ("No header.", ("", "No header.", [])),
    ],
)
def test_harmonys_messages_are_read_by_their_headers(harmony, text, expected, cut):
    chat = prepare_chat(harmony.tokenizer, [ASK], None, tools=[ADD])
    parser, reasoning, content = chat.new_parser(), "", ""
    for piece, final in [*((piece, False) for piece in cut(text)), ("", True)]:
        content += parser.feed(piece, [], final=final)
        reasoning += parser.new_reasoning

    assert chat.format.calls is formats.GPT_OSS
    assert (reasoning, content, [call.function.name for call in parser.tool_calls]) == expected


def test_a_random_model_keeps_to_harmony_under_a_guide_and_a_budget(harmony):
    bias = {EOS: 4, harmony.tokenizer.encode("a", add_special_tokens=False)[0]: 1}
    fields = {"n": 12, "temperature": 1, "seed": 0, "max_tokens": 300, "max_thinking_tokens": 20}
    guide = GuidedDecodingParams(choice=["yes", "no"])
    answers = harmony.chat(
        [ASK], SamplingParams(**fields, logit_bias=bias, guided_decoding=guide, stop=["|", "final"])
    )
    calls = harmony.chat(
        [ASK], SamplingParams(**fields, logit_bias=bias), tools=[ADD], tool_choice="required"
    )

    assert {output.text for output in answers.outputs} == {"yes", "no"}
    for result in (answers, calls):
        assert {bool(output.reasoning_content) for output in result.outputs} == {True, False}
    for output in calls.outputs:
        (call,) = output.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), ADD["function"]["parameters"])


def test_harmony_is_shown_past_thinking_and_tools_without_a_description(harmony):
    call = {"id": "1", "function": {"name": "now", "arguments": "{}"}}
    past = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}
    messages = [ASK, past, {"role": "tool", "tool_call_id": "1", "content": "noon"}]
    tools = [{"type": "function", "function": {"name": "now"}}]

    text = prepare_chat(harmony.tokenizer, messages, None, tools=tools).prompt.text

    assert text.startswith("now") and f"{HARMONY.start}Hm.<|end|> to=functions.now" in text


def test_a_turn_is_opened_where_gemmas_template_leaves_none(tiny_llm):
    options = {"chat_template": "{{ '<|turn>user\n' + messages[0].content + '<turn|>\n' }}"}

    chat = prepare_chat(tiny_llm.tokenizer, [ASK], None, chat_template_kwargs=options)

    assert chat.prompt.text.endswith("?<turn|>\n<|turn>model\n")
