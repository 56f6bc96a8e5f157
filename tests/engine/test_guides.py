"""Guided outputs match their guide, alone and among other requests."""

import asyncio
import copy
import enum
import json
import pickle
import re
import threading
from dataclasses import replace

import jsonschema
import pydantic
import pytest
from scaffold_cpu import LLM, EngineError, GuidedDecodingParams, RequestError, SamplingParams
from scaffold_cpu.scaffolding import CpuWorker, GenerationTask
from support.checkpoints import write_checkpoint
from support.vocabularies import EOS, byte_ids, sentencepiece
from support.waiting import run_python


class Mood(enum.Enum):
    GLAD = "glad"
    SAD = "sad"


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=6)
    mood: Mood
    legs: int | None = pydantic.Field(ge=0, le=8)
    model_config = pydantic.ConfigDict(extra="forbid")


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = {
    "pydantic": Pet.model_json_schema(),
    "numbers": closed(
        x={"type": "integer", "minimum": -20, "maximum": 300, "multipleOf": 5},
        ok={"type": "boolean"},
    ),
    "array": {"type": "array", "items": {"enum": ["é", 'a"b', 1, None]}, "maxItems": 4},
    "strings": closed(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
        note={"type": "string", "minLength": 1, "maxLength": 5},
    ),
    "recursive": {
        "type": "array",
        "items": {"anyOf": [{"const": 0}, {"$ref": "#"}]},
        "maxItems": 2,
    },
}


def guided(max_tokens=64, n=8, **guide):
    guide = GuidedDecodingParams(**guide)
    return SamplingParams(max_tokens=max_tokens, n=n, temperature=1, seed=0, guided_decoding=guide)


def texts(llm, params):
    outputs = llm.generate("Answer:", params).outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


# The random model tries whatever the grammar allows, where the real one keeps to the usual.
@pytest.mark.parametrize(("model", "max_tokens"), [("llm", 64), ("tiny_llm", 200)])
def test_200_samples_under_five_schemas_validate_or_run_out_of_tokens(request, model, max_tokens):
    params = [guided(max_tokens, n=40, json=schema) for schema in SCHEMAS.values()]

    results = request.getfixturevalue(model).generate(["Some JSON:\n"] * len(params), params)

    assert sum(len(result.outputs) for result in results) == 200
    for schema, result in zip(SCHEMAS.values(), results, strict=True):
        whole = [output.text for output in result.outputs if output.finish_reason != "length"]
        assert len(whole) >= 20
        assert len(set(whole)) > 1
        for text in whole:
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "form", [Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema())]
)
def test_a_schema_may_be_a_model_a_dict_or_text(tiny_llm, form):
    pets = [Pet.model_validate_json(text) for text in texts(tiny_llm, guided(200, json=form))]

    assert {pet.mood for pet in pets} == set(Mood)


def test_json_object_gives_an_object(tiny_llm):
    params = replace(guided(400, json_object=True), logit_bias=dict.fromkeys(byte_ids('"}'), 4))

    assert all(isinstance(json.loads(text), dict) for text in texts(tiny_llm, params))


@pytest.mark.parametrize("options", [{}, {"x-guidance": {"lenient": True}}], ids=str)
def test_a_model_that_loves_whitespace_cannot_pad(tiny_llm, options):
    params = guided(json=closed(a={"const": 1}, b={"type": "array", "const": [1, 2]}) | options)
    params.logit_bias = dict.fromkeys(byte_ids(" \n\t\r"), 100)

    assert set(texts(tiny_llm, params)) == {'{"a": 1, "b": [1, 2]}'}


@pytest.mark.parametrize("pattern", [r"[0-9]{3}/[a-c]{1,3}", "(yes|no)\n", "[α-ω]{3}🦙", "a+b?"])
def test_a_regex_is_matched_whole(tiny_llm, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(tiny_llm, guided(regex=pattern)))


def test_every_choice_can_be_reached_and_stays_plain_text(tiny_llm):
    choices = ["a", "ab", 'q"\\\n', "/.*/", "<s>", "🦙", "\x7f\x00", ""]

    assert set(texts(tiny_llm, guided(n=128, choice=choices))) == set(choices)


def test_a_grammar_keeps_brackets_balanced(tiny_llm):
    for text in texts(tiny_llm, guided(grammar='start: "(" start ")" | "x"')):
        depth = text.count("(")
        assert text == "(" * depth + "x" + ")" * depth


def test_a_grammar_can_name_a_special_token(tiny_llm):
    params = replace(guided(grammar='start: "a" <s> "b"'), skip_special_tokens=False)

    assert set(texts(tiny_llm, params)) == {"a<s>b"}


def test_a_sentencepiece_vocabulary_keeps_its_spaces(tmp_path):
    with LLM(write_checkpoint(tmp_path, tokenizer=sentencepiece())) as llm:
        choices = [" Paris", "Paris é"]
        assert set(texts(llm, guided(n=32, choice=choices))) == set(choices)


def test_the_end_token_is_allowed_only_once_the_output_is_valid(tiny_llm):
    params = replace(guided(regex="a{3,}"), logit_bias={EOS: 100})

    assert set(texts(tiny_llm, params)) == {"aaa"}
    assert set(texts(tiny_llm, replace(params, min_tokens=5))) == {"aaaaa"}


def test_a_finished_grammar_ends_the_sample_even_if_end_tokens_are_ignored(tiny_llm):
    assert set(texts(tiny_llm, replace(guided(choice=["ab"]), ignore_eos=True))) == {"ab"}


def test_the_last_allowed_token_may_finish_the_grammar(tiny_llm):
    assert set(texts(tiny_llm, guided(max_tokens=2, choice=["ab"]))) == {"ab"}


def test_a_guide_leaves_logprobs_as_the_models_own(tiny_llm):
    params = replace(guided(n=1, choice=["z"]), logprobs=0)
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)

    forced = tiny_llm.generate("Answer:", params).outputs[0].logprobs[0]

    assert forced == tiny_llm.generate("Answer:z", scoring).outputs[0].prompt_logprobs[-1]


def test_guided_and_free_requests_share_a_batch_without_changing_each_other(tiny_llm):
    free = SamplingParams(max_tokens=40, temperature=1, seed=3)
    params = [guided(json=Pet), free, guided(regex="[a-z]{20}"), free]

    together = tiny_llm.generate(["Go:"] * 4, params)

    assert [r.outputs for r in together] == [tiny_llm.generate("Go:", p).outputs for p in params]


@pytest.mark.parametrize(
    ("guide", "cause"),
    [
        ({"json": "{"}, "not JSON"),
        ({"json": "[]"}, "JSON schema"),
        ({"json": {"const": {1, 2}}}, "not JSON"),
        ({"json": {"type": "wrong"}}, "wrong"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"regex": "("}, "regex"),
        ({"regex": "a" * 300_000}, "the limit is"),
        ({"choice": ["a" * 1000] * 300}, "the limit is"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": "start: <absent>"}, "absent"),
        ({"grammar": ""}, "guided_decoding"),
        ({"grammar": "start: " + "(" * 20_000 + '"a"' + ")" * 20_000}, "guided_decoding"),
        ({"regex": "(" * 20_000 + "a" + ")" * 20_000}, "guided_decoding"),
    ],
)
def test_a_bad_guide_fails_only_its_own_request(tiny_llm, guide, cause):
    neighbour = tiny_llm.generate_async("Go:", SamplingParams(max_tokens=50, ignore_eos=True))

    with pytest.raises(RequestError, match=cause):
        tiny_llm.generate("Go:", guided(**guide))

    assert len(neighbour.result().outputs[0].token_ids) == 50


def test_a_guide_that_leaves_no_token_fails_only_its_own_request(tiny_llm):
    params = replace(guided(choice=["ab"]), logit_bias={byte_ids("b")[0]: float("-inf")})

    with pytest.raises(EngineError, match="no token"):
        tiny_llm.generate("Go:", params)

    assert set(texts(tiny_llm, guided(choice=["ab"]))) == {"ab"}


@pytest.mark.parametrize(
    "fields",
    [{}, {"regex": "a", "choice": ["a"]}, {"choice": "ab"}, {"choice": []}, {"regex": 1}],
)
def test_a_malformed_guide_is_refused_at_once(fields):
    with pytest.raises(RequestError, match="guided_decoding"):
        GuidedDecodingParams(**fields)


def test_a_dict_is_not_taken_for_a_guide(tiny_llm):
    with pytest.raises(RequestError, match="must be a GuidedDecodingParams"):
        tiny_llm.generate("Go:", SamplingParams(guided_decoding={"regex": "a"}))


def test_a_guide_survives_copying_and_pickling():
    params = guided(json=SCHEMAS["numbers"])

    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params


def test_a_task_is_guided_and_its_grammar_compiles_off_the_event_loop(tiny_llm):
    threads = []

    class Noted(Pet):
        @classmethod
        def model_json_schema(cls):
            threads.append(threading.current_thread())
            return Pet.model_json_schema()

    task = GenerationTask(input_str="Go:", max_tokens=200)
    task.custom_sampling_params = {"guided_decoding": GuidedDecodingParams(json=Noted)}

    asyncio.run(CpuWorker(tiny_llm).run_task(task))

    assert Pet.model_validate_json(task.output_str)
    assert threads and threading.current_thread() not in threads


def test_no_chain_of_references_or_rules_kills_the_process(model_dir):
    program = """
        import sys
        from scaffold_cpu import LLM, GuidedDecodingParams, RequestError, SamplingParams

        def links(count, link):
            schemas = {f"d{n}": link({"$ref": f"#/d{n + 1}"}) for n in range(count)}
            return {"json": {"$ref": "#/d0", **schemas, f"d{count}": {"type": "integer"}}}

        def rules(count, name):
            chain = "".join(f"{name}{n}:{name}{n + 1}\\n" for n in range(count))
            return {"grammar": f'start:{name}0\\n{chain}{name}{count}:"x"'}

        def nested(schema, depth=100):
            return {"items": nested(schema, depth - 1)} if depth else schema

        guides = [
            links(3500, lambda to: {"type": "object", "properties": {"a": to}}),
            links(9000, lambda to: to),
            links(240, nested),
            rules(18_000, "a"),
            rules(18_000, "A"),
        ]
        with LLM(sys.argv[1]) as llm:
            for guide in guides:
                params = SamplingParams(max_tokens=2, guided_decoding=GuidedDecodingParams(**guide))
                try:
                    print(llm.generate("Hi", params).outputs[0].text[0])
                except RequestError as error:
                    print("too long" if "the limit is" in str(error) else "refused")
    """
    process = run_python(program, model_dir)

    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == ["{", "refused", "refused", "x", "x"]


def test_the_bounds_of_int64_are_taken(tiny_llm):
    schema = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    params = SamplingParams(max_tokens=30, guided_decoding=GuidedDecodingParams(json=schema))
    assert abs(int(tiny_llm.generate("a", params).outputs[0].text)) < 2**63
