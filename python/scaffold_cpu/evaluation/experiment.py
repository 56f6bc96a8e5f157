"""`evaluate`: a method's accuracy and cost on a set of problems, in one setting or in many."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, cached_property
from os import PathLike
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

from scaffold_cpu.scaffolding import RemoteServer

from .comparison import Comparison, compare
from .plan import Plan, Report
from .problems import Problem, Problems, read_problems
from .records import Result
from .runner import Failure
from .sweeps import Models, combinations


@dataclass(frozen=True)
class Sweep:
    reports: dict[str, Report]
    """By what is swept, as in `temperature=0.5, seed=0`."""

    @cached_property
    def comparison(self) -> Comparison:
        return compare({name: each.run for name, each in self.reports.items() if each.run.results})

    @property
    def failures(self) -> list[Failure]:
        return [failure for each in self.reports.values() for failure in each.failures]


def evaluate(
    problems: Problems,
    model: str | PathLike[str] | None = None,
    *,
    strategy: str = "greedy",
    samples: int | Iterable[int] | None = None,
    options: Mapping[str, Any] | None = None,
    reward_model: str | PathLike[str] | None = None,
    sampling_params: Mapping[str, Any] | None = None,
    seed: int | Iterable[int] = 0,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    base_url: str | None = None,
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
) -> Any:
    """Do what `scaffold-cpu eval` does. The keywords are its options, and those of `LLM`.

    `problems` and `shots` are files, or rows as dicts. `samples` may be several counts, for a
    curve. `sample_store` is a path, True for the one in the user's cache folder, or None.
    A problem that fails is listed in the report. If all do, the first error is raised.
    Gives a `Report`, or with several seeds or a `sweep`, a `Sweep`; `output` is then a folder.
    """
    given = dict(locals())
    given["engine"] = given.pop("engine_options")
    for name in ("problems", "shots"):  # Rows may come from an iterator, and be read again.
        given[name] = (
            given[name] if isinstance(given[name], str | PathLike | None) else list(given[name])
        )
    has_seeds = isinstance(seed, Iterable) and not isinstance(seed, str)
    settings, is_sweep = {"": given}, bool(sweep) or has_seeds
    if is_sweep:
        swept: dict[str, Any] = dict(sweep or {})
        if "seed" not in swept:
            swept["seed"], given["seed"] = seed if has_seeds else [seed], 0
        settings = dict(combinations(given, evaluate.__kwdefaults__ or {}, swept))
    reports = _run_all(settings, progress=progress)
    if not any(each.run.results for each in reports.values()):
        raise next(iter(reports.values())).failures[0].error
    return Sweep(reports) if is_sweep else reports[""]


def _run_all(settings: Mapping[str, Mapping[str, Any]], *, progress: bool) -> dict[str, Report]:
    readings: dict[str, list[Problem]] = {}

    def read(source: Problems, **how: Any) -> list[Problem]:
        if (key := ascii((id(source), how))) not in readings:
            readings[key] = read_problems(source, **how)
        return readings[key]

    server_for = cache(RemoteServer)
    with ExitStack() as stack:
        models, plans = stack.enter_context(closing(Models())), {}
        for name, keywords in settings.items():
            given = SimpleNamespace(**keywords)
            server = None if given.base_url is None else server_for(given.base_url, given.model)
            plans[name] = Plan(given, read, models, server)
        if len(plans) > 1:
            setups = (plan.experiment.setup for plan in plans.values())
            for engine in dict.fromkeys(setup.engine for setup in setups if not setup.server):
                engine.check()
        for plan in plans.values():
            plan.open(stack)
        done = [result for plan in plans.values() for result in plan.done]
        if todo := sum(len(plan.todo) for plan in plans.values()):
            next(iter(plans.values())).describe(progress=progress)
            if done and progress:
                print(f"resuming: {len(done)} done, {todo} to go", file=sys.stderr)
        # `disable=None` draws only on a terminal.
        hidden = None if progress and todo else True
        bar = stack.enter_context(
            tqdm(total=len(done) + todo, initial=len(done), unit="problem", disable=hidden)
        )
        counts: dict[str, Any] = {"correct": sum(result.correct for result in done), "failed": 0}

        def count(outcome: Result | Failure) -> None:
            counts["failed"] += isinstance(outcome, Failure)
            counts["correct"] += isinstance(outcome, Result) and outcome.correct
            bar.set_postfix(counts, refresh=False)
            bar.update()

        return {name: plan.carry_out(count) for name, plan in plans.items()}
