"""Runs problems side by side and grades each as it finishes."""

import time
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace

from scaffold_cpu.evaluation.plan import Plan
from scaffold_cpu.evaluation.problems import Problem
from scaffold_cpu.evaluation.recorder import Draw, Recorder
from scaffold_cpu.evaluation.records import Result, Sample, Trial
from scaffold_cpu.scaffolding import CpuWorker, ScaffoldingLlm, ScaffoldingResult
from scaffold_cpu.scaffolding.answers import tally
from scaffold_cpu.scaffolding.methods import BUILT_IN
from scaffold_cpu.scaffolding.runtime.llm import submit
from scaffold_cpu.scaffolding.runtime.seeds import derive_seed
from scaffold_cpu.scaffolding.runtime.tracing.plain import plain
from scaffold_cpu.scaffolding.runtime.waiting import as_they_finish
from scaffold_cpu.scaffolding.strategies import answer_in
from scaffold_cpu.scaffolding.workers.stopping import StoppingWorker
from scaffold_cpu.text.thinking import split_thinking


@dataclass(frozen=True)
class Failure:
    """A problem that got no answer. It is not a wrong answer, and a resumed run tries it again."""

    problem: Problem
    error: Exception


def solve_all(
    plan: Plan,
    worker: CpuWorker,
    problems: Mapping[int, Problem],
    *,
    concurrency: int,
    elapsed: float,
) -> Generator[Result | Failure, None, None]:
    """Yield outcomes as they come. `problems` is by index; the clock starts at `elapsed`."""
    worker = StoppingWorker(worker, plan.prompt_format.stop, plan.prompt_format.last_line)
    # The runtimes shut down first, which ends the waits that the pool is about to join.
    with ThreadPoolExecutor(concurrency) as pool, ExitStack() as stack:
        llm, *with_fewer = (
            stack.enter_context(ScaffoldingLlm(*strategy.build(worker), concurrency))
            for strategy in plan.strategies
        )
        started = time.perf_counter() - elapsed

        def solve(index: int, problem: Problem) -> Result:
            # The largest count comes first, so that the sample store can serve the others.
            result = _attempt(plan, worker, llm, index, problem)
            trials = []
            for count, other in zip(plan.counts, with_fewer, strict=False):
                each = _attempt(plan, worker, other, index, problem)
                trials.append(_as_trial(each, count))
            return replace(result, trials=trials, elapsed=round(time.perf_counter() - started, 3))

        try:
            jobs = {pool.submit(solve, index, each): each for index, each in problems.items()}
            for job in as_they_finish(jobs):
                try:
                    yield job.result()
                except Exception as error:
                    yield Failure(jobs[job], error)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            # Or Ctrl-C would wait for a slow comparison.
            plan.grader.close()


def _as_trial(result: Result, count: int) -> Trial:
    return Trial(
        samples=count,
        correct=result.correct,
        any_correct=result.any_correct,
        tokens=result.tokens,
        prefill_tokens=result.prefill_tokens,
    )


def _attempt(
    plan: Plan, worker: CpuWorker, llm: ScaffoldingLlm, index: int, problem: Problem
) -> Result:
    prompt = plan.prompt_format.render(problem, worker.tokenizer)
    # By content, so that the problem gets the same samples wherever it stands in a file.
    seed = derive_seed(plan.seed, [problem.seed_key])
    recorder = Recorder(prompt)
    reply = submit(llm, prompt, {}, seed=seed, collections={"recorder": recorder}).result()
    output, tokens = answer_in(reply), recorder.generation_token_count
    chosen = _graded(plan, problem, Draw((), output, len(output.token_ids)))
    # Given token ids, a search's first steps look like samples.
    method = BUILT_IN.get(plan.strategies[0].name)
    draws = [] if method and method.is_search else recorder.draws()
    return Result(
        index=index,
        fingerprint=problem.fingerprint,
        expected=problem.answer,
        answer=chosen.answer,
        correct=chosen.correct,
        truncated=chosen.truncated,
        tokens=tokens,
        discarded_tokens=reply.generated_tokens - tokens,
        prompt_tokens=len(worker.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt),
        elapsed=0.0,
        text=output.text,
        question=problem.question,
        released_fingerprint=problem.released_fingerprint,
        prefill_tokens=recorder.prefill_tokens,
        cached_tokens=recorder.cached_tokens,
        scoring_tokens=recorder.scoring_tokens,
        metadata=plain(reply.metadata),
        samples=_samples(plan, problem, draws, reply, chosen) or [chosen],
        trace=reply.trace.to_dict(),
    )


def _samples(
    plan: Plan, problem: Problem, draws: list[Draw], reply: ScaffoldingResult, chosen: Sample
) -> list[Sample]:
    # Each text is graded once: a user's grader may be slow.
    by_text, samples = {chosen.text: chosen}, []
    for draw in draws:
        if draw.output.text not in by_text:
            by_text[draw.output.text] = _graded(plan, problem, draw)
        sample, truncated = by_text[draw.output.text], draw.output.finish_reason == "length"
        samples.append(
            replace(sample, branch=list(draw.branch), tokens=draw.tokens, truncated=truncated)
        )

    if "votes" in reply.metadata:
        replies = (draw.output.reply for draw in draws)
        ballots = (
            plan.grader.ballot(text, problem.question) if text.strip() else None for text in replies
        )
        for number, group in enumerate(tally(ballots, plan.grader.same_answer)):
            for position in group.samples:
                samples[position] = replace(samples[position], group=number)
    if plan.strategies[0].name in ("best-of-n", "weighted-vote") and "scores" in reply.metadata:
        scored = zip(samples, reply.metadata["scores"], strict=True)
        samples = [replace(sample, score=score) for sample, score in scored]
    return samples


def _graded(plan: Plan, problem: Problem, draw: Draw) -> Sample:
    _, reply, unfinished = split_thinking(draw.output.text, draw.output.began_thinking)
    answer, correct = (
        ("", False)
        if unfinished
        else plan.grader.grade(problem.row, problem.answer, reply, problem.question)
    )
    return Sample(
        branch=list(draw.branch),
        text=draw.output.text,
        answer=answer,
        correct=correct,
        tokens=draw.tokens,
        truncated=draw.output.finish_reason == "length",
        # One that the method dropped did not run out of anything.
        ended_in_thinking=unfinished and draw.output.finish_reason != "cancelled",
    )
