"""Whether new results may join those in a file, and bringing its verdicts up to date."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from scaffold_cpu.records import FileError, plain
from scaffold_cpu.scaffolding import (
    GenerationTask,
    MajorityVoteController,
    ModelWorker,
    NativeGenerationController,
)
from scaffold_cpu.text import Split

from .figures import pooled
from .grader import Grader
from .problems import Problem
from .records import Result, Run, differences
from .runner import Experiment, length_of

_log = logging.getLogger(__name__)

_THE_MODEL = ("weights", "tokenizer", "chat_template", "end_tokens")


def resumed(
    path: Path, stored: Run, wanted: Run, problems: Sequence[Problem], experiment: Experiment
) -> Run:
    """The `wanted` run with its file's results, graded anew, or a refusal. No model is loaded."""
    _check_same_run(path, stored, wanted, problems)
    # Only 0.1 recorded its build, and a file goes on with the kind of digest that it began with.
    is_from_a_build = "build" in stored.engine
    engine = experiment.setup.identity(by_sha256=is_from_a_build)
    begun_on = ({"arithmetic": "1"} if is_from_a_build else {}) | stored.engine
    _check_same_engine(path, begun_on, engine)
    grader, is_plain_vote = experiment.grader, stored.settings.get("strategy") == "vote"
    results = []
    for result in stored.results:
        problem = problems[result.index]
        is_edited = result.graded_with not in (None, grader.digest(problem))
        has_votes = any(sample.group is not None for sample in result.samples)
        if is_edited and (result.trials or has_votes and not is_plain_vote):
            raise _refusal(path, f"another row {result.index + 1}, or math-verify came or went")
        # Our rules may have improved, but a user's grader and a row's tests have not, and are slow.
        is_slow = stored.settings.get("grader_source") or problem.tests
        is_current = is_slow and result.graded_with and not is_edited
        if is_edited and has_votes:
            result = _voted_again(result, problem, grader)
        results.append(result if is_current else _regraded(result, problem, grader))
    if count := sum(a.correct != b.correct for a, b in zip(results, stored.results, strict=True)):
        _log.warning("%s: its results were graded anew, and %d verdicts changed", path, count)
    return replace(wanted, results=results, engine=engine | begun_on)


def _regraded(old: Result, problem: Problem, grader: Grader) -> Result:
    """`old` itself, unless a verdict has changed, or what it was graded with."""
    grade = cache(partial(grader.grade, problem))

    def graded(it: Any, is_unfinished: bool) -> Any:
        verdict = grade(Split(it.text, it.thinking, is_unfinished))
        return it if verdict.correct == it.correct else replace(it, **verdict._asdict())

    samples = [graded(each, each.ended_in_thinking) for each in old.samples]
    result: Result = graded(replace(old, samples=samples), 0 < len(old.text) == old.thinking)
    if result == old and old.graded_with in (None, grader.digest(problem)):
        return old
    return replace(result, expected=problem.answer, graded_with=grader.digest(problem))


def _voted_again(result: Result, problem: Problem, grader: Grader) -> Result:
    tasks = [
        GenerationTask(
            input_str=problem.asked,
            output_str=each.text,
            finish_reason="length" if each.truncated else "stop",
            thinking_split=Split(each.text, each.thinking or 0, each.ended_in_thinking),
        )
        for each in result.samples
    ]
    hooks: dict[str, Any] = {"extract_answer": grader.extractor, "same_answer": grader.same_answer}
    vote = MajorityVoteController(NativeGenerationController(), **hooks)
    index, answer = vote.majority_vote([[task] for task in tasks])
    groups = [vote.ballots.get(id(task), (None, None))[1] for task in tasks]
    samples = [replace(s, group=group) for s, group in zip(result.samples, groups, strict=True)]
    votes = plain(tasks[index].customized_result_fields) | {"answer": answer}
    result = replace(result, samples=samples, metadata=result.metadata | votes)
    chosen = ("text", "thinking", "truncated", "answer", "correct", "failure")
    return replace(result, **{name: getattr(samples[index], name) for name in chosen})


def _check_same_run(path: Path, stored: Run, wanted: Run, problems: Sequence[Problem]) -> None:
    changes = differences(stored.settings, wanted.settings)
    # A pooled method derives its smaller counts. Any other ran each, so they must match.
    if not pooled(stored.settings) and stored.counts[:-1] != wanted.counts[:-1]:
        changes["samples"] = (stored.counts or stored.settings.get("samples"), wanted.counts)
    if changes:
        raise _refusal(path, f"other settings ({_described(changes)})")
    read_otherwise = 0
    for result in stored.results:
        problem = problems[result.index] if 0 <= result.index < len(problems) else None
        if problem and result.fingerprint == problem.fingerprint:
            continue
        # An earlier release may have read the same cell as another reference.
        is_older = result.graded_with is None and problem and not problem.shown
        if problem and is_older and result.question == problem.question:
            continue
        is_version_1 = result.released_fingerprint is None
        if not (problem and is_version_1 and result.fingerprint == problem.released_fingerprint):
            raise _refusal(path, f"other problems (number {result.index + 1} differs)")
        read_otherwise += 1
    if read_otherwise:
        _log.warning(
            "%s: %d of its results are from a release that read less of the problem, or another "
            "reference; their texts stay, so choose another --output to run them again",
            path,
            read_otherwise,
        )


def _check_same_engine(path: Path, stored: dict[str, Any], now: dict[str, Any]) -> None:
    """Other weights are another model. Other arithmetic or another CPU only rounds differently."""
    known = stored.keys() & now.keys()
    changes = {name: pair for name, pair in differences(stored, now).items() if name in known}
    if other_model := [name for name in _THE_MODEL if name in changes]:
        raise _refusal(path, f"a model of this name whose {' and '.join(other_model)} differed")
    if "reward_weights" in changes:
        raise _refusal(path, "a reward model of this name whose weights differed")
    if changes:
        _log.warning(
            "%s was begun on another engine (%s), so its samples may differ from an unbroken run's",
            path,
            _described(changes),
        )


def check_same_cache(
    path: Path, stored: Run, experiment: Experiment, worker: ModelWorker, todo: Iterable[Problem]
) -> None:
    """A KV cache that holds less than the context cuts samples short. None holds all of it."""
    sizes = stored.engine.get("kv_tokens"), worker.identity().get("kv_tokens")
    if sizes[0] == sizes[1]:
        return
    lengths = [
        length_of(experiment.prompt(each, worker.tokenizer), worker.tokenizer) for each in todo
    ]
    longest = max(lengths + [result.prompt_tokens for result in stored.results])
    if min(filter(None, sizes)) < longest + (experiment.setup.limits["max_tokens"] or 0):
        before, after = (f"{size} tokens" if size else "the whole context" for size in sizes)
        raise FileError(
            path,
            f"it was made with a KV cache that held {before}, and this one holds {after}, so they "
            "would cut samples at different lengths; set --kv-cache-bytes as before, or choose "
            "another --output",
        )


def _described(changes: dict[str, tuple[Any, Any]]) -> str:
    return "; ".join(
        f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changes.items()
    )


def _refusal(path: Path, cause: str) -> FileError:
    return FileError(path, f"it was made with {cause}; choose another --output")
