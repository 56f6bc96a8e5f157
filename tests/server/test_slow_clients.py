"""No client, however slow, delays another or keeps its place."""

import json
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import IncompleteRead
from types import SimpleNamespace

import psutil
import pytest
from scaffold_cpu import EngineError
from scaffold_cpu.server.jobs import Threads
from scaffold_cpu.server.monitoring import Health
from support.processes import IS_WINDOWS, not_on_windows
from support.serving import serving
from support.waiting import HANG_SECONDS, wait_until

COMPLETE = "/v1/completions"
SHORT = {"prompt": "Hi", "max_tokens": 2}
FLOOD = {"prompt": "Once", "max_tokens": None, "ignore_eos": True, "stream": True, "n": 16}


@pytest.fixture(scope="module")
def impatient(tiny_dir):
    with serving(tiny_dir, "--client-timeout", "1", "--max-queue", "32") as server:
        yield server


def drops(server):
    return server.log().count("dropped a client")


def test_unread_streams_lose_their_places_though_the_engine_is_done_with_them(impatient):
    before = drops(impatient)
    body = FLOOD | {"max_tokens": 500, "logprobs": 5}
    with closing(impatient.send(COMPLETE, body)), closing(impatient.send(COMPLETE, body)):
        wait_until(lambda: drops(impatient) == before + 2)

        impatient.wait_until_idle()
        assert impatient.call(COMPLETE, SHORT | {"n": 32})[0] == 200


def test_reading_a_little_now_and_then_does_not_keep_a_place(impatient):
    before = drops(impatient)
    with closing(impatient.send(COMPLETE, FLOOD | {"max_tokens": 1500, "logprobs": 20})) as slow:
        response = slow.getresponse()

        # On Windows, asyncio ends the stream before it resets the connection.
        with pytest.raises(
            (IncompleteRead, ConnectionResetError) if IS_WINDOWS else ConnectionResetError
        ):
            while response.read(2048):
                time.sleep(0.005)

    assert drops(impatient) == before + 1
    impatient.wait_until_idle()


@not_on_windows("limit on what the kernel takes of one write")
def test_an_unread_whole_reply_is_not_kept(impatient):
    before = drops(impatient)
    body = FLOOD | {"stream": False, "max_tokens": 200, "logprobs": 20}
    with closing(impatient.send(COMPLETE, body)):
        wait_until(lambda: drops(impatient) > before)

    impatient.wait_until_idle()


def test_a_client_that_keeps_up_may_take_any_time(impatient):
    before = drops(impatient)
    with closing(impatient.send(COMPLETE, FLOOD | {"stream": False})) as waiting:
        wait_until(lambda: impatient.metric("running"))
        # Its patience has run out by the time that a silent connection's has.
        with socket.create_connection(("127.0.0.1", impatient.port), HANG_SECONDS) as silent:
            assert silent.recv(1) == b""

        assert impatient.metric("running") == 16 or waiting.getresponse().status == 200
    assert drops(impatient) == before
    impatient.wait_until_idle()


def test_a_request_that_never_ends_loses_its_connection(impatient):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    starts = [b"", head, head + b"Content-Length: 9\r\n\r\n{"]
    clients = [
        socket.create_connection(("127.0.0.1", impatient.port), HANG_SECONDS) for _ in starts
    ]
    for client, start in zip(clients, starts, strict=True):
        client.sendall(start)

    for client in clients:
        with client:
            assert client.recv(1) == b""


def test_others_are_served_beside_a_stalled_stream_whose_backlog_is_bounded(tiny_dir):
    with serving(tiny_dir, "--client-timeout", "3600") as server:
        with closing(server.send(COMPLETE, FLOOD | {"n": 60})):
            wait_until(lambda: server.metric("generated_tokens_total") > 5000)
            assert server.call("/health")[0] == server.call(COMPLETE, SHORT)[0] == 200

            wait_until(lambda: "tokens behind" in server.log())
            server.wait_until_idle()
        assert server.metric("generated_tokens_total") < 60 * 8000 / 2


def test_large_bodies_leave_the_threads_to_small_ones():
    threads, release = Threads(), threading.Event()
    large = [threads.submit_for(bytes(1 << 20), release.wait) for _ in range(16)]
    try:
        assert threads.submit_for(b"{}", lambda: "served").result(HANG_SECONDS) == "served"
        assert not any(each.done() for each in large)
    finally:
        release.set()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on address space")
def test_a_crowd_costs_no_threads_and_the_excess_is_refused(tiny_dir):
    limited = "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (1_500_000 << 10,) * 2)"
    launcher = ("-c", f"{limited}; from scaffold_cpu.cli import main; sys.exit(main())")

    def ask(number):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50}
        body["guided_decoding"] = {"regex": f"[a-z]{{40}}{number}"}
        body |= {"strategy": "vote", "samples": 2} if number % 2 else {}
        status, text = server.call("/v1/chat/completions", body)
        most_threads.append(process.num_threads())
        return status if status == 200 else json.loads(text)["error"]["code"]

    options = ("--max-queue", "40", "--threads", "2", "--kv-cache-bytes", "64M")
    with serving(tiny_dir, *options, launcher=launcher) as server:
        process, most_threads = psutil.Process(server.process.pid), []
        assert ask(0) == ask(1) == 200
        with ThreadPoolExecutor(100) as clients:
            outcomes = set(clients.map(ask, range(200)))

        assert outcomes == {200, "queue_full"}
        assert max(most_threads) == most_threads[1]
        assert ask(0) == server.call("/health")[0] == 200


class Watched:
    """An engine's statistics and a clock, both set by the test."""

    def __init__(self):
        self.now, self.error = 0, None
        self.counts = SimpleNamespace(running=0, prefill_tokens=0, generated_tokens=0)

    def stats(self):
        if self.error:
            raise EngineError(self.error)
        return self.counts


def test_health_tells_a_stuck_engine_from_an_idle_or_a_slow_one():
    engine = Watched()
    health = Health([engine], lambda: engine.now)

    def after(seconds):
        engine.now += seconds
        return (fault := health.fault()) and fault.body["error"]["code"]

    assert [after(0), after(10_000)] == [None, None]
    engine.counts.running = 1
    assert [after(10_000), after(200), after(200)] == [None, None, "engine_stuck"]
    engine.counts.generated_tokens += 1
    assert after(200) is None


def test_health_covers_the_reward_model():
    generator, scorer = Watched(), Watched()
    scorer.error = "the looper panicked"

    assert Health([generator, scorer]).fault().status == 503
