"""Accuracy with its uncertainty and its cost, for a run and for each smaller number of samples."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import comb, fsum
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scaffold_cpu.answers import UNSUPPORTED

from .records import Result, Run, Sample

CONFIDENCE = 0.95
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
# Counting takes time that grows with a power of the pool, so larger votes are drawn at random.
_LARGEST_EXACT_POOL = 64
_DRAWS = 2000


@dataclass(frozen=True)
class Summary:
    name: str
    problems: int
    correct: int
    accuracy: float
    confidence_interval: tuple[float, float]
    # Of the chosen outputs.
    truncated: int
    tokens: int
    tokens_per_problem: float
    discarded_tokens: int
    prompt_tokens: int
    seconds: float
    # These are None if a result comes from version 1 of the format, which did not keep them.
    prefill_tokens: int | None
    cached_tokens: int | None
    total_samples: int | None
    truncated_samples: int | None
    samples_ended_in_thinking: int | None
    # Chosen programs, and samples, that needed what Monty lacks. They count as not right.
    unsupported: int = 0
    unsupported_samples: int = 0


def summarise(name: str, results: Sequence[Result]) -> Summary:
    correct = sum(result.correct for result in results)
    tokens = sum(result.tokens for result in results)
    samples = [sample for result in results for sample in result.samples]
    kept = all(result.samples for result in results)
    return Summary(
        name=name,
        problems=len(results),
        correct=correct,
        accuracy=correct / len(results),
        confidence_interval=wilson_interval(correct, len(results)),
        truncated=sum(result.truncated for result in results),
        tokens=tokens,
        tokens_per_problem=tokens / len(results),
        discarded_tokens=sum(result.discarded_tokens for result in results),
        prompt_tokens=sum(result.prompt_tokens for result in results),
        seconds=max(result.elapsed for result in results),
        prefill_tokens=_total(result.prefill_tokens for result in results),
        cached_tokens=_total(result.cached_tokens for result in results),
        total_samples=len(samples) if kept else None,
        truncated_samples=sum(each.truncated for each in samples) if kept else None,
        samples_ended_in_thinking=sum(each.ended_in_thinking for each in samples) if kept else None,
        unsupported=sum(map(_is_unsupported, results)),
        unsupported_samples=sum(map(_is_unsupported, samples)),
    )


def _is_unsupported(graded: Result | Sample) -> bool:
    return graded.failure is not None and graded.answer == UNSUPPORTED


def wilson_interval(successes: float, trials: float) -> tuple[float, float]:
    """Unlike the normal approximation, it holds for few trials and for rates near 0 or 1."""
    z, failures = _Z, max(trials - successes, 0)
    centre = (successes + z**2 / 2) / (trials + z**2)
    radius = z * math.sqrt(successes * failures / trials + z**2 / 4) / (trials + z**2)
    # At the two ends the bound is exact, and rounding must not move it past the rate.
    return (centre - radius if successes else 0.0, centre + radius if failures else 1.0)


def mean_and_interval(
    by_problem: Iterable[Sequence[float]], within: tuple[float, float]
) -> tuple[float, tuple[float, float]]:
    """A problem's values are averaged first, since they are not independent of each other."""
    means = np.array([fmean(values) for values in by_problem])
    radius = _Z * means.std(ddof=1) / math.sqrt(len(means))
    low, high = np.clip([means.mean() - radius, means.mean() + radius], *within)
    return float(means.mean()), (float(low), float(high))


def _total(counts: Iterable[int | None]) -> int | None:
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total


@dataclass(frozen=True)
class CurvePoint:
    # None if a user's factory decides.
    samples: int | None
    accuracy: float
    confidence_interval: tuple[float, float]
    # The chance that any of the samples is right. None if the samples were not kept.
    pass_at_k: float | None
    tokens_per_problem: float
    # Those, and the prompt tokens that any model computed. None if the file did not keep them.
    computed_per_problem: float | None = None


class _Figures(NamedTuple):
    """What one problem adds to a point."""

    correct: float
    any_correct: float | None
    tokens: float
    prefill_tokens: float | None


def curve_of(*runs: Run) -> list[CurvePoint]:
    """A point for each count that all results can speak for. The runs differ only in seed."""
    run, points = runs[0], []
    if not run.results:
        return []
    largest = run.settings.get("samples")
    for count in (*run.counts[:-1], None):
        by_problem = defaultdict(list)
        for each in runs:
            copies: Counter[str] = Counter()
            for result in each.results:
                copies[result.fingerprint] += 1
                known = _with_fewer(each, result, count) if count else _as_run(result, largest)
                by_problem[result.fingerprint, copies[result.fingerprint]].append(known)
        problems: list[Any] = list(by_problem.values())
        if all(map(all, problems)):
            points.append(_point(count or largest, problems))
    return points


def _as_run(result: Result, count: int | None) -> _Figures:
    any_correct = result.any_correct if result.samples or count == 1 else None
    return _Figures(result.correct, any_correct, result.tokens, result.prefill_tokens)


def _with_fewer(run: Run, result: Result, count: int) -> _Figures | None:
    for trial in result.trials:
        if trial.samples == count:
            return _Figures(trial.correct, trial.any_correct, trial.tokens, trial.prefill_tokens)
    chance, pool = pooled(run.settings), result.samples
    if chance is None or len(pool) < count:
        return None
    # The prompt is computed once for any number of samples, but each sample is scored.
    saved = result.scoring_tokens * (1 - count / len(pool))
    prefill = None if result.prefill_tokens is None else result.prefill_tokens - saved
    tokens = result.tokens * count / len(pool)
    return _Figures(chance(pool, count), pass_at_k(pool, count), tokens, prefill)


def _point(count: int | None, by_problem: Sequence[Sequence[_Figures]]) -> CurvePoint:
    problems = [each for seeds in by_problem for each in seeds]
    means = [fmean(each.correct for each in seeds) for seeds in by_problem]
    accuracy = fmean(means)
    # Seeds share their problems, so they count for as many independent trials as would vary so.
    spread = fmean((each - accuracy) ** 2 for each in means)
    worth = accuracy * (1 - accuracy) / max(spread, 1e-12)
    trials = min(len(means) * max(worth, 1), len(problems))
    passes = [problem.any_correct for problem in problems if problem.any_correct is not None]
    computed = [p.tokens + p.prefill_tokens for p in problems if p.prefill_tokens is not None]
    return CurvePoint(
        samples=count,
        accuracy=accuracy,
        # An average over subsets varies less than a verdict does, so this interval errs wide.
        confidence_interval=wilson_interval(fsum(means) * (trials / len(means)), trials),
        pass_at_k=fmean(passes) if len(passes) == len(problems) else None,
        tokens_per_problem=fmean(problem.tokens for problem in problems),
        computed_per_problem=fmean(computed) if len(computed) == len(problems) else None,
    )


# The next three give the chance of being right with k samples, over the k-subsets of a pool.
def pass_at_k(pool: Sequence[Sample], k: int) -> float:
    """The unbiased estimate that any of k samples is right (Chen et al., 2021)."""
    wrong = sum(not sample.correct for sample in pool)
    return 1 - comb(wrong, k) / comb(len(pool), k)


def best_of(pool: Sequence[Sample], k: int) -> float:
    """The highest score wins, of those with a reply. Samples that tie for it share the win."""
    by_rank = _verdicts_by(pool, lambda sample: (not sample.ended_in_thinking, sample.score or 0))
    chance, below, subsets = 0.0, 0, comb(len(pool), k)
    for _, verdicts in sorted(by_rank.items()):
        topped_by_these = comb(below + len(verdicts), k) - comb(below, k)
        chance += topped_by_these / subsets * _share(verdicts)
        below += len(verdicts)
    return chance


def vote_of(pool: Sequence[Sample], k: int) -> float:
    """The commonest answer wins. Answers that tie share the win."""
    by_group = _verdicts_by(pool, lambda sample: sample.group)
    by_group.pop(None, None)
    abstainers, chance = [sample for sample in pool if sample.group is None], 0.0
    if len(abstainers) >= k:
        # If nobody votes, the output is any sample with a reply.
        chance = comb(len(abstainers), k) / comb(len(pool), k) * best_of(abstainers, k)
    # Sorted by size, so that pools of one shape hit the cache of `_subsets_won`.
    groups = sorted(by_group.values(), key=len)
    sizes = tuple(map(len, groups))
    for verdicts in filter(any, groups):
        index = sizes.index(len(verdicts))
        rivals = sizes[:index] + sizes[index + 1 :]
        if len(pool) <= _LARGEST_EXACT_POOL:
            wins = _subsets_won(len(verdicts), rivals, len(abstainers))[k] / comb(len(pool), k)
        else:
            wins = _share_of_draws_won(len(verdicts), rivals, len(abstainers), k)
        chance += float(wins) * _share(verdicts)
    return min(chance, 1.0)


def pooled(settings: Mapping[str, Any]) -> Callable[[Sequence[Sample], int], float] | None:
    """One of those, if the method's samples are independent and whole, so one pool serves all."""
    options = settings.get("options")
    if isinstance(options, Mapping) and options.get("scorer") == "tests":
        return None  # A program's score depends on the others that agree with it.
    return {"vote": vote_of, "best-of-n": best_of}.get(str(settings.get("strategy")))


@lru_cache(maxsize=4096)
def _subsets_won(size: int, rivals: tuple[int, ...], abstainers: int) -> NDArray[np.float64]:
    """How many subsets of each length a group wins. A tie among t answers counts as 1/t."""
    pool = size + sum(rivals) + abstainers
    won = np.zeros(pool + 1)
    for votes in range(1, size + 1):
        # ways[n, t]: subsets of n samples in which the group has `votes`, t rivals have as many,
        # and none has more.
        ways = np.zeros((pool + 1, len(rivals) + 1))
        for silent in range(abstainers + 1):
            ways[votes + silent, 0] = comb(size, votes) * comb(abstainers, silent)
        for rival in rivals:
            before, ways = ways, ways.copy()
            for taken in range(1, min(rival, votes - 1) + 1):
                ways[taken:] += float(comb(rival, taken)) * before[:-taken]
            ways[votes:, 1:] += float(comb(rival, votes)) * before[:-votes, :-1]
        won += (ways / np.arange(1, len(rivals) + 2)).sum(axis=1)
    return won


@lru_cache(maxsize=4096)
def _share_of_draws_won(size: int, rivals: tuple[int, ...], abstainers: int, k: int) -> float:
    sizes = [size, *rivals, abstainers]
    # Seeded by the pool's shape: a report repeats, and the errors of different problems cancel.
    votes = np.random.default_rng([k, *sizes]).multivariate_hypergeometric(sizes, k, _DRAWS)[:, :-1]
    leaders = votes == votes.max(axis=1, keepdims=True)
    return float(np.mean((leaders[:, 0] & (votes[:, 0] > 0)) / leaders.sum(axis=1)))


def _verdicts_by(
    pool: Sequence[Sample], key: Callable[[Sample], Hashable]
) -> dict[Any, list[bool]]:
    verdicts = defaultdict(list)
    for sample in pool:
        verdicts[key(sample)].append(sample.correct)
    return verdicts


def _share(verdicts: Sequence[bool]) -> float:
    return sum(verdicts) / len(verdicts)
