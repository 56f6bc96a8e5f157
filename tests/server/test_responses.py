"""`/v1/responses`, through the official client, which checks each reply against its types."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from support.replying import ADD, NOW
from support.serving import MODEL

QUESTION = "Name a colour."
ASK = [{"role": "user", "content": QUESTION}]
TOOLS = [{"type": "function", **tool["function"]} for tool in (ADD, NOW)]


class Colour(pydantic.BaseModel):
    name: Literal["red", "blue"]
    warm: bool


def respond(server, input=QUESTION, **options):
    return server.responses.create(model=MODEL, input=input, **{"temperature": 0} | options)


def without_ids(response):
    ids = {"id", "call_id", "parsed_arguments"}
    items = response.model_dump(exclude_none=True, warnings=False)["output"]
    return [{key: value for key, value in item.items() if key not in ids} for item in items]


def test_a_response_is_what_the_chat_route_gives(server):
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    options = {"temperature": 1, "seed": 3, "top_logprobs": 2}
    chat = server.chat.completions.create(
        model=MODEL, messages=messages, max_tokens=5, logprobs=True, **options
    )
    options["extra_body"] = {"seed": options.pop("seed")}

    response = respond(server, instructions="Be brief.", max_output_tokens=5, **options)

    (choice,), (message,) = chat.choices, response.output
    assert response.output_text == choice.message.content
    assert [each.model_dump() for each in message.content[0].logprobs] == [
        each.model_dump() for each in choice.logprobs.content
    ]
    assert response.usage.input_tokens == chat.usage.prompt_tokens
    assert response.usage.output_tokens == chat.usage.completion_tokens
    assert response.usage.input_tokens_details.cached_tokens == 0  # It is under 32 tokens long.


def test_a_response_that_is_cut_off_says_so(tiny_server):
    options = {"max_output_tokens": 3, "extra_body": {"logit_bias": {"100": 100}}}

    whole = respond(tiny_server, **options)
    *_, last = respond(tiny_server, stream=True, **options)

    assert last.type == "response.incomplete"
    for response in (whole, last.response):
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.output_text == "aaa"


def test_an_empty_reply_is_still_a_message(tiny_server):
    response = respond(tiny_server, extra_body={"logit_bias": {"2": 100}})

    assert ([item.type for item in response.output], response.output_text) == (["message"], "")


def test_reasoning_text_and_calls_arrive_alike_whole_and_streamed(caller):
    whole = respond(caller, tools=TOOLS)
    with caller.responses.stream(model=MODEL, input=ASK, tools=TOOLS, temperature=0) as stream:
        events = list(stream)
        streamed = stream.get_final_response()

    reasoning, message, call = whole.output
    assert (reasoning.content[0].text, whole.output_text) == ("Two and three.", "Let me add.")
    assert (call.name, call.arguments) == ("add", '{"a": 2, "b": 3}')
    assert whole.usage.output_tokens_details.reasoning_tokens == 4
    assert without_ids(streamed) == without_ids(whole)

    def joined(kind):
        return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")

    assert joined("reasoning_text") == reasoning.content[0].text
    assert joined("output_text") == message.content[0].text
    assert joined("function_call_arguments") == call.arguments
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in streamed.output]


def test_each_event_is_named_by_its_type(tiny_server):
    body = {"input": "Hi", "stream": True, "max_output_tokens": 2}

    *events, rest = tiny_server.call("/v1/responses", body)[1].split("\n\n")

    pairs = [event.split("\n") for event in events]
    assert rest == "" and pairs[0][0] == "event: response.created"
    assert all(name == f"event: {json.loads(data[6:])['type']}" for name, data in pairs)


def test_output_sent_back_with_a_result_is_the_same_conversation_as_in_chat(caller):
    first = respond(caller, tools=TOOLS)
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "5"}
    function = {"name": call.name, "arguments": call.arguments}
    reply = {"role": "assistant", "content": first.output_text}
    reply["tool_calls"] = [{"id": call.call_id, "type": "function", "function": function}]
    messages = [*ASK, reply, {"role": "tool", "tool_call_id": call.call_id, "content": "5"}]
    chat = caller.chat.completions.create(model=MODEL, messages=messages, tools=[ADD, NOW])

    usage = respond(caller, [*ASK, *first.output, result], tools=TOOLS).usage

    # Only the same tokens are found in the cache.
    assert usage.input_tokens == chat.usage.prompt_tokens
    assert usage.input_tokens_details.cached_tokens == (usage.input_tokens - 1) // 32 * 32


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "now"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "now"}],
        },
    ],
    ids=["named", "allowed"],
)
def test_a_chosen_tool_is_enforced(tiny_server, choice):
    response = respond(tiny_server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)

    assert [(item.type, item.name) for item in response.output] == [("function_call", "now")]


def test_the_client_parses_a_response_into_its_pydantic_model(tiny_server):
    options = {"model": MODEL, "input": QUESTION, "text_format": Colour}

    whole = tiny_server.responses.parse(**options)
    with tiny_server.responses.stream(**options) as stream:
        streamed = stream.get_final_response()

    assert isinstance(whole.output_parsed, Colour) and isinstance(streamed.output_parsed, Colour)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "keeps no state"),
        ({"conversation": "conv_1"}, "keeps no state"),
        ({"background": True}, "keeps no state"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "keeps no state"),
        ({"tools": [{"type": "web_search"}]}, "no hosted tools"),
        ({"tool_choice": {"type": "file_search"}}, "no hosted tools"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ({"input": [{"type": "function_call", "name": "add"}]}, "input.0.arguments"),
        ({"input": []}, "no message"),
        ({"truncation": "auto"}, "truncation"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "text", "schema": {}}}}, "text.format"),
        ({"strategy": "os:getcwd"}, "strategy: must be one of"),
    ],
)
def test_what_cannot_be_done_is_a_400_that_says_why(tiny_server, fields, cause):
    status, text = tiny_server.call("/v1/responses", {"input": "Hi"} | fields)

    assert status == 400 and cause in json.loads(text)["error"]["message"]


def test_no_response_can_be_fetched_later(tiny_server):
    response = respond(tiny_server, max_output_tokens=1, store=True)

    with pytest.raises(openai.NotFoundError, match="keeps no state"):
        tiny_server.responses.retrieve(response.id)


def test_an_error_in_the_middle_of_a_stream_reaches_the_client(tiny_server):
    impossible = {"guided_decoding": {"regex": "ba"}, "stop_token_ids": [3 + ord("a")]}

    with pytest.raises(openai.APIError, match="no token"):
        list(respond(tiny_server, stream=True, extra_body=impossible))
    text = tiny_server.call("/v1/responses", {"input": "Hi", "stream": True} | impossible)[1]
    assert text.split("\n\n")[-2].startswith("event: response.failed")


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_can_be_the_outcome_of_a_vote(tiny_server, stream):
    fields = {"strategy": "vote", "samples": 5, "guided_decoding": {"regex": "It is [12]"}}

    reply = respond(tiny_server, temperature=1, stream=stream, extra_body=fields)

    response = list(reply)[-1].response if stream else reply
    votes = response.strategy_metadata["votes"]
    assert response.output_text == f"It is {votes[0][0]}"
    assert sum(count for _, count in votes) == 5


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["namespace", "custom"])
def test_the_tools_that_a_client_runs_are_called_and_taken_back(server, kind, stream):
    tool = {"type": "custom", "name": "note", "description": "Leave a note of one word."}
    if kind == "namespace":
        tool = {"type": kind, "name": "sums", "description": "Arithmetic.", "tools": TOOLS[:1]}
    options = {"tools": [tool], "parallel_tool_calls": False, "max_output_tokens": 200}

    response = respond(server, tool_choice="required", stream=stream, **options)

    (call,) = (list(response)[-1].response if stream else response).output
    if kind == "custom":
        assert (call.type, call.name, type(call.input)) == ("custom_tool_call", "note", str)
    else:
        assert (call.name, call.namespace, [*json.loads(call.arguments)]) == (
            "add",
            "sums",
            [*"ab"],
        )
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done."}
    again = respond(server, [*ASK, call, result], **options | {"max_output_tokens": 1})
    assert (
        again.usage.input_tokens
        > respond(server, **options | {"max_output_tokens": 1}).usage.input_tokens
    )
