"""The estimates, against counting every subset and every toss."""

import random
from collections import Counter
from itertools import combinations, product
from statistics import fmean

import pytest
from scaffold_cpu.evaluation import Result, Run, Sample, compare, figures
from scaffold_cpu.evaluation.comparison import sign_test
from scaffold_cpu.evaluation.figures import curve_of


def sample(correct, **fields):
    blank = {"branch": [], "text": "", "answer": "", "tokens": 10, "truncated": False}
    return Sample(correct=correct, **blank, **fields)


def result(index, correct, samples=(), **fields):
    figures = (False, 10 * len(samples), 0, 5, 1.0, "")
    return Result(index, f"{index:x}", "1", "1", correct, *figures, samples=list(samples), **fields)


def random_pool(rng):
    """A user's grader may accept several answers, an abstainer, or only some of a group."""
    pool = []
    for _ in range(rng.randint(1, 8)):
        group, score = rng.choice([None, 0, 0, 1, 1, 2, 3]), rng.choice([-0.5, 0.0, 0.25])
        cut_off = group is None and rng.random() < 0.5
        correct = not cut_off and rng.random() < 0.5
        pool.append(sample(correct, group=group, score=score, ended_in_thinking=cut_off))
    return pool


def best(subset):
    ranks = [(not each.ended_in_thinking, each.score) for each in subset]
    return fmean(
        each.correct for each, rank in zip(subset, ranks, strict=True) if rank == max(ranks)
    )


def vote(subset):
    votes = Counter(each.group for each in subset if each.group is not None)
    if not votes:
        return best(subset)
    return fmean(each.correct for each in subset if votes[each.group] == max(votes.values()))


def any_right(subset):
    return any(each.correct for each in subset)


@pytest.mark.parametrize(
    ("estimate", "method"),
    [(figures.vote_of, vote), (figures.best_of, best), (figures.pass_at_k, any_right)],
)
def test_an_estimate_is_the_mean_over_every_subset(estimate, method):
    rng = random.Random(0)
    for pool in (random_pool(rng) for _ in range(150)):
        for k in range(1, len(pool) + 1):
            assert estimate(pool, k) == pytest.approx(fmean(map(method, combinations(pool, k))))


def test_a_pool_too_large_to_count_is_drawn_from_repeatably(monkeypatch):
    groups = [0] * 20 + [1] * 18 + [2] * 12 + list(range(3, 10)) + [None] * 7
    pool, counts = [sample(group == 0, group=group) for group in groups], (1, 2, 8, 32, 64)
    exact = [figures.vote_of(pool, k) for k in counts]
    monkeypatch.setattr(figures, "_LARGEST_EXACT_POOL", 0)
    drawn = [figures.vote_of(pool, k) for k in counts]
    assert drawn != exact and drawn == pytest.approx(exact, abs=0.035)
    figures._share_of_draws_won.cache_clear()
    assert drawn == [figures.vote_of(pool[::-1], k) for k in counts]


def test_a_pool_of_thousands_does_not_overflow():
    pool = [sample(n % 3 == 0, group=min(n % 3, 1), score=n) for n in range(3000)]
    assert figures.vote_of(pool, 1500) == 0
    assert figures.pass_at_k(pool, 1500) == 1
    assert figures.best_of(pool, 1500) == pytest.approx(1 / 7, abs=0.01)


def test_a_curve_averages_over_the_pool_and_ends_at_the_runs_own_verdicts():
    pool = [sample(group == 1, group=group) for group in (0, 0, 1, 1)]
    run = Run({"strategy": "vote", "samples": 4}, [result(0, False, pool)], counts=[1, 2, 4])
    points = [(p.samples, p.accuracy, p.pass_at_k, p.tokens_per_problem) for p in curve_of(run)]
    assert points == [(1, 0.5, 0.5, 10), (2, 0.5, pytest.approx(5 / 6), 20), (4, 0, 1, 40)]


def test_the_paired_test_is_exact():
    for tosses in range(9):
        heads = [sum(each) for each in product((0, 1), repeat=tosses)]
        for wins in range(tosses + 1):
            as_uneven = fmean(abs(2 * n - tosses) >= abs(2 * wins - tosses) for n in heads)
            assert sign_test(wins, tosses - wins) == as_uneven
    assert sign_test(5100, 4900) == pytest.approx(0.0466, abs=1e-4)


def test_seven_wins_to_none_are_a_verdict_though_the_intervals_overlap():
    runs = [
        Run({"strategy": name, "shots": shots}, [result(n, n < right) for n in range(100)])
        for name, shots, right in (("vote", "abc", 53), ("greedy", None, 46))
    ]
    comparison = compare(runs)
    (pair,), (high, low) = comparison.pairs, comparison.summaries
    assert high.confidence_interval[0] < low.confidence_interval[1]
    assert (pair.a, pair.b, pair.wins, pair.losses, pair.p_value) == (
        "vote",
        "greedy",
        7,
        0,
        1 / 64,
    )
    assert pair.differences == {"strategy": ("vote", "greedy"), "shots": ("abc", None)}


def test_a_version_1_result_meets_the_problem_that_is_now_read_more_fully():
    old = Run({"strategy": "greedy"}, [result(0, False)])
    new = Run({"strategy": "vote"}, [result(1, True, released_fingerprint="0")])
    assert compare([new, old]).pairs[0].wins == 1
