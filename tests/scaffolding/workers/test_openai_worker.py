"""`OpenaiWorker` through the official client, against a scripted server on loopback."""

import asyncio
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from scaffold_cpu import GuidedDecodingParams
from scaffold_cpu.scaffolding import (
    ChatTask,
    ChatWithMCPController,
    CpuWorker,
    DropKVCacheTask,
    GenerationTask,
    MCPCallTask,
    NativeChatController,
    NativeGenerationController,
    OpenAIToolDescription,
    OpenaiWorker,
    ScaffoldingLlm,
    Strategy,
    StreamGenerationTask,
    TaskError,
    TaskStatus,
    TokenizeTask,
    TRTOpenaiWorker,
    Worker,
)
from scaffolding.scripted import Following, answer, run
from support.serving import MODEL, serving
from support.waiting import HANG_SECONDS

openai = pytest.importorskip("openai")
# The client marks the completions route, which other servers keep and OpenAI has retired.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

USAGE = {"prompt_tokens": 5, "completion_tokens": 3, "total_tokens": 8}
HOLD = "hold the connection until the client closes it"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        reply = self.server.replies.pop(0)
        if reply is None:
            return self.send_error(404)
        streamed = isinstance(reply, list)
        self.send_response(400 if not streamed and "error" in reply else 200)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.end_headers()
        if not streamed:
            return self.wfile.write(json.dumps(reply).encode())
        for chunk in reply:
            if chunk == HOLD:
                # A client that closes with chunks unread resets the connection.
                with contextlib.suppress(ConnectionResetError):
                    self.rfile.read(1)
                return self.server.hung_up.set()
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.replies, server.hung_up = [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def remote(server):
    client = openai.AsyncOpenAI(
        base_url=f"http://127.0.0.1:{server.server_port}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
    )
    return OpenaiWorker(client, "remote-model")


def body(finish_reason=None, usage=None, **choice):
    return {"choices": [{"index": 0, "finish_reason": finish_reason, **choice}], "usage": usage}


def test_settings_go_out_and_text_scores_and_counts_come_back(server, remote):
    logprobs = {"tokens": ["4"], "token_logprobs": [-1.0], "top_logprobs": [{"5": -0.5}]}
    server.replies.append(body("stop", USAGE, text="4", logprobs=logprobs))
    task = GenerationTask(input_str="2+2=", seed=0, top_k=4, num_logprobs=1, stop=["\n"])

    def send(request):
        task.worker_tag = request.worker_tag
        yield [task]

    result = answer(Following(send), remote)

    sent = {"prompt": "2+2=", "seed": 0, "top_k": 4, "logprobs": 1, "stop": ["\n"]}
    assert server.requests == [
        ("/v1/completions", {"model": "remote-model", "max_tokens": None, **sent})
    ]
    assert (task.output_str, task.finish_reason, task.cumulative_logprob) == ("4", "stop", -1.0)
    assert task.logprobs == [{"5": (-0.5, 1), "4": (-1.0, 2)}]
    assert result.generated_tokens == 3


def test_one_controller_mixes_a_local_and_a_remote_model(server, remote, llm):
    server.replies.append(body("stop", USAGE, text="checked"))

    def draft_then_check(task):
        task.max_tokens = 2
        yield [task]
        task.worker_tag, task.input_str = "remote", f"Check:{task.output_str}"
        yield [task]

    result = answer(
        Following(draft_then_check), CpuWorker(llm), "1, 2, 3, 4,", workers={"remote": remote}
    )

    assert server.requests[0][1]["prompt"] == "Check: 5"
    assert (result.outputs[0].text, result.generated_tokens) == ("checked", 2 + 3)


def test_a_stream_steps_by_chunks_and_a_cancel_hangs_up(server, remote):
    server.replies.append([*(body(text=piece) for piece in "abcde"), HOLD])
    seen = []

    def watch(task):
        stream = StreamGenerationTask.create_from_generation_task(task, 2)
        for stream.cancel_flag in (False, False, True):
            yield [stream]
            seen.append((stream.output_str, stream.end_flag))

    answer(Following(watch), remote)

    assert seen == [("ab", False), ("abcd", False), ("abcd", True)]
    assert server.hung_up.wait(HANG_SECONDS)


@pytest.mark.parametrize("streaming", [False, True])
def test_an_agent_runs_the_tool_that_the_model_calls(server, remote, streaming):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    if streaming:
        opening = {**call, "index": 0, "function": {"name": "add", "arguments": '{"a"'}}
        rest = {"index": 0, "function": {"arguments": ": 1}"}}
        usage = {"choices": [], "usage": USAGE}
        server.replies += [
            [
                body(delta={"tool_calls": [opening]}),
                body("tool_calls", delta={"tool_calls": [rest]}),
                usage,
            ],
            [body(delta={"content": "It is"}), body("stop", delta={"content": " 2"}), usage],
        ]
    else:
        server.replies += [
            body("tool_calls", USAGE, message={"content": None, "tool_calls": [call]}),
            body("stop", USAGE, message={"content": "It is 2"}),
        ]

    async def add(worker, task):
        task.result_str = str(json.loads(task.args)["a"] + 1)
        return TaskStatus.SUCCESS

    class Tools(Worker):
        task_handlers = {MCPCallTask: add}

    tool = OpenAIToolDescription("add", "Adds one.", {"a": {"type": "number"}})
    agent = ChatWithMCPController(NativeChatController(streaming=streaming), tools=[tool])
    result = answer(agent, remote, "1+1?", workers={agent.WorkerTag.TOOLCALL: Tools()})

    path, second = server.requests[1]
    assert (path, second["tools"]) == ("/v1/chat/completions", [tool.to_dict()])
    assert second["messages"] == [
        {"role": "user", "content": "1+1?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "c1"},
    ]
    assert (result.outputs[0].text, result.generated_tokens) == ("It is 2", 6)


def test_a_refusal_and_a_broken_stream_reach_the_caller(server, remote):
    server.replies += [{"error": {"message": "no such model"}}, [body(text="half")]]

    with pytest.raises(openai.BadRequestError, match="no such model"):
        answer(NativeGenerationController(), remote)
    with pytest.raises(TaskError, match="ended before"):
        answer(NativeGenerationController(streaming=True), remote)
    with pytest.raises(ValueError, match="return_context_logits"):
        answer(NativeGenerationController({"return_context_logits": True}), remote)


def test_a_task_learns_about_its_request(server, remote):
    chunks = [body(text="a") | {"id": "cmpl-7"}, body("stop", text="b")]
    server.replies.append([*chunks, {"choices": [], "usage": USAGE}])
    remote.extra_body = {"priority": 1, "top_k": 9}

    task = run(remote, GenerationTask(input_str="Q", top_k=2, streaming_output_flag=True))

    assert (task.request_id, task.usage_prompt_tokens, task.usage_completion_tokens) == (
        "cmpl-7",
        5,
        3,
    )
    assert 0 < task.ttft_s <= task.latency_s
    assert task.llm_request_params["extra_body"] == {"priority": 1, "top_k": 2}
    assert server.requests[0][1].items() >= {"priority": 1, "top_k": 2}.items()


def test_cache_hints_and_token_counts_use_whichever_route_the_server_has(server, remote):
    hint = DropKVCacheTask(ChatTask.create_from_prompt("Hi", "Be brief."), None)
    count = TokenizeTask(content="a b")
    server.replies += [None, {}, {}, None, None, {"tokens": [1, 2]}, None, None, None]

    async def send():
        await remote.run_task(hint)
        remote.kv_cache_hint_enabled = True
        await remote.run_task(hint)
        await remote.send_kv_cache_truncate_tokens([[1, 2]], [1])
        await remote.run_task(count)
        await remote.run_task(TokenizeTask(content="c"))

    with pytest.raises(TaskError, match="404 at /_internal/tokenize, /v1/tokenize, /tokenize"):
        asyncio.run(send())

    paths, bodies = zip(*server.requests, strict=True)
    assert paths[:3] == (
        "/_control/kv_cache/truncate",
        "/v1/kv_cache_hints",
        "/_control/kv_cache/truncate_tokens",
    )
    assert bodies[1]["messages_to_retain"] == [{"role": "system", "content": "Be brief."}]
    assert bodies[2] == {"model": "remote-model", "prefixes": [[1, 2]], "num_tokens_to_keep": [1]}
    assert count.token_count == 2


def test_a_guide_goes_out_under_both_of_the_names_that_servers_know(remote):
    task = GenerationTask(
        custom_sampling_params={"guided_decoding": GuidedDecodingParams(regex="a")}
    )

    sent = remote.convert_task_params(task)["extra_body"]

    assert sent == {"guided_decoding": {"regex": "a"}, "structured_outputs": {"regex": "a"}}


def test_upstreams_switches_reach_the_request(monkeypatch):
    worker = TRTOpenaiWorker(None, "m")
    chat = ChatTask(temperature=0.9, sub_request_markers=[("LeafNode", 0), ("top", 4)])
    monkeypatch.setenv("SCAFFOLDING_DETERMINISTIC", "1")

    sent = worker.convert_task_params(chat)
    ids_only = worker.convert_task_params(GenerationTask(skip_detokenizer=True, top_k=3))

    assert (sent["temperature"], sent["seed"]) == (0, 42)
    assert sent["extra_body"] == {"agent_hierarchy": [("top", 4)]}
    assert ids_only["extra_body"] == {"top_k": 3, "detokenize": False}


def test_our_own_server_takes_a_replays_requests_and_hints(tiny_dir, tiny_llm):
    fields = {"input_tokens": [70, 71], "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    turn, count = GenerationTask(skip_detokenizer=True, **fields), TokenizeTask(content="abc")

    async def replay(server):
        async with server.new_client(openai.AsyncOpenAI) as client:
            worker = TRTOpenaiWorker(client, MODEL, kv_cache_hint_enabled=True)
            for task in (turn, count, DropKVCacheTask(ChatTask.create_from_prompt("Hi"), None)):
                assert await worker.run_task(task) is TaskStatus.SUCCESS
            await worker.send_kv_cache_truncate_tokens([[70, 71]], [1])

    with serving(tiny_dir) as server:
        asyncio.run(replay(server))

    local = run(CpuWorker(tiny_llm), GenerationTask(**fields))
    assert (turn.output_tokens, turn.usage_prompt_tokens) == (local.output_tokens, 2)
    assert count.token_count == run(CpuWorker(tiny_llm), TokenizeTask(content="abc")).token_count


def test_a_method_that_needs_a_tokenizer_says_so(remote):
    with pytest.raises(ValueError, match="beam needs .* tokenizer"):
        Strategy("beam").build(remote)


@pytest.mark.parametrize("name", ["vote", "best-of-n"])
def test_a_method_needs_no_local_engine(tiny_dir, tiny_llm, name):
    def vote(worker):
        strategy = Strategy(name, samples=3, sampling_params={"seed": 1})
        with ScaffoldingLlm(*strategy.build(worker)) as runner:
            trace = runner.generate("Once").trace.to_dict()
        return sorted(task["output"] for task in trace["tasks"])

    limits = {"max_tokens": 5, "ignore_eos": True}
    with serving(tiny_dir) as server:
        remote = OpenaiWorker(server.new_client(openai.AsyncOpenAI), MODEL, sampling_params=limits)
        texts = vote(remote)

    assert texts == vote(CpuWorker(tiny_llm, sampling_params=limits))
    assert (remote.stats().generated_tokens, remote.identity()["model"]) == (15, MODEL)


@pytest.mark.parametrize("stream", [False, True])
def test_calls_that_share_an_index_stay_apart(server, remote, stream):
    calls = [{"index": 0, "id": n, "function": {"name": n, "arguments": "{}"}} for n in "ab"]
    chunks = [*(body(delta={"tool_calls": [call]}) for call in calls), body("stop", delta={})]
    server.replies.append(chunks if stream else body("stop", message={"tool_calls": calls}))
    task = ChatTask.create_from_prompt("Hi")
    task.streaming_output_flag = stream

    made = run(remote, task).messages[-1].tool_calls

    assert [(call.function.name, call.function.arguments) for call in made] == [
        ("a", "{}"),
        ("b", "{}"),
    ]


def test_a_limit_goes_by_its_newer_name_once_the_older_is_refused(server, remote):
    server.replies += [{"error": {"message": "Use 'max_completion_tokens' instead."}}]
    server.replies += [body("stop", message={"content": "Hello"})]
    task = ChatTask.create_from_prompt("Hi")
    task.max_tokens = 50

    assert run(remote, task).messages[-1].content == "Hello"
    limits = [(b.get("max_tokens"), b.get("max_completion_tokens")) for _, b in server.requests]
    assert limits == [(50, None), (None, 50)]
