"""The store in front of MPI ranks and of replicas."""

import asyncio
from dataclasses import replace

import pytest
from engine.mpi.mpi_jobs import run_ranks
from engine.store.stores import SEEDED, run
from scaffold_cpu import RequestError
from scaffold_cpu.engine.identity import LoadedModel
from scaffold_cpu.engine.store.database import Database
from scaffold_cpu.engine.store.stored_engine import with_store
from support.processes import not_on_windows


@not_on_windows("mpiexec from the mpi extra")
def test_ranks_replay_their_own_samples_and_not_those_of_one_process(tiny_dir, store):
    source = """
        import sys
        from scaffold_cpu import LLM, SamplingParams
        with LLM(sys.argv[1], tensor_parallel_size=2, sample_store=sys.argv[2]) as llm:
            params = SamplingParams(max_tokens=12, temperature=1.0, seed=7, ignore_eos=True)
            print(llm.generate([5], params).outputs)
            print(llm.stats().generated_tokens, llm.stats().replayed_tokens)
    """
    run(tiny_dir, store, ([5], SEEDED))
    first, second = (run_ranks(2, source, tiny_dir, store) for _ in range(2))

    assert (first.returncode, first.stderr, second.returncode, second.stderr) == (0, "", 0, "")
    outputs, cost = first.stdout.splitlines()
    assert (cost, second.stdout) == ("12 0", f"{outputs}\n0 12\n")


def test_replicas_that_differ_get_no_store(store, caplog):
    engine = object()

    assert (
        with_store(
            LoadedModel(engine, None, None, [{"isa": "avx2"}, {"isa": "neon"}]), Database(store)
        )
        is engine
    )
    assert "the replicas differ in isa" in caplog.text


@pytest.mark.heavy
def test_replicas_share_samples_with_a_local_engine(tiny_dir, tiny_llm, store):
    from scaffold_cpu.scaffolding import RayWorker

    run(tiny_dir, store, ([5], replace(SEEDED, n=2)))
    more = replace(SEEDED, n=4, max_tokens=20)
    with RayWorker(tiny_dir, replicas=2, sample_store=store) as worker:
        llm = worker.llm
        for params in (more, replace(more, max_tokens=5)):
            assert llm.generate([5], params).outputs == tiny_llm.generate([5], params).outputs
        assert (llm.stats().generated_tokens, llm.stats().replayed_tokens) == (58, 42)
        with pytest.raises(RequestError, match="temperature"):
            llm.generate([5], replace(more, temperature=-1.0))
        stream = llm.generate_async([6], replace(SEEDED, max_tokens=8000), streaming=True)
        asyncio.run(stream.advance(30)).abort()
        assert stream.result().outputs[0].finish_reason == "cancelled"

    assert run(tiny_dir, store, ([5], more), ([6], SEEDED))[1] == (0, 92)
