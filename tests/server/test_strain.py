"""No request costs more than it should, or learns what it should not."""

import json
import re
import sys
from pathlib import Path

import pytest
from support.serving import serving

CHAT, COMPLETE, RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
MANY = 300_000


@pytest.fixture(scope="module")
def server(tiny_dir):
    with serving(tiny_dir, "--allow-host", "Models.example") as server:
        yield server


def peak_megabytes(server):
    if sys.platform != "linux":
        pytest.skip("the peak is read from /proc")
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) >> 10


def with_schema(schema, **more):
    described = {"schema": schema, **more}
    return HI | {"response_format": {"type": "json_schema", "json_schema": described}}


OVERSIZED = {
    "messages": (CHAT, {"messages": [0] * MANY}, "messages"),
    "turns": (CHAT, {"messages": HI["messages"] * 20_000}, "at most 10000"),
    "tools": (RESPOND, {"input": "a", "tools": [0] * MANY}, "tools"),
    "input": (RESPOND, {"input": [0] * MANY}, "input"),
    "stop": (CHAT, HI | {"stop": [0] * MANY}, "stop"),
    "ids": ("/detokenize", {"tokens": ["a"] * MANY}, "tokens"),
    "fields": (CHAT, dict.fromkeys(map(str, range(MANY // 2)), 0), "the limit is 256"),
    "biases": (CHAT, HI | {"logit_bias": dict.fromkeys(map(str, range(99_999)), "")}, "at most"),
    "scores": (COMPLETE, {"prompt": "a" * 2000, "echo": True, "logprobs": 20, "n": 64}, "scores"),
    "properties": (
        CHAT,
        with_schema({"properties": {f"p{n}": {} for n in range(10_000)}}),
        "10000 optional properties",
    ),
    "regex": (CHAT, HI | {"guided_decoding": {"regex": "a?" * 100_000}}, "the limit is 4096"),
    "rule": (
        CHAT,
        HI | {"guided_decoding": {"grammar": f'start: {"x? " * 80_000}\nx: "a"'}},
        "the limit is 4096",
    ),
}


@pytest.mark.parametrize(("path", "body", "cause"), OVERSIZED.values(), ids=OVERSIZED)
def test_what_is_oversized_is_refused_cheaply(server, path, body, cause):
    before = peak_megabytes(server)
    status, reply = server.call(path, body)
    assert status == 400 and cause in reply
    assert peak_megabytes(server) - before < 100


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *(
            (name, 200)
            for name in ("localhost:1", "a.localhost", "[::1]:8000", "models.example:443")
        ),
        *(
            (name, 403)
            for name in ("rebound.example:8000", "localhost.example", "127.0.0.1.example")
        ),
    ],
)
def test_a_loopback_server_answers_only_to_its_own_names(server, host, status):
    assert server.call("/v1/models", headers={"Host": host})[0] == status


def test_cached_tokens_do_not_tell_a_right_guess_from_a_wrong_one(server):
    def cached(code):
        body = {"prompt": f"{'Hello. ' * 10}My code is {code}", "max_tokens": 1}
        return json.loads(server.call(COMPLETE, body)[1])["usage"]["prompt_tokens_details"]

    cached("4821")
    assert cached("3!") == cached("4!") == cached("48!") == {"cached_tokens": 64}


def test_a_schema_is_strict_only_if_it_says_so(server):
    schema = {"type": "array", "uniqueItems": True}
    assert server.call(CHAT, with_schema(schema))[0] == 200
    assert server.call(CHAT, with_schema(schema, strict=True))[0] == 400


def test_a_response_whose_chat_would_be_oversized_is_refused(server):
    body = {"input": HI["messages"] * 10_000, "instructions": "One more."}
    assert server.call(RESPOND, body)[0] == 400
