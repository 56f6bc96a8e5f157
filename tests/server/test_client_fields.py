"""What common clients send beyond the basics, and what browsers ask."""

import json

import openai
import pytest
from support.replying import ADD
from support.serving import MODEL, serving

ASK = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"
PAGE = "http://localhost:3000"
JSON = {"Content-Type": "application/json"}


def chat(server, messages=ASK, **options):
    defaults = {"max_tokens": 20, "temperature": 0}
    return server.chat.completions.create(model=MODEL, messages=messages, **defaults | options)


def test_hints_change_nothing(tiny_server):
    hints = {"verbosity": "low", "prediction": {"type": "content", "content": "Hello"}}
    hints["prompt_cache_options"] = {"mode": "implicit"}

    assert chat(tiny_server, extra_body=hints).choices == chat(tiny_server).choices


def test_a_null_result_and_a_refusal_are_read_as_text(tiny_server):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}

    def answer(result, refusal):
        turns = [{"role": "assistant", "tool_calls": [call]}]
        turns += [{"role": "tool", "tool_call_id": "1", "content": result}]
        reply = chat(tiny_server, [*ASK, *turns, {"role": "assistant", **refusal}, *ASK])
        return reply.usage.prompt_tokens, reply.choices

    plain = answer("", {"content": "No."})
    assert answer(None, {"content": [{"type": "refusal", "refusal": "No."}]}) == plain
    assert answer(None, {"content": None, "refusal": "No."}) == plain


def test_functions_are_tools_in_the_older_form(caller):
    older = {"functions": [ADD["function"]]}
    (choice,) = chat(caller, **older).choices
    chunks = [chunk.choices[0] for chunk in chat(caller, stream=True, **older)]
    result = {"role": "function", "name": "add", "content": "5"}

    after = chat(caller, [*ASK, choice.message, result], **older)

    call = choice.message.function_call
    assert (call.name, choice.finish_reason) == ("add", "function_call")
    assert [c.delta.function_call.name for c in chunks if c.delta.function_call] == ["add"]
    (newer,) = chat(caller, tools=[ADD]).choices
    result = {"role": "tool", "tool_call_id": newer.message.tool_calls[0].id, "content": "5"}
    expected = chat(caller, [*ASK, newer.message, result], tools=[ADD])
    assert after.usage.prompt_tokens == expected.usage.prompt_tokens


def test_what_cannot_be_enforced_is_passed_over_only_if_not_strict(tiny_server):
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 2, "uniqueItems": True}

    def reply(strict):
        described = {"name": "ones", "schema": schema, "strict": strict}
        return chat(tiny_server, response_format={"type": "json_schema", "json_schema": described})

    assert json.loads(reply(False).choices[0].message.content) in ([], [1], [1, 1])
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        reply(True)


def test_a_guide_may_come_under_vllms_name_or_under_both(tiny_server):
    guide = {"choice": ["yes"]}
    for names in (["structured_outputs"], ["structured_outputs", "guided_decoding"]):
        reply = chat(tiny_server, extra_body=dict.fromkeys(names, guide))
        assert reply.choices[0].message.content == "yes"

    with pytest.raises(openai.BadRequestError, match="differs from guided_decoding"):
        chat(
            tiny_server, extra_body={"structured_outputs": guide, "guided_decoding": {"regex": "a"}}
        )


def test_the_stream_helper_keeps_no_part_of_the_token_ids(tiny_server):
    options = {"model": MODEL, "messages": ASK, "max_tokens": 6, "n": 3, "seed": 0}
    whole = tiny_server.chat.completions.create(**options)

    with tiny_server.chat.completions.stream(**options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot

    for choice, expected in zip(streamed.choices, whole.choices, strict=True):
        assert choice.message.content == expected.message.content
        assert getattr(choice, "token_ids", None) is None


def test_usage_can_come_with_every_chunk(tiny_server):
    options = {"include_usage": True, "continuous_usage_stats": True}

    chunks = chat(tiny_server, max_tokens=3, stream=True, stream_options=options)

    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 1, 2, 3, 3]


@pytest.mark.parametrize("size", [9000, 60_000], ids=["tokens", "characters"])
@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "vote"])
def test_a_prompt_that_is_too_long_has_the_code_that_clients_look_for(tiny_server, route, size):
    text = "a" * size
    messages = {"messages": [{"role": "user", "content": text}]}
    body = {"completions": {"prompt": text}, "responses": {"input": text}}.get(route, messages)
    if route == "vote":
        route, body = "chat/completions", body | {"strategy": "vote"}

    status, reply = tiny_server.call(f"/v1/{route}", body)

    assert (status, json.loads(reply)["error"]["code"]) == (400, "context_length_exceeded")


def test_an_error_that_only_quotes_the_words_has_no_such_code(tiny_server):
    _, too_long = tiny_server.call("/v1/completions", {"prompt": "a" * 9000})
    words = json.loads(too_long)["error"]["message"]
    body = {"prompt": "a", "guided_decoding": {"regex": f"({words}"}}

    status, reply = tiny_server.call("/v1/completions", body)

    error = json.loads(reply)["error"]
    assert words in error["message"]
    assert (status, error["code"]) == (400, None)


def test_upstreams_cache_hints_and_token_counts_are_answered(tiny_server):
    hint = {"model": MODEL, "prefixes": [[5, 6]], "num_tokens_to_keep": [1]}

    assert tiny_server.call("/_control/kv_cache/truncate_tokens", hint)[0] == 200
    assert json.loads(tiny_server.call("/_internal/tokenize", {"prompt": "abc"})[1])["count"] == 3


def as_browser(server, method, origin, **headers):
    """(status, the origin that may read the reply)."""
    body = {"messages": ASK, "max_tokens": 1} if method == "POST" else None
    connection = server.send(CHAT, body, {"Origin": origin, **headers}, method=method)
    try:
        response = connection.getresponse()
        return response.status, response.getheader("Access-Control-Allow-Origin")
    finally:
        connection.close()


def test_only_an_allowed_page_may_call_the_server(tiny_server, tiny_dir):
    key = {"Authorization": "Bearer secret"}
    preflight = {"Access-Control-Request-Method": "POST"}
    preflight["Access-Control-Request-Headers"] = "authorization,content-type,x-stainless-os"

    assert as_browser(tiny_server, "OPTIONS", PAGE, **preflight)[1] is None
    assert as_browser(tiny_server, "POST", PAGE, **key) == (403, None)
    # Such a body has passed a preflight, which a proxy may have answered.
    assert as_browser(tiny_server, "POST", PAGE, **key, **JSON) == (200, None)
    with serving(tiny_dir, "--api-key", "secret", "--allow-origin", PAGE) as server:
        assert as_browser(server, "OPTIONS", PAGE, **preflight) == (200, PAGE)
        assert as_browser(server, "POST", PAGE, **key) == (200, PAGE)
        assert as_browser(server, "POST", PAGE) == (401, PAGE)
        assert as_browser(server, "POST", "http://localhost:3001", **key) == (403, None)
