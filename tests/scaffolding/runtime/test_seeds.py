"""One rule gives every task its seed."""

import copy
import random

import numpy as np
import pytest
from scaffold_cpu import RequestError
from scaffold_cpu.scaffolding import (
    MajorityVoteController,
    NativeGenerationController,
    ParallelProcess,
    ScaffoldingLlm,
    Strategy,
    Worker,
    current_scope,
    fork,
)
from scaffold_cpu.scaffolding.runtime.branches import StrategySeed, derive_seed
from scaffolding.scripted import GENERATION, Following, ScriptedWorker


def seeds_seen(controller, seed=None):
    worker = ScriptedWorker(lambda task: "7")
    with ScaffoldingLlm(controller, {GENERATION: worker}, seed=seed) as llm:
        llm.generate("question")
    return [(task.custom_sampling_params or {}).get("seed", task.seed) for task in worker.seen]


def thrice(reuse=copy.deepcopy, **fields):
    def steps(task):
        vars(task).update(fields)
        for _ in range(3):
            yield [reuse(task)]

    return Following(steps)


def vote(samples, **params):
    return MajorityVoteController(NativeGenerationController(params), samples)


@pytest.mark.parametrize("seed", [-1, -(2**63), 0, 2**64 - 1])
def test_every_seed_gives_a_vote_different_samples(seed):
    for seeds in (seeds_seen(vote(4, seed=seed)), seeds_seen(vote(4), seed)):
        assert len(set(seeds) - {None}) == 4
    assert seeds_seen(vote(4), seed) == seeds_seen(vote(4), seed % 2**64)


@pytest.mark.parametrize("seed", [2**64, -(2**63) - 1, 1.5, True, "0"])
def test_anything_else_is_refused(seed):
    with pytest.raises(RequestError, match="seed must be"):
        seeds_seen(vote(2), seed)


@pytest.mark.parametrize("reuse", [copy.deepcopy, lambda task: task])
def test_each_use_of_a_task_gets_a_fresh_seed_and_the_set_repeats(reuse):
    seeds = seeds_seen(thrice(reuse), 5)

    assert len(set(seeds) - {None}) == 3
    assert seeds_seen(thrice(reuse), 5) == seeds
    assert not set(seeds_seen(thrice(reuse), 6)) & set(seeds)
    assert seeds_seen(thrice(reuse)) == [None] * 3


@pytest.mark.parametrize(
    "place", [lambda s: {"seed": s}, lambda s: {"custom_sampling_params": {"seed": s}}]
)
def test_a_tasks_own_seed_is_literal_but_a_strategys_is_the_requests(place):
    assert seeds_seen(thrice(**place(5)), 5) == [5] * 3
    assert seeds_seen(thrice(**place(StrategySeed(5)))) == seeds_seen(thrice(), 5)
    assert seeds_seen(thrice(**place(StrategySeed(5))), 6) == seeds_seen(thrice(), 6)


def test_forking_twice_with_the_same_numbers_gives_new_samples():
    def steps(task):
        for _ in range(2):
            yield fork(NativeGenerationController(), [[copy.copy(task)] for _ in range(2)])

    assert len(set(seeds_seen(Following(steps), 0))) == 4


def test_a_controller_draws_repeatable_numbers_that_differ_by_branch():
    def draws(seed):
        found = []

        def draw():
            found.append(random.Random(current_scope.get().seed).random())
            yield []

        def steps(task):
            yield from draw()
            for _ in range(2):
                yield ParallelProcess.from_generators([draw(), draw()])

        seeds_seen(Following(steps), seed)
        return found

    assert draws(1) == draws(np.int64(1))
    assert draws(-1) == draws(2**64 - 1)
    assert len({*draws(1), *draws(-1)}) == 10


def test_seeds_are_those_that_stored_results_were_made_with():
    problem = derive_seed(0, [0xB078E636DA0B4A79])

    assert seeds_seen(vote(2), problem) == [4190850484416726046, 7206813273419046060]
    assert seeds_seen(vote(1, seed=0)) == [2928822574489494037]


def test_a_strategys_seed_is_the_requests(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from scaffold_cpu.scaffolding import Controller, current_scope\n"
        "class Tells(Controller):\n"
        "    def process(self, tasks):\n"
        "        tasks[0].output_str = str(current_scope.get().seed)\n"
        "        yield from ()\n"
        "def make(worker, sampling_params): return Tells()"
    )

    def told(params, **options):
        strategy = Strategy(f"{tmp_path / 'mine.py'}:make", sampling_params=params)
        with ScaffoldingLlm(*strategy.build(Worker()), **options) as llm:
            return llm.generate("question").outputs[0].text

    assert told({"seed": 3}) == told({}, seed=3) != told({})
