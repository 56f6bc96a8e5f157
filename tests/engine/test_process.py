"""The engine as part of a process: signals, exit, fork, idling and the choice of CPU code."""

import os
import sys
import textwrap
from pathlib import Path

import pytest
from support.waiting import run_python

PRELUDE = """
import os, signal, sys, threading, time
from scaffold_cpu import LLM, EngineError, Looper, SamplingParams
MODEL = sys.argv[1]
ENDLESS = SamplingParams(ignore_eos=True)
SHORT = SamplingParams(ignore_eos=True, max_tokens=4)
"""

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")


@pytest.fixture
def run(long_dir):
    def run(source, *, status=0, env=None):
        process = run_python(PRELUDE + textwrap.dedent(source), long_dir, env=env)
        assert process.returncode == status, process.stderr
        return process

    return run


@posix_only
def test_ctrl_c_aborts_a_blocking_call_and_leaves_the_engine_usable(run):
    process = run("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        llm, looper = LLM(MODEL), Looper(MODEL)
        calls = [
            lambda: llm.generate("a", ENDLESS),
            lambda: llm.generate(["a", "b"], ENDLESS),
            looper.pull_tokens,
        ]
        kept = []
        for call in calls:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                call()
            except KeyboardInterrupt as interrupt:
                kept.append(interrupt)  # As a notebook does, which keeps the results alive.
            print(len(llm.generate("a", SHORT).outputs[0].token_ids), llm.stats().running)
        print(len(kept))
    """)
    assert process.stdout.splitlines() == ["4 0", "4 0", "4 0", "3"]


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("sys.exit(3)", 3), ("llm.shutdown(); llm.shutdown()", 0)],
)
def test_exit_with_requests_running_is_clean(run, ending, status):
    source = f"""
        llm, looper = LLM(MODEL), Looper(MODEL)
        looper.submit([5], ENDLESS)
        streams = [llm.generate_async("a", ENDLESS, streaming=True) for _ in range(4)]
        next(streams[0])
        {ending}
    """
    assert run(source, status=status).stderr == ""


def test_an_uncaught_exception_exits_with_its_own_traceback(run):
    source = """
        for _ in LLM(MODEL).generate_async("a", ENDLESS, streaming=True):
            raise LookupError("mine")
    """
    assert run(source, status=1).stderr.endswith("LookupError: mine\n")


def test_a_daemon_thread_that_waits_at_exit_gets_an_error(run):
    process = run("""
        import atexit
        atexit.register(lambda: waiter.join())
        result = LLM(MODEL).generate_async("a", ENDLESS)

        def wait():
            try:
                print(result.result().outputs[0].finish_reason)
            except EngineError as error:
                print(error)

        waiter = threading.Thread(target=wait, daemon=True)
        waiter.start()
    """)
    assert "shut down" in process.stdout


@posix_only
def test_a_forked_child_is_told_to_spawn_and_the_parent_is_unharmed(run):
    process = run("""
        llm = LLM(MODEL)
        expected = llm.generate("a", SHORT)
        running = llm.generate_async("a", ENDLESS)
        if os.fork() == 0:
            for call in (lambda: llm.generate("a"), running.result, llm.stats, lambda: LLM(MODEL)):
                try:
                    call()
                except EngineError as error:
                    print("spawn" in str(error))
            print(len(expected.outputs[0].token_ids), len(llm.tokenizer.encode("abc")))
            running.abort()
            llm.shutdown()
            sys.exit(0)
        print(os.wait()[1], llm.generate("a", SHORT).outputs == expected.outputs, running.finished)
    """)
    assert process.stdout.splitlines() == ["True"] * 4 + ["4 3", "0 True False"]
    assert "Traceback" not in process.stderr


def test_an_idle_engine_uses_under_one_percent_of_a_core(run):
    process = run("""
        llm = LLM(MODEL)
        llm.generate("a", SHORT)
        time.sleep(0.5)
        before = time.process_time()
        time.sleep(2)
        print((time.process_time() - before) / 2)
    """)
    assert float(process.stdout) < 0.01


@pytest.mark.skipif(sys.platform != "linux", reason="needs an affinity mask")
def test_the_default_thread_count_follows_the_affinity_mask(run):
    process = run("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(LLM(MODEL).stats().num_threads, LLM(MODEL, num_threads=3).stats().num_threads)
    """)
    assert process.stdout.split() == ["1", "3"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/cpuinfo")
def test_the_fastest_instruction_set_of_the_cpu_is_picked_and_reported(run):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512_vnni"},
        "avxvnni": {"avx2", "fma", "f16c", "avx_vnni"},
        "avx2": {"avx2", "fma", "f16c"},
        "neon": {"asimddp"},
        "portable": set(),
    }
    process = run("print(LLM(MODEL).stats().isa)", env={"SCAFFOLD_CPU_ISA": ""})
    assert process.stdout.strip() == next(isa for isa in needs if needs[isa] <= flags)


def test_the_portable_path_can_be_forced_and_agrees_with_the_fast_one(run):
    source = """
        llm = LLM(MODEL, quantization="none")
        params = SamplingParams(max_tokens=0, return_context_logits=True)
        print(llm.stats().isa, *llm.generate(list(range(70)), params).context_logits[-1])
    """
    isa, *portable = run(source, env={"SCAFFOLD_CPU_ISA": "portable"}).stdout.split()
    _, *fast = run(source).stdout.split()

    assert isa == "portable"
    assert list(map(float, portable)) == pytest.approx(list(map(float, fast)), abs=1e-4)


def test_an_unknown_instruction_set_is_named(run):
    process = run("LLM(MODEL)", status=1, env={"SCAFFOLD_CPU_ISA": "mmx"})
    assert "SCAFFOLD_CPU_ISA" in process.stderr.splitlines()[-1]


def test_a_local_model_needs_neither_torch_nor_the_hub_client(run):
    process = run("""
        LLM(MODEL).chat([{"role": "user", "content": "a"}], SHORT)
        print({"torch", "transformers", "huggingface_hub"} & set(sys.modules))
    """)
    assert process.stdout == "set()\n"


@posix_only
def test_ctrl_c_is_heard_between_the_layers_of_a_load(model_dir):
    process = run_python(
        """
        import itertools, signal, sys
        from scaffold_cpu import _native

        def interrupt_the_third_time(*_, calls=itertools.count(1)):
            # A load that ignored signals would run this once, when it was over.
            if next(calls) == 3:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt_the_third_time)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        engine = None
        try:
            engine = _native.Engine(sys.argv[1], {}, __import__("scaffold_cpu"))
        except KeyboardInterrupt:
            print("interrupted, with", engine)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(_native.Engine(sys.argv[1], {}, __import__("scaffold_cpu")).stats().running)
        """,
        model_dir,
    )
    assert (process.stdout, process.stderr) == ("interrupted, with None\n0\n", "")
