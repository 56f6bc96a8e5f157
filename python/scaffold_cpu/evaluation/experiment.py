"""`evaluate`: a method's accuracy and cost on a set of problems."""

import logging
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

from tqdm import tqdm

from scaffold_cpu import EngineError
from scaffold_cpu.answers import final_reference
from scaffold_cpu.engine import EngineOptions, default_store_path
from scaffold_cpu.records import plain, printable, require_positive
from scaffold_cpu.scaffolding import DEFAULT_SAMPLES, ModelWorker, Setup, check_seed

from .figures import CurvePoint, Summary, curve_of, pooled, summarise
from .grader import Grader, is_built_in
from .problems import Problem, Problems, read_problems, unseen_text
from .prompts import PromptFormat
from .records import Run
from .results_file import VERSION, ResultsFile
from .resuming import check_same_cache, resumed
from .runner import Experiment, Failure, solve_all

_log = logging.getLogger(__name__)

# Enough to keep the multipliers full. More would only use memory and put off the first result.
SAMPLES_IN_FLIGHT = 32

# What a chat template is told today's date is. The real one would change the prompts overnight.
_DATE = "2026-01-01"
_SHOWN_LAYOUTS = 6


@dataclass(frozen=True, kw_only=True)
class Report:
    run: Run
    failures: list[Failure]
    # What the engine did in this call: tokens that it generated, and that the sample store held.
    generated_tokens: int = 0
    replayed_tokens: int = 0

    @cached_property
    def summary(self) -> Summary:
        """The figures of the largest count."""
        return summarise(self.run.name, self.run.results)

    @cached_property
    def curve(self) -> list[CurvePoint]:
        return curve_of(self.run)

    def to_dict(self) -> dict[str, Any]:
        """As `eval --json` prints it."""
        return asdict(self.summary) | {
            "curve": [asdict(point) for point in self.curve],
            "generated_tokens": self.generated_tokens,
            "replayed_tokens": self.replayed_tokens,
            "failed": len(self.failures),
            "settings": self.run.settings,
        }

    def __repr__(self) -> str:
        # Not every sample of every problem, which is what a notebook would print.
        return f"Report({self.summary}, failed={len(self.failures)})"


def evaluate(
    problems: Problems,
    model: str | PathLike[str],
    *,
    strategy: str = "greedy",
    samples: int | Iterable[int] | None = None,
    options: Mapping[str, Any] | None = None,
    reward_model: str | PathLike[str] | None = None,
    sampling_params: Mapping[str, Any] | None = None,
    seed: int = 0,
    limit: int | None = None,
    prompt_template: str | None = None,
    shots: Problems | None = None,
    raw: bool = False,
    system: str | None = None,
    think: bool = True,
    grader: str | Callable[..., Any] = "auto",
    extractor: str | Callable[[str], Any] | None = None,
    question_column: str | None = None,
    choices_column: str | None = None,
    answer_column: str | None = None,
    encoding: str | None = None,
    output: str | PathLike[str] | None = None,
    sample_store: str | PathLike[str] | bool | None = True,
    concurrency: int | None = None,
    replicas: int | None = None,
    ray_address: str | None = None,
    progress: bool = False,
    **engine_options: Any,
) -> Report:
    """Do what `scaffold-cpu eval` does. The keywords are its options, and those of `LLM`.

    `problems` and `shots` are files, or rows as dicts. `samples` may be several counts, for a
    curve. `sample_store` is a path, True for the one in the user's cache folder, or None.
    A problem that fails is listed in the report. If all do, the first error is raised.
    """
    given = {"limit": limit, "concurrency": concurrency, "replicas": replicas}
    require_positive(**{name: count for name, count in given.items() if count is not None})
    if ray_address is not None and not replicas:
        raise ValueError("ray_address needs replicas")
    # Each problem derives its own seeds from the run's, so the strategy does not get that.
    sampling = dict(sampling_params or {})
    if (other_seed := sampling.pop("seed", None)) is not None and seed not in (0, other_seed):
        raise ValueError("seed and the seed in sampling_params differ")
    check_seed(seed := seed or other_seed or 0)

    read = partial(
        read_problems,
        question_column=question_column,
        choices_column=choices_column,
        answer_column=answer_column,
        encoding=encoding,
        template=prompt_template,
        is_code=None if grader == "auto" else grader == "code",
    )
    # A user's grader may go by any columns, or by none.
    listed = read(problems, needs_answer=is_built_in(grader))
    solved, is_code = [] if shots is None else read(shots), all(each.tests for each in listed)
    prompts = PromptFormat(prompt_template, solved, raw=raw, system=system, is_code=is_code)
    grading = Grader(listed, grader, extractor, marks_answers=prompts.marks_answers)
    counts = _counts(samples)
    engine = EngineOptions.of(
        model, engine_options | {"sample_store": _store(sample_store, output)}
    )
    setup = Setup.of(
        model,
        replace(engine, replicas=replicas, ray_address=ray_address),
        sampling_params=sampling,
        strategy=strategy,
        samples=max(counts, default=None),
        options=options,
        reward_model=reward_model,
        extract_answer=grading.extractor,
        same_answer=grading.same_answer,
        prompts="raw" if raw else "chat",
        system=system,
        think=think,
    )
    fewer = [] if pooled({"strategy": strategy, "options": options}) else counts[:-1]
    strategies = [setup.varied(samples=count) for count in (None, *fewer)]
    largest = strategies[0].samples
    grading.warns_of_votes = strategies[0].counts_votes
    mapping = _mapping(listed, grading, encoding)
    concurrency = concurrency or max(1, SAMPLES_IN_FLIGHT // (largest or DEFAULT_SAMPLES)) * (
        replicas or 1
    )

    with ExitStack() as stack:
        stack.callback(grading.close)
        file = None if output is None else stack.enter_context(closing(ResultsFile(Path(output))))
        stored = file.stored if file else None
        setup = replace(setup, date=_DATE, stored_defaults=stored.run.defaults if stored else None)
        counts = counts or ([largest] if largest else [])
        experiment = Experiment(setup, prompts, grading, seed, counts, strategies)
        run = Run(experiment.settings(), [], counts=counts, defaults=dict(setup.defaults))
        run = replace(run, mapping=mapping)
        if file and stored:
            run = resumed(file.path, stored.run, run, listed, experiment)
            pairs = zip(run.results, stored.run.results, strict=True)
            if corrected := [new for new, old in pairs if new is not old]:
                file.describe(run, corrected)
        todo = dict(enumerate(listed[:limit]))
        run = replace(run, results=[each for each in run.results if todo.pop(each.index, None)])
        if todo:
            if progress:
                printout = "\n".join(_printout(mapping, listed[0], prompts))
                print(printable(printout), file=sys.stderr)
                if run.results:
                    print(f"resuming: {len(run.results)} done, {len(todo)} to go", file=sys.stderr)
            elif unseen := unseen_text(listed):
                _log.warning("the model is not shown %s", ", ".join(map(repr, unseen)))
            worker = stack.enter_context(setup.worker(prompts.stop, prompts.stop_line))
            if file and stored:
                check_same_cache(file.path, stored.run, experiment, worker, todo.values())
            else:
                run = replace(run, engine=setup.identity() | worker.identity())
            report = _solve(experiment, worker, run, todo, file, concurrency, progress)
        else:
            report = Report(run=run, failures=[])
            if file and stored and stored.version == VERSION and stored.run.counts != run.counts:
                file.describe(run)
    if not run.results:
        raise report.failures[0].error
    run.results.sort(key=lambda result: result.index)
    _warn_of_gaps(report)
    return report


def _mapping(problems: Sequence[Problem], grader: Grader, encoding: str | None) -> dict[str, Any]:
    layouts = Counter(each.layout for each in problems if each.layout).most_common()
    return {
        "layouts": [{"rows": rows, **plain(layout)} for layout, rows in layouts],
        "kinds": dict(Counter(map(grader.kind, problems)).most_common()),
        "encoding": encoding,
    }


def _printout(mapping: Mapping[str, Any], first: Problem, prompts: PromptFormat) -> Iterator[str]:
    for layout in mapping["layouts"][:_SHOWN_LAYOUTS]:
        roles = [
            (role.replace("_", " "), it) for role, it in layout.items() if it and role != "rows"
        ]
        named = "; ".join(f"{role}: {', '.join(map(repr, names))}" for role, names in roles)
        yield f"{layout['rows']:,} {'row' if layout['rows'] == 1 else 'rows'} with {named}"
    if others := mapping["layouts"][_SHOWN_LAYOUTS:]:
        yield f"{sum(layout['rows'] for layout in others):,} rows in {len(others)} other layouts"
    yield "Kinds of answer: " + ", ".join(f"{n:,} {kind}" for kind, n in mapping["kinds"].items())
    yield "The first problem, as the model gets it:"
    yield textwrap.indent(prompts.preview(first), "  | ", lambda line: True)
    references = " or ".join(map(final_reference, first.references))
    yield "Its tests grade it.\n" if first.tests else f"Its reference: {references:.200}\n"


def _counts(samples: int | Iterable[int] | None) -> list[int]:
    if samples is None:
        return []
    is_many = isinstance(samples, Iterable) and not isinstance(samples, str)
    counts: list[Any] = list(samples) if is_many else [samples]  # type: ignore[arg-type]
    if not counts:
        raise ValueError("samples needs at least one count")
    for count in counts:
        require_positive(samples=count)
    return sorted(set(map(int, counts)))


def _store(
    store: str | PathLike[str] | bool | None, output: str | PathLike[str] | None
) -> str | PathLike[str] | None:
    if store is None or store is False:
        return None
    path = default_store_path() if store is True else store
    if output is not None and Path(path).resolve() == Path(output).resolve():
        raise ValueError(f"{output} cannot be both the results file and the sample store")
    return path


def _solve(
    experiment: Experiment,
    worker: ModelWorker,
    run: Run,
    todo: Mapping[int, Problem],
    file: ResultsFile | None,
    concurrency: int,
    progress: bool,
) -> Report:
    """Add to the run's results, and to `file`, as problems finish."""
    failures: list[Failure] = []
    done, correct = len(run.results), sum(result.correct for result in run.results)
    elapsed = max((result.elapsed for result in run.results), default=0.0)
    outcomes = solve_all(experiment, worker, todo, concurrency=concurrency, elapsed=elapsed)
    # `disable=None` draws only on a terminal.
    hidden = None if progress else True
    bar = tqdm(total=done + len(todo), initial=done, unit="problem", disable=hidden)
    with bar, closing(outcomes):
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                failures.append(outcome)
            else:
                run.results.append(outcome)
                correct += outcome.correct
                if file is not None:
                    file.append(run, outcome)
            bar.set_postfix(correct=correct, failed=len(failures), refresh=False)
            bar.update()
    report = Report(run=run, failures=failures)
    # The death of an engine is reported by the problems that it failed.
    with suppress(EngineError):
        stats = worker.stats()
        report = replace(
            report, generated_tokens=stats.generated_tokens, replayed_tokens=stats.replayed_tokens
        )
    return report


def _warn_of_gaps(report: Report) -> None:
    summary = report.summary
    if summary.total_samples and summary.samples_ended_in_thinking == summary.total_samples:
        _log.warning(
            "every sample ended inside its thinking, so none has an answer: raise --max-tokens, "
            "or set a lower --max-thinking-tokens to leave room for the reply"
        )
    if len(report.curve) < len(report.run.counts):
        _log.warning(
            "the curve has only its last point, because results in version 1 of the format kept "
            "no samples: choose another --output"
        )
