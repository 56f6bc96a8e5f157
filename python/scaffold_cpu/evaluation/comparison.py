"""Runs side by side, with a verdict on each two."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from os import PathLike
from typing import Any

from .figures import CurvePoint, Summary, curve_of, summarise
from .records import Run, differences
from .results_file import read_runs

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pair:
    a: str
    b: str
    # The problems that only `a` got right, and those that only `b` did.
    wins: int
    losses: int
    # How often two equally good methods would differ by this much, in either direction.
    p_value: float
    # The settings that differ, each with the values of `a` and `b`.
    differences: dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Comparison:
    # A summary and a curve for each run, in the order given.
    summaries: list[Summary]
    curves: list[list[CurvePoint]]
    pairs: list[Pair]

    def to_dict(self) -> dict[str, Any]:
        """As `eval --json --compare` prints it."""
        runs = [
            asdict(summary) | {"curve": [asdict(point) for point in curve]}
            for summary, curve in zip(self.summaries, self.curves, strict=True)
        ]
        return {"runs": runs, "pairs": [asdict(pair) for pair in self.pairs]}


def compare(runs: Mapping[str, Run] | Iterable[Run | str | PathLike[str]]) -> Comparison:
    """Compare runs, or results files, over the problems that all of them have finished.

    A run goes by its strategy. Its key or file is added where that would not tell it apart.
    """
    keyed = read_runs(runs)
    models = {str(run.settings.get("model")) for run in keyed.values()}
    names_suffice = len({run.name for run in keyed.values()}) == len(keyed) and len(models) == 1
    named = {
        run.name if names_suffice else f"{run.name} ({key})": run
        for key, run in _on_shared_problems(keyed).items()
    }
    return Comparison(
        summaries=[summarise(name, run.results) for name, run in named.items()],
        curves=[curve_of(run) for run in named.values()],
        pairs=[_pair(a, named[a], b, named[b]) for a, b in combinations(named, 2)],
    )


def sign_test(wins: int, losses: int) -> float:
    """McNemar's exact test, two-sided: each disagreement is the toss of a fair coin."""
    tosses, tail, ways = wins + losses, 0, 1
    for heads in range(min(wins, losses) + 1):
        tail += ways
        ways = ways * (tosses - heads) // (heads + 1)
    return min(1.0, 2 * tail / (1 << tosses))


def with_common_fingerprints(runs: Mapping[str, Run]) -> Mapping[str, Run]:
    """The runs, with fingerprints by which one problem is the same in all of them."""
    # Version 1 knew a problem by less, so beside such a file every run goes by that.
    is_old = any(each.released_fingerprint is None for run in runs.values() for each in run.results)
    # Templates that show different columns put one problem in different ways.
    differ = len({str(run.settings.get("prompt_template")) for run in runs.values()}) > 1
    if is_old or (differ and all(map(_questions_suffice, runs.values()))):
        return {key: _as_version_1_knew_it(run) for key, run in runs.items()}
    return runs


def _on_shared_problems(runs: Mapping[str, Run]) -> dict[str, Run]:
    runs = with_common_fingerprints(runs)
    finished = [{result.fingerprint for result in run.results} for run in runs.values()]
    shared = set.intersection(*finished)
    if not shared:
        raise ValueError("the runs have no finished problem in common")
    if any(each != shared for each in finished):
        _log.warning("comparing only the %d problems that every run has finished", len(shared))
    return {
        key: replace(run, results=[each for each in run.results if each.fingerprint in shared])
        for key, run in runs.items()
    }


def _questions_suffice(run: Run) -> bool:
    """Whether the question cell and the answer tell its problems apart."""
    bare, whole = (
        {getattr(r, key) for r in run.results} for key in ("released_fingerprint", "fingerprint")
    )
    return len(bare) == len(whole)


def _as_version_1_knew_it(run: Run) -> Run:
    renamed = (replace(r, fingerprint=r.released_fingerprint or r.fingerprint) for r in run.results)
    return replace(run, results=list(renamed))


def _pair(name_a: str, a: Run, name_b: str, b: Run) -> Pair:
    # A problem that a file repeats gets the same samples again, so it is evidence only once.
    right_a, right_b = ({r.fingerprint for r in run.results if r.correct} for run in (a, b))
    wins, losses = len(right_a - right_b), len(right_b - right_a)
    differing = differences(a.settings, b.settings)
    # Engines are compared only for one model. An older file records less of its engine.
    if a.engine and b.engine and "model" not in differing:
        known = a.engine.keys() & b.engine.keys()
        if ("build" in a.engine) != ("build" in b.engine):  # 0.1 hashed local files in another way.
            known -= {"weights", "tokenizer", "reward_weights"}
        differing = {
            k: v for k, v in differences(a.engine, b.engine).items() if k in known
        } | differing
        # The KV cache's size varies with free memory, and matters only if it cut a sample.
        if not any(result.truncated for run in (a, b) for result in run.results):
            differing.pop("kv_tokens", None)
    return Pair(name_a, name_b, wins, losses, sign_test(wins, losses), differing)
