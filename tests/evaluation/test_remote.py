"""`--base-url`: against our own server, and against a mock that offers nothing but chat."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from scaffold_cpu.cli import main
from scaffold_cpu.evaluation import evaluate, read_run
from scaffold_cpu.scaffolding.workers import remote
from support.replying import write_replying_model
from support.serving import serving

KEY = "sk-very-secret"
ROWS = [{"question": f"What is {n} + 3?", "answer": n + 3} for n in range(2)]


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture(scope="module")
def server(model_dir):
    with serving(model_dir) as server:
        yield server


@pytest.mark.parametrize(
    ("strategy", "more"),
    [
        ("vote", {"samples": [1, 3]}),
        ("adaptive-vote", {"samples": [2, 3], "system": "Be brief."}),
        ("best-of-n", {"samples": 2}),
        ("best-of-n", {"samples": 2, "options": {"scorer": "judge"}}),
        ("deepconf", {"samples": 2}),
        ("beam", {"samples": 2, "options": {"max_step_tokens": 4}}),
        ("greedy", {"raw": True, "shots": [{"question": "1 + 1?", "answer": "#### 2"}]}),
    ],
)
def test_our_server_gives_the_local_runs_answers(strategy, more, server, model_dir):
    more |= {"strategy": strategy, "sampling_params": {"max_tokens": 8}, "seed": 3, "limit": 1}
    tokenizer = {"tokenizer": model_dir} if strategy == "beam" else {}

    there = evaluate(ROWS, base_url=server.url, **tokenizer, **more).run
    here = evaluate(ROWS, model_dir, **more).run

    assert there.engine == {"server": server.url, "model": "the-model", "repeatable": False}
    for a, b in zip(there.results, here.results, strict=True):
        assert [each.text.strip() for each in a.samples] == [s.text.strip() for s in b.samples]
        assert [each.score for each in a.samples] == pytest.approx([s.score for s in b.samples])
        assert (a.answer, a.prompt_tokens) == (b.answer, b.prompt_tokens)
        assert a.tokens == b.tokens or "shots" in more


def test_thinking_gets_the_local_limits_and_stays_out_of_the_answer(tmp_path):
    pieces = ["<think>", "Is it 9?", "</think>", "It is 3."]
    template = "{{ messages[-1].content }}\n{{ '<think></think>' if enable_thinking is false }}"
    model = write_replying_model(tmp_path, pieces, template=template)
    with serving(model) as server:
        there = evaluate(ROWS, base_url=server.url, limit=1).run
    here = evaluate(ROWS, model, limit=1).run

    for name in ("max_tokens", "max_thinking_tokens"):
        assert there.settings[name] == here.settings[name] >= 1024
    (result,) = there.results
    assert result.correct and "Is it 9?" in result.text[: result.thinking]


class ChatOnly(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(404, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/chat/completions"):
            return self.reply(404, {})
        self.server.bodies.append(body)
        status = self.server.status_for(body["messages"][-1]["content"])
        if status == "drop":
            return None
        message = {"role": "assistant", "content": "It is 3."}
        usage = {"prompt_tokens": 11, "completion_tokens": 5, "total_tokens": 16}
        fine = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
        return self.reply(status, fine if status == 200 else {"error": dict(self.headers)})

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(remote, "_RETRIES", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatOnly) as server:
        server.bodies, server.status_for = [], lambda text: 200
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_settings_reach_a_server_that_offers_only_chat(mock):
    statuses = iter([429, 200, "drop"])
    mock.status_for = lambda text: next(statuses, 200)
    sampling = {"max_tokens": 9, "temperature": 0.3, "top_k": 5}

    report = evaluate(
        ROWS,
        "m",
        base_url=mock.url,
        strategy="vote",
        samples=2,
        think=False,
        sampling_params=sampling,
    )

    assert (report.summary.correct, report.summary.tokens, report.summary.prompt_tokens) == (
        1,
        20,
        22,
    )
    sent = mock.bodies[2:]
    assert len({body["seed"] for body in sent}) == 4
    assert all(body | sampling == body for body in sent)
    assert sent[0]["chat_template_kwargs"]["enable_thinking"] is False


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"strategy": "best-of-n"}, "best-of-n needs logprobs"),
        ({"strategy": "dynasor"}, "dynasor needs /v1/completions"),
        ({"sweep": {"strategy": ["vote", "deepconf"]}}, "deepconf needs logprobs"),
        ({"quantization": "q4"}, "quantization cannot apply"),
        ({"sample_store": "samples"}, "sample_store cannot apply"),
        ({"model": None}, "name the server's model"),
    ],
)
def test_what_a_server_cannot_do_is_refused_before_any_problem(mock, more, cause):
    with pytest.raises(ValueError, match=cause):
        evaluate(ROWS, **{"model": "m", "base_url": mock.url} | more)

    assert all(body["messages"][0]["content"] == "Hi" for body in mock.bodies)


@pytest.mark.parametrize("status", [500, 401, "drop"])
def test_a_failed_request_is_not_graded_and_the_run_resumes(mock, status, tmp_path, capsys):
    (problems := tmp_path / "problems.json").write_text(json.dumps(ROWS))
    results, page = tmp_path / "results.jsonl", tmp_path / "page.html"
    there = ["--base-url", mock.url, "--model", "m"]
    command = ["eval", str(problems), *there, "--output", str(results), "--concurrency", "1"]
    mock.status_for = lambda text: status if "1 + 3" in text else 200

    assert main(command) == 1
    assert [each.index for each in read_run(results).results] == [0]
    assert main(["ask", "1 + 3?", *there, "--samples", "1", "--view", str(page)]) == 1
    mock.status_for, mock.bodies = lambda text: 200, []
    assert main(command) == 0

    assert len(mock.bodies) == 1 and len(read_run(results).results) == 2
    assert main(["ask", "0 + 3?", *there]) == 0
    printed = "".join(capsys.readouterr())
    assert "Answer: 3" in printed and KEY not in printed + results.read_text()
    assert ("[the key]" in printed) == (status != "drop")


def test_only_a_server_that_fails_a_greeting_too_is_given_up(mock):
    def failures(status_for):
        mock.status_for, mock.bodies = status_for, []
        rows = [{"question": f"Is {n} odd?", "answer": "no"} for n in range(5)]
        return len(evaluate(rows, "m", base_url=mock.url, concurrency=1).failures)

    assert failures(lambda text: "drop" if "Is 1" in text else 200) == 1
    assert failures(lambda text: 503 if len(mock.bodies) > 2 else 200) == 4
    assert len(mock.bodies) == 5
