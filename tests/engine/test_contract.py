"""What every engine must do, whatever it is made of. Replicas run in this process, without Ray."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
from scaffold_cpu import EngineError, RequestError, SamplingParams
from scaffold_cpu.engine.looper import make_request, start_engine
from scaffold_cpu.engine.options import EngineOptions
from scaffold_cpu.engine.replicas import ray_actors
from scaffold_cpu.engine.replicas.replica import Replica
from support.sampling import exactly
from support.thinking import MUSINGS, REPLY, write_thinking_model
from support.waiting import HANG_SECONDS, wait_until_idle

KINDS = {
    "plain": {},
    "stored": {"sample_store": "samples.sqlite"},
    "replicated": {"replicas": 2},
    "stacked": {"sample_store": "samples.sqlite", "replicas": 2},
}
REQUESTS = {
    "greedy and unseeded": exactly(6),
    "seeded": exactly(6, seed=1, temperature=1.0, n=3, logprobs=2),
    "greedy twice": exactly(4, n=2, prompt_logprobs=1, return_context_logits=True),
    "with states": exactly(5, seed=1, temperature=1.0, n=2, hidden_layers=[2, 0], logits_from=1),
    "only scored": SamplingParams(max_tokens=0, prompt_logprobs=0),
}


class LocalActor:
    def __init__(self, options):
        replica = Replica()
        self.loaded = replica.load(options, 1)
        self.exchange, self.kill = replica.exchange, replica._engine.shutdown


class Driver:
    def __init__(self, options):
        self.engine, self.tokenizer, *_ = start_engine(options, {})

    def request(self, params, prompt=(5, 6, 7), **options):
        return make_request(self.tokenizer, self.engine.model_info(), prompt, params, **options)

    def read(self, request):
        """Its steps, sample by sample."""
        steps = []
        while sum(step.is_final for step in steps) < request.n:
            assert (pulled := self.engine.pull_tokens(HANG_SECONDS))
            steps += pulled
        assert {step.request_id for step in steps} == {request.id}
        return sorted(steps, key=lambda step: step.index)

    def run(self, *arguments):
        self.engine.submit([request := self.request(*arguments)])
        return self.read(request)


@pytest.fixture
def start(monkeypatch, tmp_path):
    def actors(count, options):
        return nullcontext([LocalActor(options) for _ in range(count)])

    monkeypatch.setattr(ray_actors, "running_actors", actors)
    monkeypatch.chdir(tmp_path)
    drivers = []
    yield (
        lambda model, kind: (
            drivers.append(Driver(EngineOptions(model, num_threads=1, **KINDS[kind])))
            or drivers[-1]
        )
    )
    for driver in drivers:
        driver.engine.shutdown()


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def comparable(steps):
    return [
        (
            replace(step, request_id=0, cached_tokens=step.cached_tokens is None),
            [each is not None and each.tobytes() for each in arrays],
        )
        for step in steps
        for arrays in [(step.context_logits, step.hidden_state, step.prompt_hidden_states)]
    ]


@pytest.mark.parametrize("name", REQUESTS)
def test_it_gives_the_plain_engines_steps_every_time(start, kind, tiny_dir, name):
    expected, driver = (
        comparable(start(tiny_dir, "plain").run(REQUESTS[name])),
        start(tiny_dir, kind),
    )

    assert [comparable(driver.run(REQUESTS[name])) for _ in range(2)] == [expected] * 2


def test_unseeded_samples_differ(start, kind, tiny_dir):
    driver, params = start(tiny_dir, kind), exactly(16, temperature=2.0)

    first, second = ([step.token_id for step in driver.run(params)] for _ in range(2))

    assert len(first) == 16 and first != second


def test_requests_may_arrive_in_another_order_than_their_ids(start, kind, tiny_dir):
    driver = start(tiny_dir, kind)
    older, younger = (driver.request(exactly(length)) for length in (3, 5))

    for request in (younger, older):
        driver.engine.submit([request])
        assert len(driver.read(request)) == request.max_tokens
    assert older.id < younger.id


def test_a_stream_gets_the_steps_that_it_wants(start, kind, tiny_dir):
    driver = start(tiny_dir, kind)
    whole = driver.run(exactly(6))

    driver.engine.submit([request := driver.request(exactly(6), on_demand=True)])
    driver.engine.want(request.id, 6)

    assert comparable(driver.read(request)) == comparable(whole)


def test_a_cancel_ends_each_sample_once_and_frees_the_cache(start, kind, long_dir):
    driver = start(long_dir, kind)
    driver.engine.submit([request := driver.request(exactly(100_000, n=2, seed=0, top_k=9))])

    for _ in range(2):
        driver.engine.cancel(request.id)

    assert [s.finish_reason for s in driver.read(request) if s.is_final] == ["cancelled"] * 2
    wait_until_idle(driver.engine)
    assert driver.engine.pull_tokens(0) == []


@pytest.mark.parametrize(
    ("prompt", "code"), [([5] * 100_000, "context_length_exceeded"), ([10**6], None)]
)
def test_a_refusal_says_what_kind_it_is(start, kind, tiny_dir, prompt, code):
    driver = start(tiny_dir, kind)
    try:
        steps = driver.run(exactly(2, n=2), prompt)
    except RequestError as error:
        assert error.code == code
    else:  # A replica is asked only later.
        assert "replicas" in KINDS[kind]
        assert [(step.error_kind, step.error_code) for step in steps] == [("request", code)] * 2
    assert len(driver.run(exactly(2))) == 2


def test_a_shutdown_fails_what_runs_and_refuses_the_rest(start, kind, long_dir):
    driver = start(long_dir, kind)
    driver.engine.submit([request := driver.request(exactly(100_000))])

    driver.engine.shutdown()

    assert driver.read(request)[-1].error_kind == "engine"
    with pytest.raises(EngineError, match="shut down"):
        driver.engine.pull_tokens(HANG_SECONDS)
    with pytest.raises(EngineError, match="shut down"):
        driver.run(exactly(1))


@pytest.mark.parametrize("special_markers", [False, True])
def test_steps_say_where_the_reply_begins(start, kind, tmp_path, special_markers):
    driver = start(write_thinking_model(tmp_path / "model", special_markers=special_markers), kind)
    params = SamplingParams(max_thinking_tokens=4, stop_line="^#### ", stop=["\n\nNever"])
    prompt = driver.tokenizer.encode("assistant:")

    # The second is replayed, and the third is cut from that, if there is a store.
    for max_tokens, reply in ((None, "".join(REPLY[:2])), (None, "".join(REPLY[:2])), (3, "")):
        steps = driver.run(replace(params, max_tokens=max_tokens), prompt)

        assert "".join(step.text[step.thinking :] for step in steps) == reply
        assert MUSINGS[1] in "".join(step.text[: step.thinking] for step in steps)
        assert (steps[-1].in_thinking, steps[-1].stop_reason) == (not reply, None)
