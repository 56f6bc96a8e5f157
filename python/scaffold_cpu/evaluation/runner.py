"""Runs an experiment's problems side by side, and grades each from its trace as it finishes."""

import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from threading import Semaphore
from typing import Any

from scaffold_cpu.engine import wait_in_slices
from scaffold_cpu.records import plain
from scaffold_cpu.scaffolding import (
    ModelWorker,
    NativeRewardController,
    ScaffoldingLlm,
    Setup,
    Strategy,
    answer_in,
    derive_seed,
    samples_in,
    split_output,
    total_in,
)
from scaffold_cpu.text import Split

from .grader import Grader, Verdict
from .problems import Problem
from .prompts import PromptFormat
from .records import Result, Sample, Trial


@dataclass(frozen=True)
class Experiment:
    """Everything about a run that can change an answer."""

    setup: Setup
    prompt_format: PromptFormat
    grader: Grader
    seed: int
    counts: list[int]
    strategies: list[Strategy]
    """That of the largest count. Unless its pool serves the others, theirs follow in order."""

    def settings(self) -> dict[str, Any]:
        own = {"seed": self.seed, **self.prompt_format.settings(), **self.grader.settings}
        return dict(plain(self.setup.settings() | own))

    def prompt(self, problem: Problem, tokenizer: Any) -> str | list[int]:
        return self.setup.prompt(
            tokenizer, self.prompt_format.render(problem), problem.asked, row=problem.visible
        )


@dataclass(frozen=True)
class Failure:
    """A problem that got no answer. It is not a wrong answer, and a resumed run tries it again."""

    problem: Problem
    error: Exception


def solve_all(
    experiment: Experiment,
    worker: ModelWorker,
    problems: Mapping[int, Problem],
    *,
    concurrency: int,
    elapsed: float,
) -> Generator[Result | Failure, None, None]:
    """Yield outcomes as they come. `problems` is by index; the clock starts at `elapsed`."""
    # The runtimes shut down first, which ends the waits that the pool is about to join.
    with ThreadPoolExecutor(concurrency) as pool, ExitStack() as stack:
        llm, *with_fewer = (
            stack.enter_context(
                ScaffoldingLlm(*experiment.setup.build(strategy, worker), concurrency)
            )
            for strategy in experiment.strategies
        )
        started = time.perf_counter() - elapsed

        def solve(index: int, problem: Problem) -> Result:
            # The largest count comes first, so that the sample store can serve the others.
            result = _attempt(experiment, worker, llm, index, problem)
            trials = [
                _as_trial(_attempt(experiment, worker, other, index, problem), count)
                for count, other in zip(experiment.counts, with_fewer, strict=False)
            ]
            return replace(result, trials=trials, elapsed=round(time.perf_counter() - started, 3))

        try:
            jobs = {pool.submit(solve, index, each): each for index, each in problems.items()}
            for job in _as_they_finish(jobs):
                try:
                    yield job.result()
                except Exception as error:
                    yield Failure(jobs[job], error)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            # Closing the grader keeps Ctrl-C from waiting for a slow comparison.
            experiment.grader.close()


def length_of(prompt: str | list[int], tokenizer: Any) -> int:
    return len(tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)


def _prompt_tokens(prompt: str | list[int], tokenizer: Any, trace: Mapping[str, Any]) -> int:
    if tokenizer is not None:
        return length_of(prompt, tokenizer)
    first = {"tasks": trace["tasks"][:1]}  # Only the server has counted them.
    return total_in(first, "prefill_tokens") + total_in(first, "cached_tokens")


def _as_they_finish(futures: Collection["Future[Result]"]) -> Iterator["Future[Result]"]:
    """`as_completed`, in a way that Ctrl-C can interrupt on every platform."""
    finished: deque[Future[Result]] = deque()
    has_one = Semaphore(0)

    def note(future: "Future[Result]") -> None:
        finished.append(future)
        has_one.release()

    for future in futures:
        future.add_done_callback(note)
    for _ in futures:
        wait_in_slices(lambda seconds: has_one.acquire(timeout=seconds))
        yield finished.popleft()


def _as_trial(result: Result, count: int) -> Trial:
    return Trial(
        samples=count,
        correct=result.correct,
        any_correct=result.any_correct,
        tokens=result.tokens,
        prefill_tokens=result.prefill_tokens,
    )


def _attempt(
    experiment: Experiment, worker: ModelWorker, llm: ScaffoldingLlm, index: int, problem: Problem
) -> Result:
    prompt = experiment.prompt(problem, worker.tokenizer)
    # The seed follows the problem's text, so its place in the file changes no sample.
    request = llm.submit(prompt, seed=derive_seed(experiment.seed, [problem.seed_key])).result()
    output, trace = answer_in(request), request.trace.to_dict()

    grade = cache(partial(experiment.grader.grade, problem))  # A user's grader may be slow.
    verdict = grade(split := split_output(output))
    discarded = total_in(trace, "discarded_tokens")
    return Result(
        index=index,
        fingerprint=problem.fingerprint,
        expected=problem.answer,
        **verdict._asdict(),
        truncated=output.finish_reason == "length",
        tokens=total_in(trace, "generated_tokens") - discarded,
        discarded_tokens=discarded,
        prompt_tokens=_prompt_tokens(prompt, worker.tokenizer, trace),
        elapsed=0.0,
        text=output.text,
        thinking=split.reply_start,
        question=problem.question,
        released_fingerprint=problem.released_fingerprint,
        prefill_tokens=total_in(trace, "prefill_tokens"),
        cached_tokens=total_in(trace, "cached_tokens"),
        scoring_tokens=total_in(
            trace, "prefill_tokens", NativeRewardController.WorkerTag.REWARD.value
        ),
        metadata=trace.get("metadata") or {},
        samples=[_graded(sample, grade) for sample in samples_in(trace)],
        trace=trace,
        graded_with=experiment.grader.digest(problem),
    )


def _graded(traced: Mapping[str, Any], grade: Callable[[Split], Verdict]) -> Sample:
    split = Split(traced["text"], traced.get("thinking", 0), traced.get("unfinished", False))
    verdict, reason = grade(split), traced.get("finish_reason")
    return Sample(
        branch=traced["branch"],
        text=split.text,
        **verdict._asdict(),
        tokens=traced["tokens"],
        truncated=reason == "length",
        # A sample that the method cancelled is not counted as cut off.
        ended_in_thinking=split.unfinished and reason != "cancelled",
        thinking=split.reply_start,
        group=traced.get("group"),
        score=float(traced["score"]) if "score" in traced else None,
    )
