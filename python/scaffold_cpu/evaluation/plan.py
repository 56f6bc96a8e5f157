"""One run: checked before any model loads, resumed from its file, and carried out."""

import logging
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from scaffold_cpu import EngineError
from scaffold_cpu.answers import final_reference
from scaffold_cpu.engine import EngineOptions, default_store_path
from scaffold_cpu.records import plain, printable, require_positive
from scaffold_cpu.scaffolding import DEFAULT_SAMPLES, RemoteServer, Setup, check_seed

from .figures import CurvePoint, Summary, curve_of, pooled, summarise
from .grader import Grader, is_built_in
from .problems import Problem, unseen_text
from .prompts import PromptFormat
from .records import Result, Run
from .results_file import VERSION, ResultsFile
from .resuming import check_same_cache, resumed
from .runner import Experiment, Failure, solve_all
from .sweeps import Models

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


class Plan:
    """`given` has the keywords of `evaluate`. Making a plan loads no model and writes no file."""

    def __init__(
        self,
        given: SimpleNamespace,
        read: Callable[..., list[Problem]],
        models: Models,
        server: RemoteServer | None,
    ) -> None:
        sizes = {name: getattr(given, name) for name in ("limit", "concurrency", "replicas")}
        require_positive(**{name: count for name, count in sizes.items() if count is not None})
        if given.ray_address is not None and not given.replicas:
            raise ValueError("ray_address needs replicas")
        # Each problem derives its own seeds from the run's, so the strategy does not get that.
        sampling = dict(given.sampling_params or {})
        if (other := sampling.pop("seed", None)) is not None and given.seed not in (0, other):
            raise ValueError("seed and the seed in sampling_params differ")
        check_seed(seed := given.seed or other or 0)

        names = ("question_column", "choices_column", "answer_column", "encoding")
        how = {name: getattr(given, name) for name in names} | {"template": given.prompt_template}
        how["is_code"] = None if given.grader == "auto" else given.grader == "code"
        # A user's grader may go by any columns, or by none.
        self._problems = read(given.problems, needs_answer=is_built_in(given.grader), **how)
        prompts = PromptFormat(
            given.prompt_template,
            [] if given.shots is None else read(given.shots, **how),
            raw=given.raw,
            system=given.system,
            is_code=all(each.tests for each in self._problems),
        )
        grader = Grader(
            self._problems, given.grader, given.extractor, marks_answers=prompts.marks_answers
        )
        counts, model = _counts(given.samples), server.model if server else given.model
        if model is None:
            raise ValueError("name a model, or a server's base_url")
        # Nothing says that a server would give a stored sample again.
        store = None if server and given.sample_store is True else given.sample_store
        engine = EngineOptions.of(
            model, given.engine | {"sample_store": _store(store, given.output)}
        )
        setup = Setup.of(
            model,
            replace(engine, replicas=given.replicas, ray_address=given.ray_address),
            sampling_params=sampling,
            strategy=given.strategy,
            samples=max(counts, default=None),
            options=given.options,
            reward_model=models.reward_model(given.reward_model, engine),
            server=server,
            extract_answer=grader.extractor,
            same_answer=grader.same_answer,
            prompts="raw" if given.raw else "chat",
            system=given.system,
            think=given.think,
        )
        fewer = [] if pooled(vars(given)) else counts[:-1]
        strategies = [setup.varied(samples=count) for count in (None, *fewer)]
        largest = strategies[0].samples
        grader.warns_of_votes = strategies[0].counts_votes
        counts = counts or ([largest] if largest else [])
        self.experiment = Experiment(setup, prompts, grader, seed, counts, strategies)
        self._given, self._models = given, models
        at_once = max(1, SAMPLES_IN_FLIGHT // (largest or DEFAULT_SAMPLES)) * (given.replicas or 1)
        self._concurrency: int = given.concurrency or at_once

    def open(self, stack: ExitStack) -> None:
        """Take its results file, and find what is `done` and what is left `todo`."""
        given, grader = self._given, self.experiment.grader
        stack.callback(grader.close)
        self._file = file = given.output and stack.enter_context(
            closing(ResultsFile(Path(given.output)))
        )
        stored = file.stored if file else None
        defaults = stored.run.defaults if stored else None
        setup = replace(self.experiment.setup, date=_DATE, stored_defaults=defaults)
        self.experiment = experiment = replace(self.experiment, setup=setup)
        mapping = _mapping(self._problems, grader, given.encoding)
        run = Run(
            experiment.settings(),
            [],
            counts=experiment.counts,
            defaults=dict(setup.defaults),
            mapping=mapping,
        )
        if stored:
            run = resumed(file.path, stored.run, run, self._problems, experiment)
            pairs = zip(run.results, stored.run.results, strict=True)
            if corrected := [new for new, old in pairs if new is not old]:
                file.describe(run, corrected)
        self.todo = dict(enumerate(self._problems[: given.limit]))
        self.done = [each for each in run.results if self.todo.pop(each.index, None)]
        self._run = replace(run, results=self.done)
        if self.todo:
            setup.check_server()
        elif stored and stored.version == VERSION and stored.run.counts != run.counts:
            file.describe(self._run)

    def describe(self, *, progress: bool) -> None:
        if progress:
            lines = _printout(self._run.mapping, self._problems[0], self.experiment.prompt_format)
            print(printable("\n".join(lines)), file=sys.stderr)
        elif unseen := unseen_text(self._problems):
            _log.warning("the model is not shown %s", ", ".join(map(repr, unseen)))

    def carry_out(self, on_outcome: Callable[[Result | Failure], None]) -> Report:
        report = self._solve(on_outcome) if self.todo else Report(run=self._run, failures=[])
        if self.done:
            self.done.sort(key=lambda result: result.index)
            _warn_of_gaps(report)
        return report

    def _solve(self, on_outcome: Callable[[Result | Failure], None]) -> Report:
        """Add to the run's results, and to its file, as problems finish."""
        experiment, run, file = self.experiment, self._run, self._file
        setup, prompts = experiment.setup, experiment.prompt_format
        loaded = None if setup.server else self._models.generator(setup.engine)
        worker = setup.new_worker(loaded, prompts.stop_line)
        worker.end_strings = prompts.stop
        if file and file.stored:
            check_same_cache(file.path, file.stored.run, experiment, worker, self.todo.values())
        else:
            run = replace(run, engine=setup.identity() | worker.identity())
        report, before = Report(run=run, failures=[]), worker.stats()
        elapsed = max((result.elapsed for result in run.results), default=0.0)
        outcomes = solve_all(
            experiment, worker, self.todo, concurrency=self._concurrency, elapsed=elapsed
        )
        with closing(outcomes):
            for outcome in outcomes:
                if isinstance(outcome, Failure):
                    report.failures.append(outcome)
                else:
                    run.results.append(outcome)
                    if file:
                        file.append(run, outcome)
                on_outcome(outcome)
        # The death of an engine is reported by the problems that it failed.
        with suppress(EngineError):
            after, names = worker.stats(), ("generated_tokens", "replayed_tokens")
            report = replace(report, **{n: getattr(after, n) - getattr(before, n) for n in names})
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
