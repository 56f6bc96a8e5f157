"""Abandoned requests stop, and failures reach whoever is waiting."""

import asyncio
import contextlib
import dataclasses
import gc
import signal
import threading
import weakref

import numpy as np
import pytest
from scaffold_cpu import EngineError, GuidedDecodingParams, SamplingParams
from scaffold_cpu.llm.router import Mailbox
from support.checkpoints import random_weights
from support.engines import tapped_llm
from support.processes import needs_faults
from support.sampling import ENDLESS, exactly, random_prompt
from support.waiting import HANG_SECONDS, wait_until, wait_until_idle


async def read_all(stream):
    async for _ in stream:
        pass


async def cancel_soon(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("wait", [lambda r: r.aresult(), read_all], ids=["await", "async for"])
def test_cancelling_the_waiting_task_aborts_the_request(long_llm, wait):
    result = long_llm.generate_async("a", dataclasses.replace(ENDLESS, n=3), streaming=True)
    asyncio.run(cancel_soon(wait(result)))
    assert [o.finish_reason for o in result.result(HANG_SECONDS).outputs] == ["cancelled"] * 3


def test_dropping_a_stream_aborts_its_request_without_the_cycle_collector(long_llm):
    gc.disable()
    try:
        for _ in long_llm.generate_async("a", ENDLESS, streaming=True):
            assert long_llm.stats().running == 1
            break
        del _
        wait_until_idle(long_llm)
    finally:
        gc.enable()


def test_closing_a_stream_aborts_its_request(long_llm):
    async def close(stream):
        async with contextlib.aclosing(stream):
            await anext(stream)

    first, second = (long_llm.generate_async("a", ENDLESS, streaming=True) for _ in range(2))
    with contextlib.closing(first):
        next(first)
    asyncio.run(close(second))

    for stream in (first, second):
        assert stream.result(HANG_SECONDS).outputs[0].finish_reason == "cancelled"


def live_mailboxes():
    gc.collect()
    return sum(type(item) is Mailbox for item in gc.get_objects())


def test_a_thousand_abandoned_requests_leave_nothing_behind(load, long_dir):
    llm = load(long_dir, max_batch_size=2, max_num_tokens=16)

    before = live_mailboxes()

    async def abandon():
        for round in range(250):
            # Two run, one decoding and one in its prefill; two more are queued.
            decoding = llm.generate_async([5], ENDLESS, streaming=True)
            await decoding.advance()
            prefilling = llm.generate_async(random_prompt(300, round), ENDLESS)
            queued = llm.generate_async([6], ENDLESS)
            llm.generate_async([7], ENDLESS, streaming=True)
            await cancel_soon(queued.aresult())
            for result in (prefilling, decoding, decoding):
                result.abort()

    asyncio.run(abandon())
    llm.generate([5], exactly(1))
    wait_until_idle(llm)
    wait_until(lambda: live_mailboxes() <= before)
    assert llm.stats().kv_pages_in_use == 0


def test_a_request_whose_submitter_was_interrupted_is_cancelled(load_tapped, long_dir):
    long_llm, engine = load_tapped(long_dir)

    def interrupted(requests):
        engine.inner.submit(requests)
        wait_until(lambda: long_llm.stats().running)
        raise KeyboardInterrupt

    engine.submit = interrupted
    with pytest.raises(KeyboardInterrupt):
        long_llm.generate("a", ENDLESS)
    wait_until_idle(long_llm)


def test_ctrl_c_does_not_wait_for_a_slow_batch_and_none_of_it_runs(load_tapped, long_dir):
    llm, engine = load_tapped(long_dir)
    # Each grammar is another, and all of them would take long to compile.
    guides = (GuidedDecodingParams(regex=f"(a?){{300}}b{{{count}}}") for count in range(5000))
    params = [SamplingParams(guided_decoding=guide) for guide in guides]

    def interrupted(requests):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        engine.inner.submit(requests)

    engine.submit = interrupted
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[5]] * len(params), params)

    assert (llm.stats().waiting, llm.stats().prefill_tokens) == (0, 0)


def test_a_reader_with_a_backlog_lets_other_coroutines_run(tiny_llm):
    stream = tiny_llm.generate_async("a", exactly(500), streaming=True)
    wait_until(lambda: stream._mailbox.backlog == 500)

    async def read_beside_another():
        reading = asyncio.create_task(read_all(stream))
        await asyncio.sleep(0)
        seen = len(stream.outputs[0].token_ids)
        await reading
        return seen

    assert 0 < asyncio.run(read_beside_another()) < 50


@pytest.mark.parametrize("quantization", ["none", "q8"])
def test_nan_logits_fail_only_their_own_request(load, checkpoint, quantization):
    poisoned, weights = 300, random_weights()
    # Zeros, like NaN, have no part in how the other rows are rounded.
    weights["model.embed_tokens.weight"][poisoned] = 0
    healthy = load(checkpoint(weights=weights), quantization=quantization)
    weights["model.embed_tokens.weight"][poisoned] = np.nan
    llm = load(checkpoint(weights=weights), quantization=quantization)
    params = exactly(50, logit_bias={poisoned: -100.0})

    neighbour = llm.generate_async("abc", params)
    failing = llm.generate_async([5, poisoned], exactly(5, n=2), streaming=True)
    for read in (lambda: list(failing), failing.result, lambda: asyncio.run(failing.aresult())):
        with pytest.raises(EngineError, match="NaN|finite"):
            read()
    assert neighbour.result().outputs == healthy.generate("abc", params).outputs
    # This one is given the pages that the failed request wrote.
    assert llm.generate([5], params).outputs == healthy.generate([5], params).outputs
    wait_until_idle(llm)


@pytest.mark.parametrize(
    ("kill", "cause"),
    [pytest.param("inject_panic", "panic", marks=needs_faults), ("shutdown", "shut down")],
    ids=["panic", "shutdown"],
)
def test_a_dead_looper_fails_every_waiter_and_later_calls(load_tapped, long_dir, kill, cause):
    llm, engine = load_tapped(long_dir, max_batch_size=2)

    async def wait_through_the_death():
        results = [llm.generate_async("a", ENDLESS, streaming=True) for _ in range(4)]
        waiters = [
            read_all(results[0]),
            results[1].aresult(),
            results[2].advance(10**6),
            asyncio.to_thread(results[3].result, HANG_SECONDS),
        ]
        asyncio.get_running_loop().call_later(0.02, getattr(llm, kill, None) or engine.inject_panic)
        return await asyncio.gather(*waiters, return_exceptions=True)

    for error in asyncio.run(wait_through_the_death()):
        assert isinstance(error, EngineError)
        assert cause in str(error)
    for call in (llm.stats, lambda: llm.generate("a")):
        with pytest.raises(EngineError, match=cause):
            call()


def test_a_failure_of_the_reader_thread_reaches_waiters(load_tapped, long_dir):
    def out_of_memory(timeout):
        wait_until(lambda: llm.stats().running)
        raise MemoryError

    llm, engine = load_tapped(long_dir)
    engine.pull_tokens = out_of_memory
    with pytest.raises(EngineError, match="MemoryError"):
        llm.generate("a", ENDLESS)


def test_a_dropped_llm_finishes_its_requests_and_then_frees_its_engine(tiny_dir):
    threads = set(threading.enumerate())
    llm, tap = tapped_llm(tiny_dir)
    engine = weakref.ref(tap)
    result = llm.generate_async("a", exactly(200))
    del llm, tap

    assert len(result.result().outputs[0].token_ids) == 200
    assert set(threading.enumerate()) <= threads
    assert engine() is None
