"""Where requests go and how they start again, without Ray."""

import threading
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest
from scaffold_cpu import EngineError, RequestError, _native, records
from scaffold_cpu.engine.options import EngineOptions
from scaffold_cpu.engine.peers import peer_timeout, share_of_cores
from scaffold_cpu.engine.replicas import ray_actors
from scaffold_cpu.engine.replicas.prefix_router import PrefixRouter
from scaffold_cpu.engine.replicas.ray_actors import cpus_per_replica
from scaffold_cpu.engine.replicas.replica import ReplayableRequest, Replica
from scaffold_cpu.engine.replicas.replicated_engine import MAX_RESTARTS, ReplicatedEngine
from support.waiting import HANG_SECONDS, wait_until


def text(label, length):
    return [label * 1000 + position for position in range(length)]


def route(prompts, router=None):
    """The replica of each prompt, if none finishes."""
    router, loads, chosen = router or PrefixRouter(16, [100, 100]), {0: 0, 1: 0}, []
    for prompt in prompts:
        chosen.append(replica := router.choose(prompt, loads))
        router.remember(replica, prompt)
        loads[replica] += 1
    return chosen


def test_samples_of_one_prompt_stay_together_and_different_prompts_spread():
    prompts = [text(0, 30) + text(problem, 70) for problem in (1, 2, 3, 4) for _ in range(8)]

    assert route(prompts) == ([0] * 8 + [1] * 8) * 2


def test_an_overloaded_replica_is_passed_over_however_long_the_prefix():
    chosen = route([text(1, 900)] * 40)

    assert chosen[:17] == [0] * 16 + [1]
    assert Counter(chosen) == {0: 20, 1: 20}


def test_a_short_shared_header_does_not_leave_a_replica_idle():
    assert Counter(route([text(0, 20) + text(n, 40) for n in range(1, 9)])) == {0: 4, 1: 4}


def test_a_continuation_follows_the_longest_prefix_until_that_is_evicted():
    router = PrefixRouter(16, [8, 8])
    router.remember(0, text(1, 32))
    router.remember(1, text(1, 96))
    assert router.choose(text(1, 120), {0: 0, 1: 2}) == 1

    router.remember(1, text(2, 128))
    assert router.choose(text(1, 120), {0: 2, 1: 0}) == 0


def test_replicas_divide_a_machine_or_fit_the_nodes_of_a_cluster():
    assert [share_of_cores(8, 4, index) for index in range(4)] == [2, 2, 2, 2]
    assert cpus_per_replica([8, 8], 4, None) == 4
    assert cpus_per_replica([8, 8], 3, None) == 4
    assert cpus_per_replica([0, 16, 4], 2, None) == 8
    assert cpus_per_replica([8, 8], 2, 3) == 3
    with pytest.raises(RequestError, match="2 replicas with num_threads=9 do not fit"):
        cpus_per_replica([16, 4], 2, 9)


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_bad_timeout_is_refused(value, monkeypatch):
    monkeypatch.setenv("SCAFFOLD_CPU_PEER_TIMEOUT", value)
    with pytest.raises(RequestError, match="SCAFFOLD_CPU_PEER_TIMEOUT"):
        peer_timeout()


def unseeded_request():
    return ReplayableRequest(
        _native.Request(
            [5, 6, 7], n=3, max_tokens=6, temperature=1.0, ignore_eos=True, prompt_logprobs=0
        )
    )


def steps_on_a_new_engine(model, request):
    engine, steps = _native.Engine(str(model), {}, records), []
    engine.submit([_native.Request.from_bytes(request.data)])
    while sum(step.is_final for step in steps) < 3:
        steps += engine.pull_tokens(None)
    return steps


@pytest.mark.parametrize("lost_after", [0, 1, 7, 17])
def test_a_second_run_delivers_exactly_what_the_first_did_not(lost_after, tiny_dir):
    request = unseeded_request()
    first, second, whole = (steps_on_a_new_engine(tiny_dir, request) for _ in range(3))

    delivered = list(map(request.admit, first[:lost_after]))
    request.restart()
    delivered += filter(None, map(request.admit, second))

    assert delivered == whole
    assert request.finished


def test_a_second_run_that_goes_astray_is_an_error_and_not_a_spliced_text(tiny_dir):
    request = unseeded_request()
    first, second = (steps_on_a_new_engine(tiny_dir, request) for _ in range(2))
    for step in first[:7]:
        request.admit(step)
    request.restart()
    astray = replace(second[0], token_id=second[0].token_id + 1)

    assert "did not repeat the request's tokens" in request.admit(astray).error


class LocalActor:
    """A replica in this process, whose token ids are off by `skew`."""

    def __init__(self, source, *, skew=0, lost_after_a_token=False):
        self.replica, self.skew, self.fragile = Replica(), skew, lost_after_a_token
        self.loaded = self.replica.load(source, 1)
        self.cancels, self.has_answered = set(), False

    def exchange(self, requests, cancels):
        if self.fragile and self.has_answered:
            raise EngineError("lost")
        self.cancels |= cancels
        steps, stats = self.replica.exchange(requests, cancels)
        self.has_answered |= bool(steps)
        return [replace(s, token_id=s.token_id and s.token_id + self.skew) for s in steps], stats

    def restart(self):
        raise EngineError("it stays lost")

    def kill(self):
        self.replica._engine.shutdown()


def test_a_second_run_that_goes_astray_is_stopped_on_its_replica(tiny_dir, monkeypatch):
    source = EngineOptions(tiny_dir)
    actors = [LocalActor(source, lost_after_a_token=True), LocalActor(source, skew=1)]
    monkeypatch.setattr(ray_actors, "running_actors", lambda *_: nullcontext(actors))
    engine = ReplicatedEngine(2, source)
    try:
        engine.submit([request := _native.Request([5, 6, 7], max_tokens=8000, ignore_eos=True)])

        wait_until(lambda: actors[1].cancels == {request.id})
    finally:
        engine.shutdown()


class MortalActor(LocalActor):
    """It is lost while `is_dead` is set, and comes back only once `may_restart` is."""

    def __init__(self, source):
        super().__init__(source)
        self.source, self.is_dead, self.restarts = source, False, 0
        self.may_restart = threading.Event()

    def exchange(self, requests, cancels):
        if self.is_dead:
            raise EngineError("it died")
        return super().exchange(requests, cancels)

    def restart(self):
        assert self.may_restart.wait(HANG_SECONDS)
        self.kill()
        self.replica, self.is_dead = Replica(), False
        self.loaded = self.replica.load(self.source, 1)
        self.restarts += 1


@pytest.fixture
def lone(tiny_dir, monkeypatch):
    """An engine of one replica, and that replica."""
    source = EngineOptions(tiny_dir)
    actor = MortalActor(source)
    monkeypatch.setattr(ray_actors, "running_actors", lambda *_: nullcontext([actor]))
    engine = ReplicatedEngine(1, source)
    yield engine, actor
    actor.may_restart.set()
    engine.shutdown()


def submit(engine):
    engine.submit([request := _native.Request([5], max_tokens=1)])
    return request.id


def test_a_request_waits_for_a_restart_but_its_cancel_does_not(lone):
    engine, actor = lone
    actor.is_dead = True
    kept, dropped = submit(engine), submit(engine)
    wait_until(lambda: not engine.links[0].alive)
    assert engine.stats().waiting == 2

    engine.cancel(dropped)
    [cancelled] = engine.pull_tokens(HANG_SECONDS)
    actor.may_restart.set()
    [served] = engine.pull_tokens(HANG_SECONDS)

    assert (cancelled.request_id, cancelled.finish_reason) == (dropped, "cancelled")
    assert (served.request_id, served.finish_reason) == (kept, "length")


def test_restarts_are_bounded_and_the_totals_never_go_back(lone):
    engine, actor = lone
    actor.may_restart.set()
    for served in range(1, MAX_RESTARTS + 1):
        actor.is_dead = True
        submit(engine)
        assert engine.pull_tokens(HANG_SECONDS)[0].finish_reason == "length"
        assert engine.stats().generated_tokens == served

    actor.is_dead = True
    submit(engine)

    assert "every replica is lost" in engine.pull_tokens(HANG_SECONDS)[0].error
    assert actor.restarts == MAX_RESTARTS
