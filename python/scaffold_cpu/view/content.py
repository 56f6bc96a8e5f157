"""What the page's script is given: an overview to open with, and each problem's details.

A run has `name` and `results`, and may have `source`, `settings`, `summary` and `curve`. Those
last two, a result and its `samples` have the fields of `eval`'s records. A result needs only
`index` and `text`. Beside a `text`, `thinking` says how many of its characters to fold. A pair
compares the runs named `a` and `b`.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

Json = Mapping[str, Any]
# One problem's result in each run, or None where a run lacks it.
Outcomes = list[Json | None]

_TRACE_VERSION = 1
_VERDICT = ("answer", "correct", "truncated")
_FIGURES = ("tokens", "prefill_tokens", "cached_tokens")


def problems_of(runs: Sequence[Json]) -> list[Outcomes]:
    """Problems are matched by their fingerprints, so two files' third ones are not confused."""
    problems: dict[Any, Outcomes] = defaultdict(lambda: [None] * len(runs))
    for column, run in enumerate(runs):
        copies: Counter[Any] = Counter()
        for result in sorted(run["results"], key=lambda result: result["index"]):
            identity = result.get("fingerprint", result["index"])
            problems[identity, copies[identity]][column] = result
            copies[identity] += 1
    return sorted(problems.values(), key=lambda problem: _first(problem, "index") or 0)


def overview(runs: Sequence[Json], pairs: Sequence[Json], problems: list[Outcomes]) -> Json:
    return {
        "runs": [
            {
                **{name: run.get(name) for name in ("name", "source", "summary")},
                "curve": run.get("curve", []),
                "settings": {name: _shown(item) for name, item in run.get("settings", {}).items()},
            }
            for run in runs
        ],
        "pairs": list(pairs),
        "problems": [
            {
                "index": _first(problem, "index") or 0,
                "question": _first(problem, "question") or "",
                "expected": _first(problem, "expected"),
                "results": [result and _outcome(result) for result in problem],
            }
            for problem in problems
        ],
    }


def problem_details(problem: Outcomes) -> list[Json | None]:
    return [result and _details(result) for result in problem]


def _first(problem: Outcomes, name: str) -> Any:
    return next((result[name] for result in problem if result and result.get(name)), None)


def _outcome(result: Json) -> Json:
    samples = result.get("samples") or ()
    return {
        **{name: result.get(name) for name in _VERDICT},
        "samples": len(samples),
        "right": sum(bool(sample.get("correct")) for sample in samples),
        "cut": sum(bool(sample.get("truncated")) for sample in samples),
    }


def _details(result: Json) -> Json:
    metadata = dict(result.get("metadata") or {})
    details: dict[str, Any] = {
        **{
            name: result.get(name) for name in ("text", "thinking", "failure", *_VERDICT, *_FIGURES)
        },
        "tally": _tally(result, metadata.get("votes")),
        "metadata": {name: _shown(item) for name, item in metadata.items()},
        "samples": list(result.get("samples") or ()),
    }
    if (trace := result.get("trace")) is None:
        return details
    if (version := trace.get("version")) != _TRACE_VERSION:
        return details | {"notice": f"This release cannot show a trace of version {version!r}."}
    try:
        return details | _with_samples(trace, details["samples"])
    except (AttributeError, LookupError, TypeError):
        return details | {"notice": "The trace is damaged, and is not shown."}


def _with_samples(trace: Json, samples: list[Json]) -> dict[str, Any]:
    """Give each sample's verdict to the task that wrote it, so that its text is there once."""
    # A browser would round a seed of 64 bits.
    tasks = [{**task, "seed": _shown(task.get("seed", ""))} for task in trace["tasks"]]
    writers = defaultdict(list)
    for task in reversed(tasks):
        if not task.get("scoring"):
            writers[task.get("output", "")].append(task)
    others = []
    for sample in samples:
        if writers[sample["text"]]:
            writers[sample["text"]].pop()["sample"] = {
                name: sample.get(name) for name in (*_VERDICT, "failure")
            }
        else:
            others.append(sample)
    notes = [
        {**note, "data": {name: _shown(item) for name, item in note.get("data", {}).items()}}
        for note in trace["notes"]
    ]
    shown = {name: trace.get(name) for name in ("end", "status", "error", "chosen", "branches")}
    return {"trace": shown | {"tasks": tasks, "notes": notes}, "samples": others}


def _tally(result: Json, votes: Any) -> list[Json]:
    """The controller's own count if it gave one, or else that of the samples' answers."""
    samples = result.get("samples") or ()
    if not _is_tally(votes):
        votes = Counter(sample["answer"] for sample in samples if sample["answer"]).most_common()
        votes = votes if len(samples) > 1 else []
    verdicts = {each.get("answer"): each.get("correct") for each in (*samples, result)}
    return [
        {"answer": _shown(answer), "votes": count, "correct": verdicts.get(_shown(answer))}
        for answer, count in votes
    ]


def _is_tally(votes: Any) -> bool:
    # A user's controller may mean something else by `votes`.
    return isinstance(votes, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], int | float)
        for pair in votes
    )


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
