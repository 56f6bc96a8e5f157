"""Starting, watching and stopping a server, and clients that leave."""

import json
import signal
import socket

import openai
import pytest
from scaffold_cpu.cli import main
from support.processes import ask_to_stop, needs_faults, press_ctrl_c
from support.sampling import random_prompt
from support.serving import MODEL, serving
from support.waiting import HANG_SECONDS, run_python, wait_until

COMPLETE = "/v1/completions"
ENDLESS = {"prompt": "Once", "max_tokens": None, "ignore_eos": True}

# The command line, with a signal that makes the looper panic.
WITH_PANIC_SIGNAL = """
import gc, signal, sys
from scaffold_cpu import LLM
from scaffold_cpu.cli import main

def panic(*_):
    next(item for item in gc.get_objects() if type(item) is LLM).router.engine.inject_panic()

signal.signal(signal.SIGUSR1, panic)
sys.exit(main())
"""


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_cancels_its_work(server, stream):
    before = server.metric("generated_tokens_total")
    connection = server.send(COMPLETE, ENDLESS | {"stream": stream, "prompt": ["a", "b"]})
    wait_until(lambda: server.metric("running") == 2)

    connection.close()

    server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before < 4000


@pytest.mark.parametrize("stream", [False, True])
def test_health_answers_during_a_long_prefill_and_leaving_cuts_it_short(server, stream):
    before, length = server.metric("prefill_tokens_total"), 8000
    prompt = random_prompt(length, seed=stream)
    connection = server.send(COMPLETE, ENDLESS | {"stream": stream, "prompt": prompt})
    wait_until(lambda: server.metric("prefill_tokens_total") > before)

    health = server.call("/health")[0]
    connection.close()

    server.wait_until_idle()
    assert health == 200
    assert server.metric("prefill_tokens_total") - before < length


def test_a_client_that_leaves_the_queue_is_never_served(server):
    full_batch = server.send(COMPLETE, ENDLESS | {"n": 64})
    wait_until(lambda: server.metric("running") == 64)
    before = server.metric("prefill_tokens_total")
    queued = server.send(COMPLETE, ENDLESS | {"prompt": random_prompt(100, seed=2)})
    wait_until(lambda: server.metric("waiting") == 1)

    queued.close()

    wait_until(lambda: server.metric("waiting") == 0)
    full_batch.close()
    server.wait_until_idle()
    assert server.metric("prefill_tokens_total") == before


def test_clients_that_leave_at_once_leave_nothing_behind(server):
    for number in range(40):
        guide = {"guided_decoding": {"regex": "a+"}} if number % 3 else {}
        server.send(COMPLETE, ENDLESS | guide | {"stream": bool(number % 2)}).close()

    assert server.call(COMPLETE, {"prompt": "Hi", "max_tokens": 1})[0] == 200
    server.wait_until_idle()


def test_metrics_count_requests_and_tokens(tiny_server):
    def counts():
        return (
            tiny_server.metric("requests_total", route=COMPLETE, status="200"),
            tiny_server.metric("requests_total", route="other", status="404"),
            tiny_server.metric("generated_tokens_total"),
        )

    before = counts()
    tiny_server.call(COMPLETE, ENDLESS | {"max_tokens": 5})
    tiny_server.call("/nowhere")

    assert [new - old for new, old in zip(counts(), before, strict=True)] == [1, 1, 5]


@needs_faults
def test_a_dead_looper_fails_its_requests_and_the_health_check(tiny_dir):
    with serving(tiny_dir, launcher=("-c", WITH_PANIC_SIGNAL)) as server:
        assert server.call("/health")[0] == 200
        connection = server.send(COMPLETE, ENDLESS | {"n": 32})
        wait_until(lambda: server.metric("running"))

        server.process.send_signal(signal.SIGUSR1)

        assert connection.getresponse().status == 500
        connection.close()
        wait_until(lambda: server.call("/health")[0] == 503)
        assert server.metric("up") == 0
        with pytest.raises(openai.InternalServerError, match="panic"):
            server.client.completions.create(model=MODEL, prompt="Hi")


@pytest.mark.parametrize(("stop", "status"), [(ask_to_stop, 0), (press_ctrl_c, 130)])
def test_a_signal_lets_requests_finish_before_the_exit(tiny_dir, stop, status):
    with serving(tiny_dir) as server:
        connection = server.send(COMPLETE, ENDLESS | {"max_tokens": 1000, "n": 8})
        wait_until(lambda: server.metric("running"))

        stop(server.process)

        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 8000
        connection.close()
        assert server.process.wait(HANG_SECONDS) == status


def test_a_request_that_outlasts_the_drain_gets_a_503(tiny_dir):
    with serving(tiny_dir, "--drain-seconds", "1") as server:
        connection = server.send(COMPLETE, ENDLESS | {"n": 128})
        wait_until(lambda: server.metric("running"))

        ask_to_stop(server.process)

        assert connection.getresponse().status == 503
        connection.close()
        assert server.process.wait(HANG_SECONDS) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--temperature", "1"], "--temperature needs --strategy"),
        (["--samples", "2"], "--samples needs --strategy"),
        (["--strategy", "absent"], "unknown strategy"),
        (["--api-key", ""], "key is empty"),
        (["--allow-origin", "localhost:3000/page"], "an origin is"),
        ([], "cannot listen"),
    ],
)
def test_a_mistake_is_reported_before_any_model_is_loaded(options, cause, capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])

        assert main(["serve", str(tmp_path / "absent"), "--port", port, *options]) == 1

    assert cause in capsys.readouterr().err


def test_a_missing_extra_is_named():
    run = run_python("""
        import sys
        sys.modules["fastapi"] = None
        from scaffold_cpu.cli import main
        sys.exit(main(["serve", "any"]))
    """)

    assert run.returncode == 1
    assert '".[server]"' in run.stderr


def test_a_setting_that_would_fail_every_request_is_refused_at_the_start(tiny_dir, capsys):
    assert main(["serve", str(tiny_dir), "--port", "0", "--strategy", "vote", "--top-p", "2"]) == 1

    assert "top_p" in capsys.readouterr().err
