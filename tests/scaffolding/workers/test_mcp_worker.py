"""`MCPWorker` against real MCP servers on loopback."""

import asyncio
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from scaffold_cpu import RequestError
from scaffold_cpu.scaffolding import (
    ChatTask,
    ChatWithMCPController,
    CpuWorker,
    MCPCallTask,
    MCPWorker,
    NativeChatController,
    OpenAIToolDescription,
    TaskError,
)
from scaffold_cpu.scaffolding.workers import mcp
from scaffolding.scripted import Following, answer, run
from support.replying import HERMES_TEMPLATE, write_replying_model
from support.waiting import HANG_SECONDS

SERVER = Path(__file__).parents[2] / "support" / "mcp_server.py"
TOOLCALL = ChatWithMCPController.WorkerTag.TOOLCALL


@contextmanager
def serving(*arguments):
    command = [sys.executable, SERVER, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def root():
    with serving("a") as url:
        yield url


@pytest.fixture(params=["mcp", "sse"])
def worker(request, root):
    with MCPWorker(f"{root}/{request.param}") as worker:
        yield worker


def call(worker, name, arguments="{}"):
    return run(worker, MCPCallTask(tool_name=name, args=arguments))


def test_tools_are_listed_and_called_from_one_loop_after_another(worker):
    function = worker.list_tools()[0]["function"]

    assert function["description"] == "Find where a parcel is, by its tracking code."
    assert function["parameters"]["required"] == ["tracking_code"]
    for arguments in ('{"tracking_code": "KX-7731"}', {"tracking_code": "KX-7731"}):
        assert call(worker, function["name"], arguments).result_str == "At the depot in Rotterdam."
    task = call(worker, "only_a", "")
    assert (task.result_str, task.result_stdout, task.result_stderr) == ("done", "out", "err")
    worker.shutdown()
    assert call(worker, "whose", None).result_str == "a"


def test_a_models_mistake_is_a_result_for_it_to_read(worker):
    for name, arguments, complaint in [
        ("fly", "{}", "there is no tool 'fly'. The tools are: track_parcel,"),
        ("whose", "[1", "must be a JSON object"),
        ("track_parcel", "{}", "tracking_code"),
        ("track_parcel", '{"tracking_code": "0"}', "no such parcel"),
        ("sign_in", "{}", "sign in first"),
        ("search", "{}", "no such page"),
    ]:
        assert complaint in call(worker, name, arguments).result_str


def test_no_part_of_a_result_is_lost(worker):
    assert call(worker, "read_file").result_str == "The code is 7731."
    assert call(worker, "weigh").result_str == '{"kg": 2}'
    assert '"status": 2' in call(worker, "failed_command").result_str


def test_a_later_server_that_is_down_spares_the_tools_of_an_earlier_one(root):
    with MCPWorker([f"{root}/mcp", f"{root}/nowhere"]) as worker:
        assert call(worker, "whose").result_str == "a"
        with pytest.raises(TaskError, match="nowhere could not connect"):
            call(worker, "only_b")


def test_a_stalled_tool_times_out_and_spares_the_session(root):
    with MCPWorker(f"{root}/mcp", timeout=2) as worker:
        with pytest.raises(TaskError, match="could not run stall within 2 seconds"):
            call(worker, "stall")
        assert call(worker, "whose").result_str == "a"


def test_a_shutdown_ends_the_calls_in_flight(worker):
    async def interrupted():
        stalled = asyncio.create_task(worker.run_task(MCPCallTask(tool_name="stall")))
        await worker.run_task(MCPCallTask(tool_name="whose"))
        await asyncio.to_thread(worker.shutdown)
        await asyncio.wait_for(stalled, HANG_SECONDS)

    with pytest.raises(TaskError, match="could not run stall"):
        asyncio.run(interrupted())


def test_threads_share_a_worker(worker):
    with ThreadPoolExecutor(8) as pool:
        assert {task.result_str for task in pool.map(call, [worker] * 8, ["whose"] * 8)} == {"a"}


@pytest.mark.parametrize("route", ["mcp", "sse"])
def test_the_first_server_with_the_tool_runs_it_and_a_lost_one_is_found_again(root, route):
    with serving("b") as other, MCPWorker([f"{other}/{route}", f"{root}/mcp"]) as worker:
        assert [call(worker, name).result_str for name in ("whose", "only_a")] == ["b", "done"]

        with pytest.raises(TaskError, match=f"{other}/{route} could not run crash: "):
            call(worker, "crash")

        with serving("c", other.rpartition(":")[2]):
            assert call(worker, "whose").result_str == "c"


def test_what_cannot_work_is_named(root, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{unused.getsockname()[1]}/mcp", f"{root}/nowhere"):
            refused = pytest.raises(TaskError, match=f"{url} could not connect: ")
            with MCPWorker.init_with_urls([url]) as worker, refused:
                asyncio.run(worker.init_in_asyncio_event_loop())
    for urls in ([], "server.py"):
        with pytest.raises(RequestError, match="http or https"):
            MCPWorker(urls)
    with pytest.raises(RequestError, match="timeout"):
        MCPWorker(root, timeout=0)
    monkeypatch.setattr(mcp, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"\[mcp\]"):
        MCPWorker(root)


@pytest.mark.parametrize(("tool", "turns"), [("only_a", 5), ("complete_task", 3)])
def test_an_agent_keeps_a_tools_streams_and_stops_when_it_is_done(root, tmp_path, tool, turns):
    pieces = ["<tool_call>", f'{{"name": "{tool}", "arguments": {{}}}}', "</tool_call>"]
    model = write_replying_model(tmp_path, pieces, template=HERMES_TEMPLATE)
    with CpuWorker(model) as generator, MCPWorker(f"{root}/mcp") as tools:
        chat = ChatTask.create_from_prompt("Go", tools=[OpenAIToolDescription(tool, "", {})])
        agent = ChatWithMCPController(NativeChatController(), max_iterations=2)
        answer(Following(lambda _: agent.process([chat])), generator, workers={TOOLCALL: tools})

    assert len(chat.messages) == turns
    assert chat.messages[2].trace_stdout == ("out" if tool == "only_a" else None)


@pytest.mark.heavy
def test_a_real_model_calls_the_tool_and_reports_its_result(worker):
    chat = ChatTask.create_from_prompt("Where is parcel KX-7731?", tools=worker.list_tools()[:2])
    agent = ChatWithMCPController(NativeChatController({"max_tokens": 64}))

    with CpuWorker("ibm-granite/granite-4.0-350m") as generator:
        answer(Following(lambda _: agent.process([chat])), generator, workers={TOOLCALL: worker})

    _, asking, result, reply = chat.messages
    assert [each.function.name for each in asking.tool_calls] == ["track_parcel"]
    assert result.content == "At the depot in Rotterdam."
    assert "Rotterdam" in reply.content
