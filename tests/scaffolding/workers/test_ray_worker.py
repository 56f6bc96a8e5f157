"""`RayWorker` and `eval --replicas`, on real Ray actors."""

import asyncio
import copy
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from engine.mpi.mpi_jobs import is_gone
from goldens.families.cases import HERE as FAMILIES
from scaffold_cpu import EngineError, ModelLoadError, RequestError, SamplingParams, _native
from scaffold_cpu.cli import main
from scaffold_cpu.engine.replicas.replicated_engine import MAX_RESTARTS
from scaffold_cpu.scaffolding import (
    ChatTask,
    CpuWorker,
    GenerationTask,
    RayWorker,
    RewardTask,
    ScaffoldingLlm,
    Strategy,
    StreamGenerationTask,
)
from support.waiting import HANG_SECONDS, run_python, wait_until, wait_until_idle

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def worker(tiny_dir):
    """It also keeps the local Ray up, for the tests that start workers of their own."""
    with RayWorker(tiny_dir, replicas=2) as worker:
        yield worker


@pytest.fixture
def local(tiny_llm):
    return CpuWorker(tiny_llm)


def run(worker, *tasks):
    async def together():
        await asyncio.gather(*map(worker.run_task, tasks))

    asyncio.run(together())
    return list(tasks)


def sample(prompt, max_tokens=20, kind=GenerationTask, **fields):
    return kind(input_str=prompt, max_tokens=max_tokens, temperature=1.0, ignore_eos=True, **fields)


def counts(worker, name):
    return np.array([getattr(replica.stats, name) for replica in worker.replica_status()])


def test_tasks_come_back_as_a_local_worker_fills_them(worker, local):
    chat = ChatTask.create_from_prompt("Hello")
    chat.max_tokens = 8
    tasks = [sample(f"prompt {n}", seed=n, num_logprobs=2, echo=n == 1) for n in range(6)]

    assert run(worker, *copy.deepcopy(tasks)) == run(local, *tasks)
    [remote] = run(worker, copy.deepcopy(chat))
    assert remote.messages_to_dict_content() == run(local, chat)[0].messages_to_dict_content()


@pytest.mark.parametrize("name", ["vote", "beam", "deepconf", "dynasor"])
def test_a_seeded_method_answers_as_on_a_local_worker(name, worker, local):
    strategy = Strategy(name, sampling_params={"max_tokens": 40, "seed": 3}, samples=4)
    outputs = []
    for each in (worker, local):
        with ScaffoldingLlm(*strategy.build(each)) as llm:
            outputs.append([result.outputs[0].token_ids for result in llm.generate(["a?", "b?"])])

    assert outputs[0] == outputs[1]


def test_each_prompt_is_computed_once_and_both_replicas_work(worker):
    before = counts(worker, "prefill_tokens")
    run(worker, *(sample(letter * 200, 200) for letter in "xy" for _ in range(8)))

    assert all(200 <= computed < 400 for computed in counts(worker, "prefill_tokens") - before)
    assert worker.llm.stats().prefill_tokens == counts(worker, "prefill_tokens").sum()


def test_replicas_divide_the_cores(worker):
    assert counts(worker, "num_threads").sum() == max(2, _native.machine_info()[1])


def test_a_stream_advances_by_exact_steps_and_a_cancel_frees_the_replica(worker, local):
    task = sample("stream", 8000, StreamGenerationTask, seed=1, streaming_step=5)
    [expected] = run(local, sample("stream", 10, seed=1))
    for shown in (5, 10):
        run(worker, task)
        assert task.output_tokens == expected.output_tokens[:shown]

    task.cancel_flag = True
    run(worker, task)
    wait_until_idle(worker.llm)
    assert task.end_flag and task.generated_tokens < 8000


def test_a_request_that_is_dropped_at_once_stops(worker):
    before = worker.llm.stats().generated_tokens
    for _ in range(50):
        worker.llm.generate_async("a", SamplingParams(max_tokens=8000, ignore_eos=True)).abort()
    wait_until_idle(worker.llm)

    assert worker.llm.stats().generated_tokens - before < 50 * 8000 / 10


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input_str": "a", "top_p": 2.0}, "top_p"),
        ({"input_tokens": [10**6]}, "token id"),
        ({"input_tokens": [[1]]}, "must be a token id"),
        ({"input_str": ""}, "empty"),
    ],
)
def test_a_bad_task_is_refused_and_costs_no_replica(fields, cause, worker):
    with pytest.raises(RequestError, match=cause):
        run(worker, GenerationTask(**fields))

    assert all(replica.alive for replica in worker.replica_status())


def test_a_reward_model_runs_beside_the_generator(worker):
    model, scores = FAMILIES / "qwen2_prm", []
    for scorer in (RayWorker(os.path.relpath(model), replicas=1), CpuWorker(model)):
        with scorer:
            scores.append(run(scorer, RewardTask(input_str="a<extra_0>"))[0].context_logits)

    np.testing.assert_array_equal(*scores)
    assert len(run(worker, sample("still up"))[0].output_tokens) == 20


def test_replicas_find_a_relative_draft_model_and_sum_its_guesses(
    worker, local, tiny_dir, monkeypatch
):
    monkeypatch.chdir(tiny_dir.parent)
    tasks = [sample(letter * 50, 300, top_k=1, seed=1) for letter in "ab"]
    with RayWorker(tiny_dir, replicas=2, draft_model=tiny_dir.name) as drafting:
        remote, stats = run(drafting, *copy.deepcopy(tasks)), drafting.llm.stats()

        assert all(counts(drafting, "accepted_tokens") > 0)
        assert stats.accepted_tokens == counts(drafting, "accepted_tokens").sum()
        assert stats.drafted_tokens == counts(drafting, "drafted_tokens").sum()
    assert remote == run(local, *tasks)


def test_mistakes_are_raised_by_the_constructor(worker, tiny_dir, tiny_llm):
    for kind, cause, model, options in [
        (RequestError, "replicas must be", tiny_dir, {"replicas": 0}),
        (RequestError, "not an LLM", tiny_llm, {}),
        (RequestError, "tensor_parallel_size", tiny_dir, {"tensor_parallel_size": 2}),
        (RequestError, "connected to Ray already", tiny_dir, {"address": "127.0.0.1:1"}),
        (ModelLoadError, "no such file", tiny_dir / "nowhere", {}),
        (RequestError, "q3", tiny_dir, {"quantization": "q3"}),
    ]:
        with pytest.raises(kind, match=cause):
            RayWorker(model, **{"replicas": 1, **options})


def test_the_local_ray_stays_on_loopback_and_asks_no_metadata_service(worker):
    sockets = [
        connection
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]
        if not is_gone(process) and (process.pid == os.getpid() or "ray" in str(process.cmdline()))
        for connection in process.net_connections()
        if process.pid != os.getpid() or connection.status == psutil.CONN_LISTEN
    ]
    assert sockets
    for connection in sockets:
        assert ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")).is_loopback

    import ray

    log = Path(ray._private.worker._global_node.get_logs_dir_path()) / "dashboard.log"
    wait_until(lambda: "Usage reporting is disabled" in log.read_text())
    assert log.read_text().count("metadata request: Please check proxy URL") == 3
    assert os.environ.get("http_proxy") != "http://"


@pytest.mark.parametrize("blow", ["kill", "suspend"])
def test_tasks_of_a_lost_replica_move_and_give_the_same_results(
    blow, worker, local, tiny_dir, monkeypatch
):
    monkeypatch.setenv("SCAFFOLD_CPU_PEER_TIMEOUT", "3")
    tasks = [sample(letter * 50, 3000, seed=n, num_logprobs=1) for n, letter in enumerate("abcd")]
    streams = [sample(letter * 50, 3000, StreamGenerationTask, seed=9) for letter in "ef"]
    expected = run(local, *copy.deepcopy(tasks), *(sample(c * 50, 3000, seed=9) for c in "ef"))

    async def strike_in_mid_run(doomed, victim):
        await asyncio.gather(*map(doomed.run_task, streams))
        running = asyncio.gather(*map(doomed.run_task, tasks))
        while counts(doomed, "running").min() < 2:
            await asyncio.sleep(0.001)
        getattr(victim, blow)()
        await running

    with RayWorker(tiny_dir, replicas=2) as doomed:
        victim = psutil.Process(doomed.replica_status()[0].pid)
        asyncio.run(strike_in_mid_run(doomed, victim))
        for stream in streams:
            stream.streaming_step = 4000
        run(doomed, *streams)

        assert tasks == expected[:4]
        assert [s.output_tokens for s in streams] == [t.output_tokens for t in expected[4:]]
        # More than the tasks asked for, so some of them did run twice.
        assert doomed.llm.stats().generated_tokens > 6 * 3000
        wait_until(lambda: is_gone(victim))

        wait_until(lambda: all(replica.alive for replica in doomed.replica_status()))
        before = counts(doomed, "generated_tokens")
        run(doomed, *(sample(letter * 50) for letter in "ghij"))
        assert all(counts(doomed, "generated_tokens") > before)


def test_a_lone_replica_is_started_again_a_few_times_and_then_every_caller_gets_an_error(
    worker, local, tiny_dir
):
    [expected] = run(local, sample("a", seed=1))
    with RayWorker(tiny_dir, replicas=1) as doomed:
        for _ in range(MAX_RESTARTS):
            psutil.Process(doomed.replica_status()[0].pid).kill()
            assert run(doomed, sample("a", seed=1))[0].output_tokens == expected.output_tokens
        assert doomed.llm.stats().generated_tokens == MAX_RESTARTS * 20
        psutil.Process(doomed.replica_status()[0].pid).kill()

        for _ in range(2):
            with pytest.raises(EngineError, match="every replica is lost"):
                run(doomed, sample("a"))


@pytest.fixture
def problems(tmp_path):
    rows = (json.dumps({"question": f"What is {n} + 1?", "answer": n + 1}) for n in range(5))
    (tmp_path / "problems.jsonl").write_text("\n".join(rows))
    return tmp_path / "problems.jsonl"


def test_eval_gives_the_same_results_on_replicas(worker, tiny_dir, problems, tmp_path):
    texts = []
    for name, scale in (("one", []), ("two", ["--replicas", "2"])):
        output = tmp_path / f"{name}.jsonl"
        options = ["--strategy", "vote", "--samples", "3", "--max-tokens", "16", *scale]
        files = [str(problems), "--model", str(tiny_dir), "--output", str(output)]
        assert main(["eval", *files, *options, "--no-sample-store"]) == 0
        rows = map(json.loads, output.read_text().splitlines()[1:])
        texts.append({row["index"]: row["text"] for row in rows})

    assert len(texts[0]) == 5
    assert texts[0] == texts[1]


def test_eval_joins_a_cluster_by_its_address(worker, tiny_dir, problems):
    import ray

    source = "import sys; from scaffold_cpu.cli import main; sys.exit(main(sys.argv[1:]))"
    command = ["eval", problems, "--model", tiny_dir, "--max-tokens", 4, "--json"]
    command += ["--ray-address", ray.get_runtime_context().gcs_address]

    joined = run_python(source, *command, "--replicas", 2)
    assert joined.returncode == 0, joined.stderr
    assert json.loads(joined.stdout)["failed"] == 0
    assert "3 replicas" in run_python(source, *command, "--replicas", 3).stderr
    assert "--ray-address needs --replicas" in run_python(source, *command).stderr


def a_replica_works(pid):
    time.sleep(0.1)
    with suppress(psutil.NoSuchProcess):  # Ray's helpers come and go.
        children = psutil.Process(pid).children(recursive=True)
        return any(child.cmdline()[:1] == ["ray::Replica.exchange"] for child in children)


def test_sigterm_stops_eval_and_its_replicas_without_a_word(long_dir, problems):
    command = [sys.executable, "-m", "scaffold_cpu", "eval", problems, "--model", long_dir]
    command += ["--replicas", "2", "--strategy", "greedy", "--max-tokens", "100000"]
    command += ["--repetition-penalty", "0.01", "--no-sample-store"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: a_replica_works(process.pid))
            children = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            errors = process.communicate(timeout=HANG_SECONDS)[1]
        finally:
            process.kill()

    after_the_printout = errors.partition("Its reference: 1\n\n")[1:]
    assert process.returncode == 128 + signal.SIGTERM
    assert after_the_printout == ("Its reference: 1\n\n", "")
    wait_until(lambda: all(map(is_gone, children)))


def test_ray_packs_no_working_directory_under_uv_run(monkeypatch):
    from ray._private import ray_constants
    from scaffold_cpu.engine.replicas import ray_actors

    seen = []
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr(
        "ray.init", lambda *_, **__: seen.append(ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)
    )

    ray_actors._start_local(1)

    assert seen == [False] and ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV


def test_an_address_where_no_ray_answers_is_an_error(tiny_dir):
    source = """
        import sys
        from scaffold_cpu.scaffolding import RayWorker
        RayWorker(sys.argv[1], replicas=1, address=sys.argv[2])
    """
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"

        assert f"no Ray answers at {address}" in run_python(source, tiny_dir, address).stderr


def test_a_script_that_forgets_its_worker_exits_and_leaves_no_process(tiny_dir):
    source = """
        import sys, psutil
        from scaffold_cpu import SamplingParams
        from scaffold_cpu.scaffolding import RayWorker
        worker = RayWorker(sys.argv[1], replicas=1)
        next(stream := worker.llm.generate_async("a", SamplingParams(ignore_eos=True), True))
        print([child.pid for child in psutil.Process().children(recursive=True)])
    """
    script = run_python(source, tiny_dir)

    assert (script.returncode, script.stderr) == (0, "")
    for pid in json.loads(script.stdout):
        wait_until(lambda pid=pid: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))
