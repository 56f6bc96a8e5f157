"""Runs side by side, with a verdict on each two."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from os import PathLike
from statistics import fmean, mode
from typing import Any

from scaffold_cpu.records import without_folder

from .figures import CurvePoint, Summary, curve_of, summarise
from .records import Run, differences
from .results_file import read_runs

_log = logging.getLogger(__name__)

_FEW_RUNS = 6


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
class TableRow:
    """The runs of one setting, pooled over their seeds."""

    name: str
    strategy: str
    # Those in which the rows differ.
    settings: dict[str, Any]
    seeds: list[int]
    problems: int
    curve: list[CurvePoint]
    # Against the most accurate row: problems that more of this one's seeds get right, and fewer.
    wins: int
    losses: int
    p_value: float


@dataclass(frozen=True)
class Comparison:
    # A summary and a curve for each run, in the order given.
    summaries: list[Summary]
    curves: list[list[CurvePoint]]
    pairs: list[Pair]
    table: Sequence[TableRow] = ()

    @property
    def is_crowded(self) -> bool:
        """Whether a reader is better served by the table than by every run and every pair."""
        return len(self.summaries) > (2 if len(self.table) < len(self.summaries) else _FEW_RUNS)

    def to_dict(self) -> dict[str, Any]:
        """As `eval --json --compare` prints it."""
        runs = [
            asdict(summary) | {"curve": [asdict(point) for point in curve]}
            for summary, curve in zip(self.summaries, self.curves, strict=True)
        ]
        rest = {"pairs": list(map(asdict, self.pairs)), "table": list(map(asdict, self.table))}
        return {"runs": runs, **rest}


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
        table=_table(list(named.values())),
    )


def by_setting(runs: Iterable[Run]) -> dict[str, tuple[dict[str, Any], list[Run]]]:
    """Runs that differ only in their seeds, under a name, with the settings that set them apart."""
    groups: list[tuple[dict[str, Any], dict[Any, Run]]] = []
    for run in runs:
        own = {name: value for name, value in run.settings.items() if name != "seed"}
        own = own | (own.pop("options", None) or {})
        # Other weights, or another server, may stand behind one name.
        own |= {name: run.engine.get(name) for name in ("weights", "server")}
        if (group := next((g for g in groups if not differences(g[0], own)), None)) is None:
            groups.append(group := (own, {}))
        # A seed that was run twice is evidence once.
        kept = group[1].setdefault(seed := run.settings.get("seed"), run)
        group[1][seed] = max(kept, run, key=lambda each: len(each.results))
    differing = (name for own, _ in groups for name in differences(groups[0][0], own))
    varied = sorted(dict.fromkeys(differing), key=lambda name: name != "model")
    # A digest is shown only where what it belongs to is the same.
    owners = {
        name: "model" if name == "weights" else name.removesuffix("_source") for name in varied
    }
    shown = [name for name, owner in owners.items() if owner == name or owner not in varied]
    named: dict[str, tuple[dict[str, Any], list[Run]]] = {}
    usual_model = mode(own.get("model") for own, _ in groups)
    for own, by_seed in groups:
        members = list(by_seed.values())
        namesakes = [
            it for it, others in groups if next(iter(others.values())).name == members[0].name
        ]
        # The usual model goes without saying, and so does a setting that tells no more rows apart.
        told = ["model"] if own.get("model") != usual_model else []
        for key in (key for key in shown if key not in told):
            if _kinds(namesakes, [*told, key]) > _kinds(namesakes, told):
                told.append(key)
        told = [key for key in told if own.get(key) is not None]
        name = ", ".join([members[0].name, *(f"{key}={_brief(own[key])}" for key in told)])
        name += f" ({len(named) + 1})" if name in named else ""
        named[name] = {key: own.get(key) for key in shown}, members
    return named


def _kinds(settings: list[dict[str, Any]], keys: list[str]) -> int:
    return len({ascii([each.get(key) for key in keys]) for each in settings})


def _brief(value: Any) -> str:
    text = without_folder(str(value)).replace("\n", "\\n")
    text = text.partition("://")[2] or text
    return text if len(text) <= 32 else f"{text[:14]}...{text[-15:]}"


def _table(runs: list[Run]) -> list[TableRow]:
    groups, shares = by_setting(runs), {}
    for name, (_, members) in groups.items():
        verdicts = defaultdict(list)
        for result in (result for run in members for result in run.results):
            verdicts[result.fingerprint].append(result.correct)
        shares[name] = {problem: fmean(own) for problem, own in verdicts.items()}
    best, rows = max(shares.values(), key=lambda own: sum(own.values())), []
    for name, (settings, members) in groups.items():
        wins = sum(share > best[problem] for problem, share in shares[name].items())
        losses = sum(share < best[problem] for problem, share in shares[name].items())
        seeds = [run.settings.get("seed", 0) for run in members]
        figures = len(members[0].results), curve_of(*members), wins, losses, sign_test(wins, losses)
        rows.append(
            TableRow(name, str(members[0].settings.get("strategy")), settings, seeds, *figures)
        )
    return rows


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
