"""Whatever a template's habits, every message reaches the model, and a call is whole or text."""

import json
import random
import re

import pytest
from scaffold_cpu import RequestError
from scaffold_cpu.scaffolding import chat_prompt
from scaffold_cpu.text.chat import formats
from scaffold_cpu.text.chat.parser import ReplyFormat, ReplyParser, ThinkingState
from scaffold_cpu.text.chat.tools import read_tool_use
from support.conversations import TOOLS, conversation, faults_in
from text.chat.test_formats import (
    TEMPLATES,
    alternating,
    babble,
    babbler,
    past_round,
    prepare,
    tool,
)

__all__ = ["babbler"]

CALLS = (
    "{% for c in m.tool_calls or () %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
)


def habit(turn="{{ m.content }}", among="true", before=""):
    loop = "{% for m in messages if " + among + " %}[{{ m.role }}] "
    return before + "{{ tools | tojson if tools }}" + loop + turn + CALLS + "\n{% endfor %}[me] "


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


FIRST_SYSTEM = "{{ messages[0].content if messages[0].role == 'system' }}"
HABITS = {name: template for name, (template, _) in TEMPLATES.items()} | {
    "only a first system": habit(among="m.role != 'system'", before=FIRST_SYSTEM),
    "drops every system": habit(among="m.role != 'system'"),
    "refuses a later system": habit(
        refusing("m.role == 'system' and loop.index0") + "{{m.content}}"
    ),
    "refuses any system": habit(refusing("m.role == 'system'") + "{{ m.content }}"),
    "drops a preamble": habit("{{ m.content if not m.tool_calls }}"),
    "preamble or thinking": habit(
        refusing("m.tool_calls and m.thinking and m.content") + "{{ m.content or m.thinking }}"
    ),
    "drops results": habit(among="m.role != 'tool'"),
    "one call": habit(refusing("m.tool_calls and m.tool_calls[1:]") + "{{ m.content }}"),
    "escapes": habit("{{ m.content | trim | tojson }}"),
    "alternates and drops a preamble": alternating(
        habit("{{ m.content if not m.tool_calls }}"), "m.role != 'tool' and not m.tool_calls"
    ),
    "alternates": alternating(habit(), "m.role != 'tool' and not m.tool_calls"),
}


@pytest.mark.parametrize("template", HABITS.values(), ids=HABITS)
def test_every_text_is_shown_once_and_results_meet_their_calls(tiny_llm, template):
    for seed in range(60):
        messages = conversation(random.Random(seed))
        prompt = prepare(tiny_llm, template, messages, tools=TOOLS).prompt.text
        assert faults_in(prompt, messages) == [], (seed, prompt)


def test_a_message_that_cannot_be_shown_is_refused_by_its_index(tiny_llm):
    messages = [{"role": role, "content": "yes"} for role in ("user", "assistant", "user")]
    template = habit(among="m.role != 'assistant'")
    with pytest.raises(RequestError, match=r"messages\[1\]: .* assistant message"):
        prepare(tiny_llm, template, messages)
    with pytest.raises(RequestError, match=r"messages\[1\]"):
        chat_prompt(tiny_llm.tokenizer, messages, chat_template=template)


def test_reasoning_before_a_call_is_shown_beside_its_preamble(tiny_llm):
    call = {"id": "1", "function": {"name": "look", "arguments": '{"key": "cut o'}}
    turn = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]}
    messages = [{"role": "user", "content": "Go."}, turn]
    prompt = prepare(tiny_llm, HABITS["preamble or thinking"], messages, tools=TOOLS).prompt.text
    assert "Hm.\n\nWait." in prompt and r'{"input": "{\"key\": \"cut o"}' in prompt


WALKING = habit().replace(
    "{{ tools | tojson if tools }}",
    "{% macro walk(s) %}{{ s.type }}{{ s.enum or '' }}{{ '=' + s.default if s.enum and s.default }}"
    "{% for k, v in (s.properties or {}).items() %}({{ k }} {{ walk(v) }}){% endfor %}"
    "{{ '[' + walk(s['items']) + ']' if 'items' in s }}{% endmacro %}"
    "{% for t in tools or () %}{{ t.function.name }} {{ walk(t.function.parameters) }}{% endfor %}",
)
REF, TEXT = {"$ref": "#/$defs/Digit"}, {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        (REF, "integer"),
        ({"allOf": [REF]}, "integer"),
        ({"anyOf": [{"type": "array", "items": REF}, {"type": "null"}]}, "array[integer]"),
        ({"oneOf": [{"const": "on"}, {"const": "off"}]}, "string['on', 'off']"),
        (
            {"anyOf": [{"properties": {"a": REF}}, {"properties": {"b": TEXT}}]},
            "(a integer)(b string)",
        ),
        ({"$ref": "#"}, "object"),
        ({"type": "integer", "enum": [1, 2], "default": 2}, "integer[1, 2]=2"),
    ],
)
def test_a_template_that_walks_a_schema_sees_its_types(tiny_llm, schema, shown):
    messages = [{"role": "user", "content": "Go."}]
    prompt = prepare(tiny_llm, WALKING, messages, tools=[tool("f", x=schema)]).prompt.text
    assert f"{shown})" in prompt


@pytest.mark.parametrize("template", [habit(), WALKING], ids=["as JSON", "walked"])
@pytest.mark.parametrize("shape", ["doubling", "each names all"])
def test_references_make_a_schema_only_so_much_larger(tiny_llm, template, shape):
    def level(number):
        targets = [number + 1] * 2 if shape == "doubling" else range(25)
        return fields(**{f"p{at}": {"$ref": f"#/$defs/d{to}"} for at, to in enumerate(targets)})

    levels = {f"d{n}": level(n) for n in range(25)} | {"d25": {"description": "x" * 2000}}
    tools = [function({"$ref": "#/$defs/d0", "$defs": levels})]
    prompt = prepare(tiny_llm, template, [{"role": "user", "content": "?"}], tools=tools).prompt
    assert len(prompt.text) < 30 * len(json.dumps(tools))


def test_a_reference_that_stays_keeps_its_definition(tiny_llm):
    tools = [tool("f", x={"type": "object", "propertyNames": REF})]
    prompt = prepare(tiny_llm, habit(), [{"role": "user", "content": "?"}], tools=tools).prompt
    assert '"Digit": {' in prompt.text


def test_moving_a_system_message_comes_before_giving_up_the_format_of_calls(tiny_llm):
    last = (
        "{{ messages[0].content if messages[0].role == 'system' and messages[-1].role == 'user' }}"
    )
    messages = [{"role": role, "content": f"{role} text"} for role in ("system", "user")]
    template = habit(among="m.role != 'system'", before=last)
    prompt = prepare(tiny_llm, template, [*messages, *past_round(1)]).prompt.text
    assert "[user] system text" in prompt and "[tool] =1" in prompt


def function(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def read(format, text, parameters):
    use = read_tool_use([function(parameters)], "auto", True)
    parser = ReplyParser(ReplyFormat(thinking=ThinkingState.UNEXPECTED, calls=format, use=use))
    content = parser.feed(text, [], final=True)
    return content, [json.loads(call.function.arguments) for call in parser.tool_calls]


def fields(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


every_format = pytest.mark.parametrize("format", formats.FORMATS, ids=lambda it: it.start or "bare")
UNION = {"oneOf": [fields(code=TEXT), {"$ref": "#/$defs/B"}], "$defs": {"B": fields(town=TEXT)}}


@every_format
@pytest.mark.parametrize(
    ("parameters", "arguments", "is_call"),
    [
        (UNION, {"code": "4051"}, True),
        (UNION, {"town": "12"}, True),
        (UNION, {"code": "1", "road": "2"}, False),
        ({"anyOf": UNION["oneOf"], "$defs": UNION["$defs"]}, {"code": "1", "town": "2"}, True),
        (fields(a=TEXT) | {"if": {}, "then": fields(b=TEXT)}, {"a": "x", "b": "y"}, True),
        (fields(a=TEXT) | {"allOf": [{"$ref": "#"}] * 200}, {"a": "use <parameter=a> here"}, True),
        ({"allOf": [fields(a=TEXT), fields(b=TEXT)]}, {"a": "1", "b": "true"}, True),
        (fields(a=TEXT), {"a": "x", "b": "y"}, False),
        (fields(a=TEXT) | {"additionalProperties": True}, {"a": "x", "b": "y"}, True),
        ({"properties": {"b": False}, "additionalProperties": True}, {"b": "y"}, False),
        ({"type": "object"}, {"b": "y"}, True),
    ],
)
def test_a_call_needs_a_place_for_each_parameter(format, parameters, arguments, is_call):
    text = format.show([{"name": "f", "arguments": arguments}])
    assert read(format, text, parameters) == (("", [arguments]) if is_call else (text, []))


@every_format
def test_a_call_that_is_written_is_read_back(format):
    chance, pieces = (
        random.Random(0),
        [*"a1 \n\t'\"\\,:=(){}[]<>é😀", "null", "True", "\\n", "', b='"],
    )
    parameters = fields(a=TEXT, b=TEXT, c={"type": "array"}, d={"type": "object"})
    for _ in range(300):
        a, b, c, key = ("".join(chance.choices(pieces, k=chance.randrange(6))) for _ in range(4))
        arguments = {"a": a, "b": b, "c": [c, 1.5, None, True], "d": {key: {}}}
        text = format.show([{"name": "f", "arguments": arguments}])
        assert read(format, text, parameters) == ("", [arguments]), text


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (
            formats.QWEN_XML,
            "<tool_call><function=f><parameter=a>x\n<parameter=b>y</parameter></function>",
        ),
        (formats.PYTHONIC, "<|tool_call_start|>[f(a='SET x='1', y='2' ')]<|tool_call_end|>"),
        (formats.PYTHONIC, "<|tool_call_start|>[f(a='1', a='2')]<|tool_call_end|>"),
    ],
)
def test_a_damaged_call_stays_in_the_text(format, text):
    assert read(format, text, fields(a=TEXT, b=TEXT)) == (text, [])


@pytest.mark.parametrize("name", ["hermes", "xml", "pythonic", "braced"])
def test_a_required_call_may_take_any_branch_of_a_union(babbler, name):
    branches = [fields(act={"const": "off"}), fields(level={"enum": [1, 2]})]
    options = {"tools": [function({"oneOf": branches})], "parallel_tool_calls": False}
    outputs = babble(babbler, TEMPLATES[name][0], n=48, tool_choice="required", **options)
    made = {re.sub(r"\d|\s", "", each.tool_calls[0].function.arguments) for each in outputs}
    assert made == {'{"act":"off"}', '{"level":}'}
