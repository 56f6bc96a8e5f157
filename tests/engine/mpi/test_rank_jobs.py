"""How an MPI job starts, idles and ends, whatever its script does."""

import json
import os
import signal
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from engine.mpi.mpi_jobs import SHARED_MEMORY_ONLY, finish, is_gone, mpi_job, run_ranks
from scaffold_cpu import LLM, RequestError, _native
from scaffold_cpu.engine.mpi.tensor_parallel import RankPlace, threads_of_each
from support.waiting import run_python, wait_until

IMPATIENT = {"SCAFFOLD_CPU_PEER_TIMEOUT": "3"}
PREAMBLE = """
import json, os, sys, time
from mpi4py import MPI
from scaffold_cpu import LLM, EngineError, Looper, SamplingParams
model, world = sys.argv[1], MPI.COMM_WORLD
pids = world.allgather(os.getpid())
SHORT = SamplingParams(max_tokens=4, ignore_eos=True)
LONG = SamplingParams(max_tokens=8000, ignore_eos=True)
"""
GENERATE_FOR_EVER = """
with LLM(model, tensor_parallel_size=world.size) as llm:
    next(stream := llm.generate_async("a", LONG, streaming=True))
    print(json.dumps(pids), flush=True)
    try:
        while True:
            llm.generate("b", LONG)
    except EngineError as error:
        print("the caller heard:", error, flush=True)
    except KeyboardInterrupt:
        print("after Ctrl-C:", len(llm.generate("c", SHORT).outputs[0].token_ids))
"""


@pytest.fixture
def run(tiny_dir):
    return lambda source, ranks=2, **options: run_ranks(
        ranks, PREAMBLE + textwrap.dedent(source), tiny_dir, **options
    )


@pytest.fixture
def started(tiny_dir):
    """A job that has printed `pids`, and the process of each rank."""

    @contextmanager
    def start(source, ranks=2, **options):
        with mpi_job(ranks, "-c", PREAMBLE + textwrap.dedent(source), tiny_dir, **options) as job:
            yield job, [psutil.Process(pid) for pid in json.loads(job.stdout.readline())]

    return start


def test_only_rank_0_goes_past_the_constructor_and_every_rank_exits_cleanly(run):
    job = run("""
        import asyncio, logging
        from scaffold_cpu.scaffolding import CpuWorker, GenerationTask
        logging.basicConfig(level=logging.INFO)
        with CpuWorker(model, tensor_parallel_size=2) as worker:
            task = GenerationTask(input_str="a", max_tokens=5, ignore_eos=True)
            asyncio.run(worker.run_task(task))
            print(world.rank, len(task.output_tokens), worker.llm.stats().num_threads)
    """)
    threads = max(1, _native.machine_info()[1] // 2)

    assert (job.returncode, job.stdout) == (0, f"0 5 {threads}\n")
    assert [line.split(" on ")[0][-11:] for line in job.stderr.splitlines()] == [
        "rank 0 runs",
        "rank 1 runs",
    ]
    assert f"num_threads={threads}" in job.stderr


@pytest.mark.parametrize("ranks", [2, 4])
def test_requests_parameters_and_steps_survive_a_broadcast(ranks, run):
    job = run(
        """
        from scaffold_cpu.scaffolding import GenerationTask
        def request():
            params = SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=1, stop=["xyz"])
            return [5, 6, 7], params, GenerationTask(input_str="a", seed=1)
        def steps_of(looper):
            looper.submit(ids, params)
            steps = []
            while not (steps and steps[-1].is_final):
                steps += looper.pull_tokens()
            return steps

        ids, params, _ = received = world.bcast(request() if world.rank == 1 else None, root=1)
        assert received == request()
        with Looper(model, num_threads=1) as looper:
            own = steps_of(looper)
        assert world.bcast(own if world.rank == 0 else None) == own
        with Looper(model, tensor_parallel_size=world.size) as looper:
            print([step.token_id for step in steps_of(looper)] == [step.token_id for step in own])
        """,
        ranks,
    )

    assert (job.returncode, job.stdout, job.stderr) == (0, "True\n", "")


def test_a_size_that_differs_from_the_worlds_is_refused(run):
    job = run("""
        for size in (1, 4):
            try:
                LLM(model, tensor_parallel_size=size)
            except ValueError as error:
                if world.rank == 0:
                    print(error)
    """)

    assert job.returncode == 0
    for size in (1, 4):
        assert f"tensor_parallel_size is {size}, but the MPI world has size 2" in job.stdout


def test_without_mpiexec_the_error_says_how_to_start(tiny_dir):
    source = "import sys, scaffold_cpu; scaffold_cpu.LLM(sys.argv[1], tensor_parallel_size=2)"
    job = run_python(source, tiny_dir, env=SHARED_MEMORY_ONLY)

    assert job.returncode == 1
    assert "has size 1: start the program with `mpiexec -n 2 python" in job.stderr


@pytest.mark.parametrize("size", [0, -2, 1.5, "2", True])
def test_a_size_must_be_a_count(size, tiny_dir):
    with pytest.raises(RequestError, match="tensor_parallel_size must be a whole number"):
        LLM(tiny_dir, tensor_parallel_size=size)


def test_one_process_needs_neither_extra_and_a_missing_one_is_named(tiny_dir):
    source = """
        import sys
        sys.modules["mpi4py"] = sys.modules["ray"] = None
        from scaffold_cpu import LLM
        from scaffold_cpu.scaffolding import RayWorker
        LLM(sys.argv[1], tensor_parallel_size=1)
        for make, option in ((LLM, "tensor_parallel_size"), (RayWorker, "replicas")):
            try:
                make(sys.argv[1], **{option: 2})
            except ImportError as error:
                print(error)
    """
    job = run_python(source, tiny_dir)

    assert job.returncode == 0, job.stderr
    assert 'pip install ".[mpi]"' in job.stdout
    assert 'pip install ".[ray]"' in job.stdout


@pytest.mark.parametrize(
    ("places", "threads"),
    [
        ([("a", range(8), 8)] * 4, [2, 2, 2, 2]),
        ([("a", range(16), 8)] * 3, [2, 3, 3]),
        ([("a", range(2), 2)] * 4, [1, 1, 1, 1]),
        ([("a", range(8), 8), ("b", range(8), 8), ("b", range(8), 8)], [8, 4, 4]),
        ([("a", range(4), 4), ("a", range(4, 8), 4)], [4, 4]),
    ],
    ids=["even", "uneven", "oversubscribed", "two hosts", "bound"],
)
def test_ranks_divide_the_cores_that_they_share(places, threads):
    assert (
        threads_of_each([RankPlace(host, frozenset(cpus), n) for host, cpus, n in places])
        == threads
    )


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no core binding here")
def test_ranks_that_are_bound_to_a_core_take_one_thread(run):
    job = run("""
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cpus[world.rank % len(cpus)]])
        print(LLM(model, tensor_parallel_size=2).stats().num_threads)
    """)

    assert (job.returncode, job.stdout) == (0, "1\n")


def test_a_script_that_raises_in_mid_request_ends_the_job_with_its_own_error(run):
    job = run("""
        llm = LLM(model, tensor_parallel_size=2)
        next(stream := llm.generate_async("a", LONG, streaming=True))
        raise KeyError("the script's own")
    """)

    assert job.returncode == 1
    assert job.stderr.count("Traceback") == 1
    assert job.stderr.rstrip().endswith('''KeyError: "the script's own"''')


def test_a_second_split_model_is_refused_and_a_whole_one_runs_beside_the_first(run):
    job = run("""
        with LLM(model, tensor_parallel_size=2) as first, LLM(model) as whole:
            try:
                LLM(model, tensor_parallel_size=2)
            except ValueError as error:
                print(error)
            results = [llm.generate_async("a", SHORT) for llm in (first, whole)]
            print([len(result.result().outputs[0].token_ids) for result in results])
        MPI.Finalize()
    """)

    assert (job.returncode, job.stderr) == (0, "")
    assert "can split only one\n[4, 4]" in job.stdout


def test_a_killed_rank_ends_the_job(started):
    with started(GENERATE_FOR_EVER) as (job, ranks):
        ranks[1].kill()

        assert finish(job).returncode != 0
        wait_until(lambda: all(map(is_gone, ranks)))


@pytest.mark.parametrize(
    ("size", "victim"),
    [(2, 1), *(pytest.param(*case, marks=pytest.mark.heavy) for case in [(2, 0), (4, 2)])],
)
def test_a_stopped_rank_is_named_and_ends_the_job(size, victim, started):
    with started(GENERATE_FOR_EVER, size, env=IMPATIENT) as (job, ranks):
        ranks[victim].suspend()
        ended = finish(job)

        assert ended.returncode != 0
        assert f"rank {victim} has been silent for 3 seconds" in ended.stderr
        if victim != 0:
            assert "the caller heard" in ended.stdout and f"rank {victim}" in ended.stdout
        wait_until(lambda: all(map(is_gone, ranks)))


@pytest.mark.heavy
def test_a_lost_rank_ends_the_job_even_if_the_script_never_asks(started):
    source = """
        llm = LLM(model, tensor_parallel_size=2)
        print(json.dumps(pids), flush=True)
        time.sleep(1000)
    """
    with started(source, env=IMPATIENT) as (job, ranks):
        ranks[1].suspend()

        assert finish(job).returncode != 0
        wait_until(lambda: all(map(is_gone, ranks)))


@pytest.mark.heavy
def test_pausing_the_whole_job_loses_no_rank_and_ctrl_c_is_rank_0s_to_handle(started):
    with started(GENERATE_FOR_EVER, env=IMPATIENT) as (job, ranks):
        for number, seconds in ((signal.SIGSTOP, 5), (signal.SIGCONT, 1), (signal.SIGINT, 0)):
            for rank in ranks:
                os.kill(rank.pid, number)
            time.sleep(seconds)
        ended = finish(job)

    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "after Ctrl-C: 4\n", "")


@pytest.mark.heavy
@pytest.mark.parametrize("then", ["", "llm.shutdown()"], ids=["idle", "after shutdown"])
def test_waiting_ranks_sleep_and_outlast_the_timeout(then, started):
    source = f"""
        llm = LLM(model, tensor_parallel_size=2)
        llm.generate("a", SHORT)
        {then}
        print(json.dumps(pids), flush=True)
        time.sleep(6)
    """
    with started(source, env=IMPATIENT) as (job, ranks):
        time.sleep(1)
        before = [sum(rank.cpu_times()[:2]) for rank in ranks]
        time.sleep(3)
        used = [sum(rank.cpu_times()[:2]) - at for rank, at in zip(ranks, before, strict=True)]

        assert max(used) < 0.3
        assert finish(job).returncode == 0


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("if world.rank == 0: LLM(model, tensor_parallel_size=2)", "every rank must construct"),
        ("for _ in 1, 2: LLM(model, tensor_parallel_size=2).shutdown()", "rank 1 has left"),
        (
            """
            llm = LLM(model, tensor_parallel_size=2)
            llm.router.engine.inject_panic()
            llm.generate("a", LONG)
            """,
            "an injected panic",
        ),
    ],
    ids=["absent rank", "second model", "dead engine"],
)
def test_ranks_that_part_ways_end_the_job_with_the_cause(source, cause, run):
    job = run(source, env=IMPATIENT)

    assert job.returncode != 0
    assert cause in job.stderr


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_example_runs_on_several_ranks(ranks, model_dir):
    example = Path(__file__).parents[3] / "examples" / "tensor_parallel.py"
    with mpi_job(ranks, example, "--model", model_dir, "--max-tokens", 8) as job:
        ended = finish(job, timeout=240)

    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count(f"Ranks: {ranks}.") == 1
    assert "'The capital of France is Paris" in ended.stdout


def test_every_rank_finds_the_draft_model_where_rank_0_does(run):
    job = run("""
        os.chdir(model if world.rank == 0 else os.path.dirname(model))
        with LLM(model, tensor_parallel_size=2, draft_model="../" + os.path.basename(model)) as llm:
            llm.generate("a", SamplingParams(max_tokens=100, ignore_eos=True))
            print(llm.stats().drafted_tokens > 0)
    """)

    assert (job.returncode, job.stdout, job.stderr) == (0, "True\n", "")
