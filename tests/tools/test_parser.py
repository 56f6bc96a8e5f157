"""Replies are split into reasoning, content and calls, however they are cut into pieces."""

import random

import pytest
from scaffold_cpu._chat.formats import CallFormat, ReplyFormat, Thinking
from scaffold_cpu._chat.parser import ReplyParser

HERMES, LLAMA3 = CallFormat.HERMES, CallFormat.LLAMA3
ADD, NOW = ("add", '{"a": 1}'), ("now", "{}")
BODY = '{"name": "add", "arguments": {"a": 1}}'
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
BARE = '{"name": "add", "parameters": {"a": 1}}'


def parse(pieces, calls=HERMES, thinking=Thinking.POSSIBLE, names=("add", "now"), parallel=True):
    parser = ReplyParser(
        ReplyFormat(
            thinking=thinking, calls=calls, tool_names=frozenset(names), parallel_calls=parallel
        )
    )
    content = "".join(parser.feed(piece, [], final=False) for piece in pieces)
    content += parser.feed("", [], final=True)
    functions = [(call.function.name, call.function.arguments) for call in parser.tool_calls]
    return parser.reasoning, content, functions


@pytest.mark.parametrize("cut", [list, lambda text: [text]], ids=["by character", "whole"])
@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        (HERMES, "<think>\nHm.\n\nYes.\n</think>\n\nHi.", ("Hm.\n\nYes.", "Hi.", [])),
        (HERMES, "<think>Cut </th", ("Cut </th", "", [])),
        (HERMES, f"<think>{CALL}</think>No.", (CALL, "No.", [])),
        (HERMES, CALL, ("", "", [ADD])),
        (HERMES, f"<think>a</think>\nSo:\n{CALL}\n{CALL}\n", ("a", "So:", [ADD, ADD])),
        (HERMES, f"Before {CALL} after", ("", "Before after", [ADD])),
        (HERMES, f"<tool_call>{BODY}", ("", "", [ADD])),
        (HERMES, f'<tool_call>[{BODY}, {{"name": "now"}}]</tool_call>', ("", "", [ADD, NOW])),
        (HERMES, f"<tool_call>oops</tool_call>{CALL}", ("", "<tool_call>oops</tool_call>", [ADD])),
        (HERMES, '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}', ("", "", [ADD])),
        (LLAMA3, BARE, ("", "", [ADD])),
        (LLAMA3, f'<|python_tag|>{BARE}; {{"name": "now"}}', ("", "", [ADD, NOW])),
        (LLAMA3, f"<think>a</think>\n{BARE}", ("a", "", [ADD])),
    ],
)
def test_a_reply_is_split(format, text, expected, cut):
    assert parse(cut(text), format) == expected


@pytest.mark.parametrize("format", CallFormat)
@pytest.mark.parametrize(
    "text",
    [
        "",
        " \nPlain <b> text, 1 < 2 \n",
        "<thin",
        "Say <think> to think.</think>",
        "Wait <tool_",
        'So <tool_call>{"name": "add", "argu',
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "add", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>',
        "<tool_call>[]</tool_call>",
        "<tool_call>" + "[" * 3000,
        '{"name": "Ada", "age": 36}',
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_call_stays_in_the_content_unchanged(format, text):
    assert parse(text, format) == ("", text, [])


@pytest.mark.parametrize(
    "arguments", ['{"a": "</tool_call> é"}', '{"a":1e999,"b":0.10000000000000001}']
)
def test_arguments_are_kept_as_written(arguments):
    text = f'<tool_call>{{"arguments": {arguments}, "name": "add"}}</tool_call>'

    assert parse(text) == ("", "", [("add", arguments)])


def test_without_tools_a_call_is_text():
    assert parse(CALL, names=()) == ("", CALL, [])


def test_reasoning_may_have_been_opened_by_the_prompt():
    assert parse("Hm.</think>Hi.", thinking=Thinking.STARTED) == ("Hm.", "Hi.", [])


def test_only_the_first_call_counts_if_parallel_calls_are_off():
    assert parse(CALL + '<tool_call>{"name": "now"}', parallel=False) == ("", "", [ADD])


@pytest.mark.parametrize("format", CallFormat)
def test_the_outcome_does_not_depend_on_the_cuts(format):
    rng = random.Random(0)
    parts = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", CALL, BODY]
    parts += [" ", "\n", "<", ";", "{", '"', "word"]
    for _ in range(1500):
        text = "".join(rng.choices(parts, k=rng.randrange(8)))
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=6)), len(text)]
        pieces = [text[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]

        assert parse(pieces, format) == parse([text], format) == parse(text, format), text
