"""Mixed traffic with faults, on a pool too small for it. `make soak` runs the long version."""

import asyncio
import gc
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from goldens.families.cases import HERE as FAMILIES
from scaffold_cpu import LLM, RequestError, SamplingParams
from scaffold_cpu.llm import router
from support.waiting import wait_until, wait_until_idle

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 240))
THREADS = COROUTINES = 6
POOL_PAGES = 8
# The allocator keeps some of what it has freed, whatever the number of requests.
MEMORY_SLACK = 32 << 20
FATES = ["finish"] * 4 + ["stream", "cancel", "drop", "bad"]
FAULTS = [{"temperature": -1.0}, {"stop": [""]}, {"logit_bias": {10**6: 1.0}}, {"n": 0}]


def random_request(rng):
    # Few distinct tokens, so that prefixes collide.
    stem = random.Random(rng.randrange(3)).choices(range(280, 283), k=rng.randrange(60))
    params = SamplingParams(
        max_tokens=rng.randrange(1, 14),
        temperature=rng.choice([0.0, 0.8, 1.2]),
        seed=rng.randrange(1000),
        n=rng.choice([1, 1, 1, 2]),
        stop=rng.choice([None, [" the"]]),
        prompt_logprobs=rng.choice([None] * 7 + [1]),
    )
    return [*stem, *rng.choices(range(280, 283), k=rng.randrange(1, 6))], params


def answer(result):
    return [(o.token_ids, o.text, o.cumulative_logprob, o.finish_reason) for o in result.outputs]


class Traffic:
    def __init__(self, llm, reference=None):
        self.llm = llm
        self.accepted = []
        requests = [random_request(random.Random(seed)) for seed in range(20 + REQUESTS // 50)]
        start = self.start if reference is None else reference.generate_async
        self.catalogue = [(*request, answer(start(*request).result())) for request in requests]

    def start(self, prompt, params, streaming=False):
        result = self.llm.generate_async(prompt, params, streaming)
        self.accepted.extend((result.request_id, index) for index in range(params.n))
        return result

    async def one_request(self, seed, blocking):
        rng = random.Random(seed)
        fate, (prompt, params, alone) = rng.choice(FATES), rng.choice(self.catalogue)
        if fate == "bad":
            with pytest.raises(RequestError):
                self.start(prompt, replace(params, **rng.choice(FAULTS)))
            return
        result = self.start(prompt, params, streaming=fate in ("stream", "drop"))
        if fate == "drop":
            next(result) if blocking else await anext(result)
            return
        if fate == "cancel":
            await asyncio.sleep(rng.random() * 0.05)
            result.abort()
        if fate == "stream" and not blocking:
            async for _ in result:
                pass
        result.result() if blocking else await result
        for actual, expected in zip(answer(result), alone, strict=True):
            if actual[-1] == "cancelled":
                assert fate == "cancel" and actual[0] == expected[0][: len(actual[0])]
            else:
                assert actual == expected

    def run(self, seeds):
        seeds = iter(seeds)

        async def client(blocking):
            for seed in seeds:
                await self.one_request(seed, blocking)

        async def coroutines():
            await asyncio.gather(*(client(blocking=False) for _ in range(COROUTINES)))

        with ThreadPoolExecutor(THREADS) as threads:
            running = [threads.submit(asyncio.run, client(blocking=True)) for _ in range(THREADS)]
            asyncio.run(coroutines())
            for thread in running:
                thread.result()
        gc.collect()
        wait_until_idle(self.llm)


@pytest.mark.timeout(300 + REQUESTS // 5)
@pytest.mark.parametrize(
    "family", [None, "qwen3_5", "gemma4"], ids=["real", "recurrent", "windows"]
)
def test_every_request_ends_once_and_nothing_is_left_behind(
    family, llm, model_dir, load, monkeypatch
):
    model = FAMILIES / family if family else model_dir
    info = (load(model) if family else llm).model_info
    room = POOL_PAGES * info.kv_page_bytes + 4 * info.state_bytes
    endings, deliver = Counter(), router._deliver

    def count_and_deliver(steps, mailboxes):
        endings.update((step.request_id, step.index) for step in steps if step.is_final)
        deliver(steps, mailboxes)

    monkeypatch.setattr(router, "_deliver", count_and_deliver)
    process = psutil.Process()
    threads = {thread.id for thread in process.threads()}
    with LLM(model, kv_cache_bytes=room) as crowded:
        traffic = Traffic(crowded)
        # Whether the short requests collide depends on timing. These samples outgrow the pool.
        length = 200 if info.state_bytes else 100
        growing = SamplingParams(max_tokens=length, ignore_eos=True, seed=0, n=POOL_PAGES)
        traffic.start([280], growing).result()
        traffic.run(range(REQUESTS // 4))
        warm = process.memory_info().rss
        traffic.run(range(REQUESTS // 4, REQUESTS))
        stats = crowded.stats()
        assert stats.preemptions > 0 and stats.cached_tokens > 0
        assert (stats.running, stats.waiting, stats.kv_pages_in_use) == (0, 0, 0)
        assert process.memory_info().rss < warm + MEMORY_SLACK
    assert endings == Counter(traffic.accepted)
    wait_until(lambda: {thread.id for thread in process.threads()} <= threads)


@pytest.mark.timeout(300 + REQUESTS // 5)
def test_a_sample_store_changes_no_answer_and_keeps_no_request(tiny_dir, tiny_llm, load, tmp_path):
    for round_number in range(4):
        stored = load(tiny_dir, sample_store=tmp_path / f"store{round_number // 2}")
        traffic = Traffic(stored, reference=tiny_llm)
        # The same samples under other limits, so that they are shared, cut and carried on.
        for prompt, params, _ in traffic.catalogue[:]:
            longer = replace(params, max_tokens=params.max_tokens + 9 * round_number + 1)
            traffic.catalogue.append((prompt, longer, answer(tiny_llm.generate(prompt, longer))))
        traffic.run(range(round_number, REQUESTS, 2))

        table = stored.router.engine._table
        wait_until(lambda table=table: not table.active and not table.owners)
        assert stored.stats().replayed_tokens > 0 and not table.replays
