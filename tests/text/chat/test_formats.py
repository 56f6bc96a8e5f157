"""Each call format is found by rendering, enforced, and shown again, whatever a template drops."""

import json
import re

import jsonschema
import pytest
from scaffold_cpu import LLM, RequestError, SamplingParams
from scaffold_cpu.scaffolding import AssistantMessage
from scaffold_cpu.text.chat import formats
from scaffold_cpu.text.chat.prepare import prepare_chat
from support.checkpoints import write_checkpoint
from support.replying import ADD, HERMES_TEMPLATE, LLAMA3_TEMPLATE, NOW
from support.vocabularies import CHAT_TEMPLATE, EOS, byte_level

ASK = {"role": "user", "content": "What is 2 + 3?"}
MARKERS = (
    "<tool_call>",
    "</tool_call>",
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    *formats.GEMMA4.markers,
)
TOOLS = "{% if tools %}<s>system\n{{ tools | tojson }}HINT</s>\n{% endif %}"


def template_with(calls="", hint=""):
    turn = "<s>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}</s>\n"
    return TOOLS.replace("HINT", hint) + "{% for m in messages %}" + turn + "{% endfor %}<s>me\n"


EACH = "{% for f in m.tool_calls | map(attribute='function') %}"
XML = template_with(
    EACH + "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
)
MISTRAL = template_with(EACH + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments|tojson }}{% endfor %}")
LIST = template_with("[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}")
PYTHONIC = template_with(
    "<|tool_call_start|>[" + EACH + "{{ f.name }}({% for k, v in f.arguments | items %}"
    "{{ k }}={{ v | tojson }},{% endfor %}),{% endfor %}]<|tool_call_end|>"
)
BRACED = template_with(
    EACH + "<|tool_call>call:{{ f.name }}"
    """{{ f.arguments | tojson | replace('"', '<|"|>') }}<tool_call|>{% endfor %}"""
)
GRANITE = template_with(hint="Write <|tool_call|> and a list.")
DROPS_CALLS = template_with(hint="Write <tool_call>JSON</tool_call>.")
TEMPLATES = {
    "hermes": (HERMES_TEMPLATE, formats.HERMES),
    "llama3": (LLAMA3_TEMPLATE, formats.LLAMA3),
    "xml": (XML, formats.QWEN_XML),
    "mistral": (MISTRAL, formats.MISTRAL),
    "list": (LIST, formats.MISTRAL_LIST),
    "pythonic": (PYTHONIC, formats.PYTHONIC),
    "braced": (BRACED, formats.GEMMA4),
    "granite": (GRANITE, formats.GRANITE3),
    "drops calls": (DROPS_CALLS, formats.HERMES),
    "no tools": (CHAT_TEMPLATE, formats.HERMES),
}
every_template = pytest.mark.parametrize(("template", "format"), TEMPLATES.values(), ids=TEMPLATES)


def alternating(template, among="true"):
    return (
        "{% for m in messages if m.role != 'system' and " + among + " %}"
        "{% if m.role != loop.cycle('user', 'assistant') or not m.content %}"
        "{{ raise_exception('take turns') }}{% endif %}{% endfor %}" + template
    )


def tool(name, /, strict=False, required=None, **properties):
    schema = {"type": "object", "properties": properties, "required": required or [*properties]}
    schema["$defs"] = {"Digit": {"type": "integer", "minimum": 0, "maximum": 9}}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


BOOK = tool(
    "book",
    strict=True,
    required=["name", "seat", "code", "bags", "meal"],
    name={"type": "string", "minLength": 1, "maxLength": 3},
    seat={"enum": ["1", "aisle"]},
    code={"type": "string", "pattern": "^[0-9]{2}$"},
    bags={"type": "array", "items": {"$ref": "#/$defs/Digit"}, "maxItems": 2},
    meal={"type": "boolean"},
    note={"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
)
TAG = tool("tag", tags={"type": "array", "items": False, "uniqueItems": True})


@pytest.fixture(scope="module", params=[False, True], ids=["plain markers", "special markers"])
def babbler(request, tmp_path_factory):
    tokenizer = byte_level(extra_special_tokens=MARKERS)
    for token in tokenizer["added_tokens"][-len(MARKERS) :]:
        token["special"] = request.param
    with LLM(write_checkpoint(tmp_path_factory.mktemp("babbler"), tokenizer=tokenizer)) as llm:
        yield llm


def babble(llm, template, fond_of=(), max_tokens=600, n=8, **options):
    bias = {llm.tokenizer.token_to_id(token): 4 for token in fond_of} | {EOS: 4}
    params = SamplingParams(n=n, temperature=1, seed=0, max_tokens=max_tokens, logit_bias=bias)
    kwargs = {"chat_template": template, "think": "closed"}
    return llm.chat([ASK], params, chat_template_kwargs=kwargs, **options).outputs


def prepare(llm, template, messages, tools=(ADD, NOW), **options):
    options["chat_template_kwargs"] = {"chat_template": template}
    return prepare_chat(llm.tokenizer, messages, None, tools=tools, **options)


def past_round(*values):
    functions = [{"name": "add", "arguments": json.dumps({"a": value})} for value in values]
    calls = [{"id": f"call_{v}", "function": f} for v, f in zip(values, functions, strict=True)]
    results = [{"role": "tool", "tool_call_id": f"call_{v}", "content": f"={v}"} for v in values]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *reversed(results)]


@every_template
def test_the_format_is_found_and_the_whole_history_shown_in_it(tiny_llm, template, format):
    chat = prepare(tiny_llm, template, [ASK, *past_round(71, 72)])

    text = chat.prompt.text
    assert chat.format.calls is format
    assert "Add two digits." in text and "=71" in text and "=72" in text
    for turn in re.findall(r"<s>assistant\n(.+?)</s>", text, re.DOTALL):
        parser = chat.new_parser()
        assert parser.feed(turn, [], final=True) == ""
        text += "".join(f"read {call.function.arguments}" for call in parser.tool_calls)
    assert re.findall(r'read \{"a": (\d+)\}', text) == ["71", "72"]


@every_template
def test_a_random_model_makes_valid_calls_in_each_format(babbler, template, format):
    outputs = babble(babbler, template, fond_of=["]"], tools=[BOOK], tool_choice="required")

    for output in outputs:
        assert (output.text, output.finish_reason) == ("", "tool_calls")
        for call in output.tool_calls:
            jsonschema.validate(json.loads(call.function.arguments), BOOK["function"]["parameters"])


@pytest.mark.parametrize("name", ["xml", "mistral", "granite", "braced"])
def test_a_strict_tool_is_optional_in_each_format(babbler, name):
    template, format = TEMPLATES[name]

    # Each sample is to end, and some are to begin a call.
    outputs = babble(babbler, template, [format.start, "]"], 4000, n=48, tools=[BOOK])

    assert {output.finish_reason for output in outputs} == {"stop", "tool_calls"}
    assert not any(format.start in output.text for output in outputs)


@pytest.mark.parametrize(
    "template", [HERMES_TEMPLATE, XML, MISTRAL, PYTHONIC, BRACED], ids=[*"hxmpb"]
)
def test_strict_is_per_tool(babbler, template):
    assert babble(babbler, template, max_tokens=1, tools=[BOOK, TAG])

    outputs = babble(babbler, template, tools=[TAG], tool_choice="required")

    assert {call.function.arguments for o in outputs for call in o.tool_calls} <= {
        '{"tags": []}',
        '{"tags":[]}',
    }
    assert all(output.tool_calls for output in outputs)
    strict = {**TAG, "function": {**TAG["function"], "strict": True}}
    with pytest.raises(RequestError, match="uniqueItems"):
        babble(babbler, template, tools=[strict])


@pytest.mark.parametrize("template", [PYTHONIC, BRACED], ids=["pythonic", "braced"])
def test_optional_keywords_come_in_any_selection(babbler, template):
    some = tool("some", **{name: {"const": 1} for name in "abc"})
    some["function"]["parameters"]["required"] = []

    outputs = babble(babbler, template, tools=[some], tool_choice="required")

    assert all(output.tool_calls for output in outputs)
    given = {"".join(json.loads(c.function.arguments)) for o in outputs for c in o.tool_calls}
    assert len(given) > 2 and given <= {"", "a", "b", "c", "ab", "ac", "bc", "abc"}


def test_lfm2s_format_is_known_by_its_token_if_the_template_is_silent(load, checkpoint):
    llm = load(checkpoint(tokenizer=byte_level(extra_special_tokens=formats.PYTHONIC.markers)))

    text = prepare(llm, template_with(), [ASK, *past_round(71)]).prompt.text

    assert "<|tool_call_start|>[add(a=71)]<|tool_call_end|>" in text


def test_xml_refuses_a_strict_schema_that_it_cannot_keep_to(tiny_llm):
    either = tool("either", strict=True)
    either["function"]["parameters"]["minProperties"] = 1

    with pytest.raises(RequestError, match="'either': minProperties"):
        prepare(tiny_llm, XML, [ASK], tools=[either])


def test_each_of_several_calls_gets_its_own_turn_and_result(tiny_llm):
    text = prepare(tiny_llm, LLAMA3_TEMPLATE, [ASK, *past_round(71, 72)]).prompt.text

    assert re.findall(r"=?7\d", text) == ["71", "=71", "72", "=72"]


def test_a_template_that_knows_tools_may_show_a_result_as_a_users_message(tiny_llm):
    template = DROPS_CALLS.replace("m.role", "m.role | replace('tool', 'user')")

    text = prepare(tiny_llm, template, [ASK, *past_round(71)]).prompt.text

    assert "<s>user\n=71</s>" in text


def test_tools_are_supplied_if_the_template_only_mentions_them(tiny_llm):
    template = "{% for m in messages %}{{ m.content }}{{ m.tools }}{% endfor %}"

    assert "Add two digits." in prepare(tiny_llm, template, [ASK]).prompt.text


def test_tools_are_supplied_without_a_system_message_if_need_be(tiny_llm):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"

    text = prepare(tiny_llm, template + CHAT_TEMPLATE, [ASK]).prompt.text

    assert text.startswith("<s>user\n<tools>") and ASK["content"] in text


@pytest.mark.parametrize("choice", ["auto", "none"])
@pytest.mark.parametrize(
    "template",
    [alternating(CHAT_TEMPLATE), alternating(MISTRAL, "m.role != 'tool' and not m.tool_calls")],
    ids=["all turns", "all but calls"],
)
def test_a_history_fits_a_template_whose_turns_must_alternate(tiny_llm, template, choice):
    said = [{"role": "user", "content": "And then?"}, {"role": "assistant", "content": ""}]
    messages = [ASK, *past_round(71), *said, {"role": "user", "content": "Well?"}]

    text = prepare(tiny_llm, template, messages, tool_choice=choice).prompt.text

    assert re.findall(r"=?71|And then|Well", text) == ["71", "=71", "And then", "Well"]


def test_ids_are_shortened_for_a_template_that_insists(tiny_llm):
    check = "{% if m.tool_calls[0].id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
    template = MISTRAL.replace(EACH, check + EACH)

    assert '[ARGS]{"a": 71}' in prepare(tiny_llm, template, [ASK, *past_round(71)]).prompt.text


@pytest.mark.parametrize(
    "past",
    [
        {"role": "assistant", "content": "5", "reasoning": "Hm."},
        AssistantMessage("5", reasoning_content="Hm.").to_dict(),
    ],
)
def test_past_reasoning_reaches_the_template(tiny_llm, past):
    template = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}|{% endfor %}"

    assert "|Hm.5|" in prepare(tiny_llm, template, [ASK, past, ASK], tools=None).prompt.text
