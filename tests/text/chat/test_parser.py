"""Replies are split into reasoning, content and calls, however they are cut into pieces."""

import json
import random

import pytest
from scaffold_cpu.text.chat.formats import (
    FORMATS,
    GEMMA4,
    GRANITE3,
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_LIST,
    PYTHONIC,
    QWEN_XML,
)
from scaffold_cpu.text.chat.parser import ReplyFormat, ReplyParser, ThinkingState
from scaffold_cpu.text.chat.reader import Reader
from scaffold_cpu.text.chat.tools import Tool, ToolUse

ADD, NOW = ("add", '{"a": 1}'), ("now", "{}")
BODY = '{"name": "add", "arguments": {"a": 1}}'
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
BARE = '{"name": "add", "parameters": {"a": 1}}'


def xml(value, name="add"):
    call = f"<function={name}>\n<parameter=a>\n{value}\n</parameter>\n</function>"
    return f"<tool_call>\n{call}\n</tool_call>"


def pythonic(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def braced(call):
    return f"<|tool_call>call:{call}<tool_call|>".replace("`", '<|"|>')


def added(**arguments):
    return "", "", [("add", json.dumps(arguments, ensure_ascii=False))]


def new_parser(
    calls=HERMES, thinking=ThinkingState.POSSIBLE, names=("add", "now"), parallel=True, schema=None
):
    tools = [Tool(name=name, parameters=schema or {}, strict=False) for name in names]
    use = ToolUse(tools=tools, required=False, parallel=parallel)
    return ReplyParser(ReplyFormat(thinking=thinking, calls=calls, use=use))


def parse(pieces, *format, **options):
    parser, reasoning, content = new_parser(*format, **options), "", ""
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        content += parser.feed(piece, [], final=final)
        reasoning += parser.new_reasoning
    functions = [(call.function.name, call.function.arguments) for call in parser.tool_calls]
    return reasoning, content, functions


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
        (HERMES, f"<think>Hm.\n{CALL}\n{CALL}\n", ("Hm.", "", [ADD, ADD])),
        (HERMES, f"<think>{CALL} or not", (f"{CALL} or not", "", [])),
        (HERMES, '<think><tool_call>{"a</think>No.', ('<tool_call>{"a', "No.", [])),
        (QWEN_XML, f"So:\n\n{xml(1)}\n{xml(1)}", ("", "So:", [ADD, ADD])),
        (QWEN_XML, f"<think>Hm.{xml(1)}", ("Hm.", "", [ADD])),
        (QWEN_XML, "<tool_call><function=now></function>", ("", "", [NOW])),
        (QWEN_XML, xml(1, "other") + xml(1), ("", xml(1, "other"), [ADD])),
        (GRANITE3, f'<|tool_call|>[{BODY}, {{"name": "now"}}]', ("", "", [ADD, NOW])),
        (GRANITE3, f"<tool_call>[{BODY}]", ("", "", [ADD])),
        (MISTRAL_LIST, f'So [TOOL_CALLS] [{BODY[:-1]}, "id": "x"}}]', ("", "So", [ADD])),
        (MISTRAL, '[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]now[ARGS]{}', ("", "", [ADD, NOW])),
        (MISTRAL, "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", ("", "", [NOW])),
        (PYTHONIC, pythonic("add(a=1), now()") + "Done.", ("", "Done.", [ADD, NOW])),
        (
            PYTHONIC,
            pythonic(r"""add(a='it's "é"\n\d', b="x\"")"""),
            added(a='it\'s "é"\n\\d', b='x"'),
        ),
        (
            PYTHONIC,
            pythonic("add(a=[True, None, (1,)], b={'k': -2.5, \"t\": false})"),
            added(a=[True, None, [1]], b={"k": -2.5, "t": False}),
        ),
        (PYTHONIC, pythonic("add(a=os.system)"), ("", pythonic("add(a=os.system)"), [])),
        (PYTHONIC, pythonic('add(a="""f("x"), \n"y"""", b=.5)'), added(a='f("x"), \n"y"', b=0.5)),
        (PYTHONIC, pythonic(r"add(a='\x41\U0001F600', b='', c=1.)"), added(a="A😀", b="", c=1.0)),
        (PYTHONIC, pythonic("add(1)"), ("", pythonic("add(1)"), [])),
        (PYTHONIC, pythonic(""), ("", pythonic(""), [])),
        (GEMMA4, "So:" + braced("add{a:1}") + braced("now{}"), ("", "So:", [ADD, NOW])),
        (
            GEMMA4,
            braced('add{a:`"},\n\\`,b:[``,{c:None}]}'),
            added(a='"},\n\\', b=["", {"c": None}]),
        ),
        (GEMMA4, braced("add{a:`open"), ("", braced("add{a:`open"), [])),
        (GEMMA4, braced("add{a:" + "[" * 5000), ("", braced("add{a:" + "[" * 5000), [])),
        (LLAMA3, BARE, ("", "", [ADD])),
        (LLAMA3, f'<|python_tag|>{BARE}; {{"name": "now"}}', ("", "", [ADD, NOW])),
        (LLAMA3, f"<think>a</think>\n{BARE}", ("a", "", [ADD])),
    ],
)
def test_a_reply_is_split(format, text, expected, cut):
    assert parse(cut(text), format) == expected


@pytest.mark.parametrize("format", FORMATS)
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
        '<tool_call>{"name": "add", "arguments": "{} and more"}</tool_call>',
        "<tool_call>[]</tool_call>",
        "<tool_call>" + "[" * 3000,
        '{"name": "Ada", "age": 36}',
        "[TOOL_CALLS]other[ARGS]{} <|tool_call|>[1]",
        "<tool_call>\n<function=add>\n<parameter=a>\ncut",
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_call_stays_in_the_content_unchanged(format, text):
    assert parse(text, format) == ("", text, [])


@pytest.mark.parametrize("write", [str, json.dumps], ids=["plain", "quoted"])
@pytest.mark.parametrize(
    "arguments", ['{"a": "</tool_call> é"}', '{"a":1e999,"b":0.10000000000000001}']
)
def test_arguments_are_kept_as_written(arguments, write):
    text = f'<tool_call>{{"arguments": {write(arguments)}, "name": "add"}}</tool_call>'

    assert parse(text) == ("", "", [("add", arguments)])


def test_each_call_of_a_list_keeps_its_own_arguments():
    each = ['{"a": 1}', '{"a": true}', '{"a": 1.0}']
    calls = ", ".join(f'{{"name": "add", "arguments": {arguments}}}' for arguments in each)

    assert parse(f"<tool_call>[{calls}]") == ("", "", [("add", arguments) for arguments in each])


def test_arguments_of_any_depth_are_a_call_or_text():
    for depth in range(800, 1100):
        arguments = '{"a": ' + "[" * depth + "]" * depth + "}"
        text = f'<tool_call>{{"name": "add", "arguments": {arguments}}}'

        assert parse([text]) in (("", "", [("add", arguments)]), ("", text, []))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "\n  two\nlines\n", "\n  two\nlines\n"),
        ({"type": "string"}, "a </parameter> b </tool_call>", "a </parameter> b </tool_call>"),
        ({"type": "string", "pattern": "^1"}, '"12"', "12"),
        ({"type": "string", "pattern": "^1"}, "12", "12"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "b"]', [1, "b"]),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "5", "5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
    ],
    ids=str,
)
def test_a_bare_value_gets_its_type_from_the_schema(schema, text, value):
    definitions = {"Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    parameters = {"properties": {"a": schema}, "$defs": definitions}

    assert parse(xml(text), QWEN_XML, schema=parameters)[2] == [("add", json.dumps({"a": value}))]


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_reads_what_it_shows(format):
    calls = [{"name": "add", "arguments": {"a": ["é", 1.5], "b": "x\ny"}}]
    calls.append({"name": "now", "arguments": {}})

    _, content, read = parse(format.show(calls), format)

    assert content == ""
    assert [{"name": name, "arguments": json.loads(text)} for name, text in read] == calls


@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_goes_on_after_a_call_of_an_unknown_tool(format):
    text = format.show([{"name": "other", "arguments": {"a": 1}}]) + " More."
    parser = new_parser(format)

    assert "".join(parser.feed(character, [], final=False) for character in text) == text


def test_a_call_that_ends_the_thinking_is_not_counted_as_thinking():
    parser = new_parser(thinking=ThinkingState.STARTED)
    for piece in ["Hm", ".", "<tool_call>", *BODY, "</tool_call>"]:
        parser.feed(piece, [0], final=piece == "</tool_call>")

    assert (len(parser.tool_calls), parser.reasoning_tokens) == (1, 3)


@pytest.mark.parametrize(
    ("format", "opening", "piece"),
    [
        (HERMES, "", " \n"),
        (HERMES, "<think>a", " \n"),
        (HERMES, "<think><tool_call>[", "1, "),
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": "', "</tool_call>"),
        (LLAMA3, '{"a": "', "word "),
        (QWEN_XML, "<tool_call><function=add><parameter=a>", "</parameter> x"),
        (MISTRAL, "[TOOL_CALLS]", "word"),
    ],
)
def test_text_that_is_held_back_is_not_read_again(format, opening, piece, monkeypatch):
    add, sizes = Reader.add, []

    def measured(reader, text, *, final):
        add(reader, text, final=final)
        sizes.append(len(reader._text))

    monkeypatch.setattr(Reader, "add", measured)
    parse([opening, *[piece] * 1000], format)

    assert len(sizes) > 1000 and max(sizes) < 100


def test_without_tools_a_call_is_text():
    assert parse(CALL, names=()) == ("", CALL, [])


def test_reasoning_may_have_been_opened_by_the_prompt():
    assert parse("Hm.</think>Hi.", thinking=ThinkingState.STARTED) == ("Hm.", "Hi.", [])


def test_only_the_first_call_counts_if_parallel_calls_are_off():
    assert parse(CALL + '<tool_call>{"name": "now"}', parallel=False) == ("", "", [ADD])


PARTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", CALL, BODY]
PARTS += [*' \n<;{}[],:"\\é\0\u2028', "word", "1e999", "NaN", "\\ud83d", '"arguments"']
QUOTED = json.dumps({"name": "add", "arguments": '{"a": 1, "b": "x"}'})


def random_text(rng, format):
    own = format.show([{"name": "now", "arguments": {}}])
    return "".join(rng.choices([*PARTS, *format.markers, own, own], k=rng.randrange(8)))


def mutated_reply(rng, format):
    body = rng.choice([BODY, BARE, QUOTED, f"[{BODY}, {QUOTED}]"])
    own = format.show([{"name": "add", "arguments": {"a": 1}}])
    text = rng.choice([body, f"<think>a</think>So <tool_call>{body}</tool_call>", own])
    text = rng.choice(["", "", "<think>"]) + text
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *PARTS]) + text[at + rng.choice([0, 1, 5]) :]
    return text


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("draw", [random_text, mutated_reply])
def test_any_text_in_any_pieces_gives_the_same_well_formed_reply(format, draw):
    rng, calls_seen = random.Random(0), 0
    for _ in range(1500):
        text = draw(rng, format)
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=6)), len(text)]
        pieces = [text[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]

        reasoning, content, calls = outcome = parse([text], format)

        assert parse(pieces, format) == parse(text, format) == outcome, text
        for name, arguments in calls:
            assert name in ("add", "now"), text
            assert isinstance(json.loads(arguments.encode(), parse_constant=pytest.fail), dict)
        if not calls and not text.lstrip().startswith("<think>"):
            assert (reasoning, content) == ("", text)
        calls_seen += len(calls)
    assert calls_seen > 50
