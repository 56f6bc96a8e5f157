"""A real server under mixed traffic and bad clients. `make soak` runs the long version."""

import json
import os
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.processes import not_on_windows
from support.serving import serving
from support.waiting import HANG_SECONDS, wait_until

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 160))
CLIENTS = 12
POOL_PAGES = 12
# The allocator keeps some of what it has freed, whatever the number of requests.
MEMORY_SLACK = 32 << 20
CHAT, COMPLETE, RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
FATES = ["whole"] * 16 + ["stream"] * 12 + ["drop"] * 6 + ["leave"] * 3 + ["bad"] * 4 + ["stall"]
FAULTS = [{"temperature": -1.0}, {"stop": [""]}, {"guided_decoding": {"regex": "("}}, {"x": 0}]
FAULTS += [{"stop": [0] * 100_000}, {"guided_decoding": {"regex": "a?" * 50_000}}]
FAULTS += [{"guided_decoding": {"json": {"properties": dict.fromkeys(range(5000), True)}}}]
MALFORMED = [b"", b"[" * 200_000, b'{"prompt": "\xff"}', b'{"messages": [{"role": "user"']
GUIDES = [
    {"regex": "The answer, as you can see, is [0-9]{1,3}"},
    {"choice": ["the first of them", "the second of them"]},
    {"json": {"properties": {"is_it_true": {"type": "boolean"}}, "required": ["is_it_true"]}},
]
# More than the buffers between two sockets hold. Unseeded, so that the store cannot serve it.
FLOOD = {"prompt": "a", "stream": True, "n": 4, "max_tokens": 100, "ignore_eos": True}
FLOOD |= {"logprobs": 20}


def random_request(rng):
    # Few distinct words, so that prefixes collide and guesses come true.
    text = "one two " * rng.randrange(8) + " ".join(rng.choices(["one", "two"], k=3))
    body = {"max_tokens": rng.randrange(1, 48), "seed": rng.randrange(1000)}
    body["temperature"] = rng.choice([0.0, 0.8, 1.2])
    if rng.random() < 0.4:
        body["guided_decoding"] = rng.choice(GUIDES)
    path = rng.choice([CHAT, COMPLETE, RESPOND])
    if path != RESPOND:
        body["n"] = rng.choice([1, 1, 2])
    if path == COMPLETE:
        return path, body | {"prompt": text}
    if rng.random() < 0.3:
        body |= {"strategy": rng.choice(["vote", "best-of-n"]), "samples": 3}
    return path, body | {"input" if path == RESPOND else "messages": [as_user(text)]}


def as_user(text):
    return {"role": "user", "content": text}


def answer_in(path, text, *, stream):
    """Each choice's text and its endings, of which a stream too must have exactly one."""
    lines = [line[6:] for line in text.splitlines() if line.startswith("data: ")]
    if stream and path != RESPOND:
        assert lines.pop() == "[DONE]"
    bodies = list(map(json.loads, lines if stream else [text]))
    if path == RESPOND:
        states = [body["response"] for body in bodies if "response" in body] if stream else bodies
        parts = [part["text"] for item in states[-1]["output"] for part in item["content"]]
        deltas = [body["delta"] for body in bodies if "delta" in body]
        endings = [state["status"] for state in states if state["status"] != "in_progress"]
        return "".join(deltas if stream else parts), endings
    choices = {}
    for choice in (choice for body in bodies for choice in body["choices"]):
        before, endings = choices.get(choice["index"], ("", []))
        new = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get(
            "content"
        )
        choices[choice["index"]] = before + (new or ""), endings + [choice["finish_reason"]]
    return {index: (text, [*filter(None, ends)]) for index, (text, ends) in choices.items()}


class Traffic:
    def __init__(self, server, catalogue):
        self.server, self.catalogue = server, catalogue
        self.fates = Counter()

    def one_client(self, seed):
        rng, server = random.Random(seed), self.server
        # The catalogue opens gradually, so that the store never has all of it.
        known = self.catalogue[: 4 + len(self.catalogue) * seed // REQUESTS]
        fate, (path, body, alone) = rng.choice(FATES), rng.choice(known)
        if fate == "bad":
            faulty = rng.choice([*(body | fault for fault in FAULTS), *MALFORMED])
            assert server.call(path, faulty)[0] == 400
            assert server.call("/health")[0] == 200
        elif fate == "stall":
            self.stall()
        elif fate in ("drop", "leave"):
            body = body | {"stream": fate == "drop", "seed": rng.choice([body["seed"], None])}
            with closing(server.send(path, body)) as connection:
                if fate == "drop":
                    assert connection.getresponse().read(1)
        else:
            status, text = server.call(path, body | {"stream": fate == "stream"})
            assert status == 200, text
            assert answer_in(path, text, stream=fate == "stream") == alone, body
        return fate

    def stall(self):
        """Read nothing, until the server has dropped the connection."""
        with closing(HTTPConnection("127.0.0.1")) as connection:
            connection.sock = narrow = socket.socket()
            narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            narrow.settimeout(HANG_SECONDS)
            narrow.connect(("127.0.0.1", self.server.port))
            connection.request("POST", COMPLETE, json.dumps(FLOOD))
            assert narrow.recv(1)
            wait_until(lambda: was_reset(narrow))

    def run(self, seeds):
        with ThreadPoolExecutor(CLIENTS) as clients:
            self.fates.update(clients.map(self.one_client, seeds))
        self.server.wait_until_idle()


def was_reset(client):
    return client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0


def endings(server):
    """How many generating requests have ended with each status."""
    counts = Counter()
    for family in text_string_to_metric_families(server.call("/metrics")[1]):
        for name, labels, value, *_ in family.samples:
            if name == "scaffold_cpu_requests_total" and labels["route"].startswith("/v1/"):
                counts[labels["status"]] += int(value)
    return counts


@pytest.mark.timeout(300 + REQUESTS // 5)
@not_on_windows("reset that a client can see without reading")
def test_every_request_ends_once_as_it_would_alone_and_nothing_is_left_behind(
    tiny_dir, tiny_llm, tmp_path
):
    requests = [random_request(random.Random(seed)) for seed in range(20 + REQUESTS // 8)]
    with serving(tiny_dir, "--no-speculation", "--no-prefix-caching", "--threads", "1") as solo:
        catalogue = [
            (path, body, answer_in(path, solo.call(path, body)[1], stream=False))
            for path, body in requests
        ]

    options = ["--client-timeout", "1", "--sample-store", tmp_path / "store"]
    options += ["--kv-cache-bytes", str(POOL_PAGES * tiny_llm.model_info.kv_page_bytes)]
    with serving(tiny_dir, *options, "--draft-model", tiny_dir) as server:
        process, traffic = psutil.Process(server.process.pid), Traffic(server, catalogue)
        traffic.run(range(REQUESTS // 4))
        memory, threads, files = process.memory_info().rss, process.num_threads(), process.num_fds()

        traffic.run(range(REQUESTS // 4, REQUESTS))

        fates, statuses = traffic.fates, endings(server)
        assert set(fates) == set(FATES)
        assert statuses.total() == REQUESTS and set(statuses) <= {"200", "400", "499"}
        assert statuses["400"] == fates["bad"] and statuses["499"] <= fates["leave"]
        assert server.log().count("dropped a client") == fates["stall"]
        for name in ("preemptions", "cached_tokens", "accepted_tokens", "replayed_tokens"):
            assert server.metric(f"{name}_total") > 0, name
        assert server.call("/health")[0] == 200
        wait_until(lambda: process.num_threads() <= threads and process.num_fds() <= files)
        growth = process.memory_info().rss - memory
        print(f"{dict(fates)}; memory grew by {growth / 2**20:.1f} MiB; {threads} threads")
        assert growth < MEMORY_SLACK
