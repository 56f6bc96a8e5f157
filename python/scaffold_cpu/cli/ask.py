"""`scaffold-cpu ask`: answer one question with an inference-time method."""

import argparse
import json
import re
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from scaffold_cpu.answers import (
    CODE_INSTRUCTION,
    PASSED,
    ballot,
    examples_in,
    first_failure,
    kind_asked,
    kind_of,
    program_in,
    run_tests,
)
from scaffold_cpu.records import printable
from scaffold_cpu.scaffolding import (
    ModelWorker,
    ScaffoldingLlm,
    ScaffoldingResult,
    answer_in,
    result_page,
    split_output,
    total_in,
)
from scaffold_cpu.view import check_page_path, write_page

from . import options
from .terminal import checked_input, one_line

# It stands before the question, where small models heed it more often.
_INSTRUCTION = "Reason step by step, and put your final answer in \\boxed{}."
_PROGRESS_SECONDS = 0.2
_BAR_COLUMNS = 24
_ANSWER_COLUMNS = 40


def add_parser(subparsers: options.Subparsers) -> None:
    summary = "answer a question, by default with a majority vote"
    parser = subparsers.add_parser("ask", help=summary, description=summary)
    parser.add_argument("question", metavar="QUESTION", help="the question, or - to read stdin")
    options.add_model_option(parser)
    options.add_server_option(parser)
    parser.add_argument(
        "--raw",
        action="store_true",
        help="continue the text as it is: no chat template, no request to think step by step",
    )
    parser.add_argument("--view", metavar="PAGE", help="also write what the method did, as HTML")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options.add_strategy_options(parser, default="vote")
    options.add_chat_options(parser)
    options.add_sampling_options(parser)
    options.add_engine_options(parser)
    parser.set_defaults(handler=_ask, strategy=None)


def _ask(args: argparse.Namespace) -> None:
    question = checked_input(sys.stdin.read()) if args.question == "-" else args.question
    if not question.strip():
        raise ValueError("the question is empty")
    if args.strategy is None:
        args.strategy = "best-of-n" if "scorer" in dict(args.option or ()) else "vote"
    if args.base_url is None and args.model is None:
        args.model = options.DEFAULT_MODEL
    setup = options.setup_of(args, "raw" if args.raw else "chat")
    question = question if args.raw else question.strip()
    is_open = not args.raw and kind_asked(question) == "prose"
    # More samples of a reply with nothing to count would only cost time.
    is_default = args.strategy == "vote" and args.samples is None
    strategy = setup.varied(samples=1 if is_open and is_default else None)
    if strategy.runs_tests and not examples_in(question).tests:
        raise ValueError("the question shows no tests: add some, such as assert f(2) == 4")
    asked = question if is_open else f"{_INSTRUCTION}\n\n{question}"
    asked = f"{question}\n\n{CODE_INSTRUCTION}" if strategy.runs_tests else asked
    if args.view:
        check_page_path(args.view)
    with setup.worker() as worker, ScaffoldingLlm(*setup.build(strategy, worker)) as llm:
        chat = [{"role": "user", "content": asked}]
        prompt = setup.prompt(worker.tokenizer, question if args.raw else chat, question.strip())
        # The first bar imports modules, which would take a core from the first steps.
        tqdm(disable=True)
        started = time.perf_counter()
        result = llm.generate_async(prompt)
        try:
            _wait_showing_progress(result, worker, strategy.name)
            seconds = time.perf_counter() - started
        finally:
            # The page of a run that failed shows where.
            if args.view:
                write_page(args.view, result_page(result, question))
        stats = worker.stats()

    output, trace = answer_in(result), result.trace.to_dict()
    split = split_output(output)
    answer = result.metadata.get("answer", ballot(split.reply, question))
    is_prose = is_open and (answer is None or kind_of(str(answer)) == "word")
    nothing_to_count = is_prose or _are_fragments(result.metadata, question)
    report = {
        "format_version": 1,
        "model": args.model,
        "strategy": strategy.name,
        "answer": None if nothing_to_count else answer,
        "nothing_to_count": nothing_to_count,
        "text": output.text,
        "thinking": split.thinking,
        "reply": split.reply,
        "cut_off_thinking": split.unfinished,
        "finish_reason": output.finish_reason,
        "metadata": result.metadata,
        "generated_tokens": result.generated_tokens,
        "prefill_tokens": total_in(trace, "prefill_tokens"),
        "cached_tokens": total_in(trace, "cached_tokens"),
        "seconds": seconds,
        "tokens_per_second": result.generated_tokens / seconds,
        "isa": stats.isa,
        "num_threads": stats.num_threads,
    }
    if strategy.runs_tests:
        report |= _tested(program_in(split.reply, question), examples_in(question).tests)
    print(json.dumps(report, default=str) if args.json else printable("\n".join(_lines(report))))


def _tested(program: str | None, tests: tuple[str, ...]) -> dict[str, Any]:
    outcomes = run_tests(program, tests)
    failure = first_failure(outcomes)
    return {
        "answer": program,
        "nothing_to_count": False,
        "tests": len(tests),
        "tests_passed": sum(each.status == PASSED for each in outcomes),
        "failure": failure and f"{failure.status}: {failure.detail}",
    }


def _are_fragments(metadata: dict[str, Any], question: str) -> bool:
    """Whether the samples gave phrases that hardly ever agree."""
    votes, is_sum = metadata.get("votes"), re.search(r"\d ?[-+*/^=] ?\d", question)
    if not isinstance(votes, list) or len(votes) < 3 or is_sum or kind_asked(question) == "number":
        return False
    phrases = sum(kind_of(str(answer)) == "word" for answer, _ in votes)
    return 2 * phrases > len(votes) and 3 * votes[0][1] <= sum(count for _, count in votes)


def _wait_showing_progress(
    result: ScaffoldingResult, worker: ModelWorker, name: str
) -> ScaffoldingResult:
    # `disable=None` draws only on a terminal.
    with tqdm(desc=one_line(name), unit=" tokens", leave=False, disable=None) as progress:
        while True:
            with suppress(TimeoutError):
                result.result(timeout=_PROGRESS_SECONDS)
            if result.finished:
                return result.result()
            stats = worker.stats()
            progress.set_postfix_str(f"{stats.running} running", refresh=False)
            progress.update(stats.generated_tokens - progress.n)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    if report["thinking"]:
        yield "Thinking:"
        yield textwrap.indent(report["thinking"], "  | ", lambda line: True)
        yield ""
    yield "tests" in report and report["answer"] or report["reply"].strip()
    if report["cut_off_thinking"]:
        yield "[cut off while thinking: raise --max-tokens, or set a lower --max-thinking-tokens]"
    elif report["finish_reason"] == "length":
        yield "[cut off at the token limit: see --max-tokens]"
    yield ""
    if "tests" in report:
        yield "It passes {tests_passed} of the question's {tests} tests.".format_map(report)
        if report["failure"]:
            yield report["failure"]
    elif report["nothing_to_count"]:
        yield "There was nothing to count: the question has no short answer, so this is one reply."
    else:
        yield from _method_lines(report["metadata"])
        yield f"Answer: {'none' if report['answer'] is None else _short(report['answer'])}"
    engine = "{isa}, threads: {num_threads}" if report["isa"] else "on the server"
    yield (
        "{generated_tokens} tokens in {seconds:.1f} s: {tokens_per_second:.1f} tokens per second "
        f"({engine}). Prompt tokens: {{prefill_tokens}} computed, "
        "{cached_tokens} reused."
    ).format_map(report)


def _method_lines(metadata: dict[str, Any]) -> Iterator[str]:
    if votes := metadata.get("votes"):
        counted, samples = metadata.get("counted"), metadata.get("samples")
        yield "Votes:" if counted == samples else f"Votes ({counted} of {samples} samples counted):"
        width = max(len(_short(answer)) for answer, _ in votes)
        total = sum(count for _, count in votes) or 1
        for answer, count in votes:
            bar = "#" * max(1, round(_BAR_COLUMNS * count / total))
            yield f"  {_short(answer):>{width}}  {bar} {round(count, 1):g}"
        if metadata.get("none_finished"):
            yield "No sample finished, so each voted with what it had reached: see --max-tokens."
        elif cut := metadata.get("cut_off"):
            yield f"Cut off before an answer, and so without a vote: {cut} of {samples} samples."
    elif scores := metadata.get("scores"):
        yield "Scores: " + ", ".join(f"{score:.3f}" for score in sorted(scores, reverse=True))
    elif probes := metadata.get("probes"):
        yield "Probes: " + ", ".join(_short(answer or "?") for answer in probes)


def _short(answer: object) -> str:
    text = one_line(str(answer))
    return text if len(text) <= _ANSWER_COLUMNS else text[: _ANSWER_COLUMNS - 3] + "..."
