"""`scaffold-cpu eval`: measure a method's accuracy and cost on a file of problems."""

import argparse
import json
import sys
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from scaffold_cpu.evaluation import (
    GRADER_NAMES,
    SAMPLES_IN_FLIGHT,
    Failure,
    Report,
    Sweep,
    compare,
    evaluate,
    read_run,
    read_runs,
    table_writer,
    write_table,
)
from scaffold_cpu.records import FileError, check_output, printable
from scaffold_cpu.scaffolding import SAMPLES_HELP

from . import options
from .figures import check_plot_path, draw_comparison, format_comparison
from .terminal import one_line

# What `--compare` can be used with when there is nothing to run.
_COMPARISON_OPTIONS = ("compare", "plot", "table", "json")


def add_parser(subparsers: options.Subparsers) -> None:
    summary = "measure a strategy's accuracy and cost on a file of problems"
    parser = subparsers.add_parser(
        "eval", help=summary, description=summary, conflict_handler="resolve"
    )
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, nargs="?", help="JSONL, JSON, CSV or Parquet")
    options.add_model_option(parser)
    options.add_server_option(parser)
    add("--limit", type=options.positive_int, metavar="N", help="only the first N problems")
    add(
        "--concurrency",
        type=options.positive_int,
        metavar="N",
        help=f"problems run at once (default: enough for {SAMPLES_IN_FLIGHT} samples a replica)",
    )

    add = parser.add_argument_group("prompt").add_argument
    add(
        "--prompt-template",
        metavar="TEXT",
        help=r"the text around {question}, or any column; \n is a new line",
    )
    add("--shots", type=Path, metavar="FILE", help="solved problems to put before each question")
    add("--raw", action="store_true", help="send plain text, without the chat template")

    add = parser.add_argument_group("grading").add_argument
    add(
        "--grader",
        default="auto",
        metavar="NAME",
        help=f"{', '.join(GRADER_NAMES)}, or your own module:function (default: %(default)s)",
    )
    add("--extractor", metavar="NAME", help="your own module:function, to find a reply's answer")

    add = parser.add_argument_group("problem file").add_argument
    add("--question-column", metavar="NAME", help="the column that holds the question")
    add("--choices-column", metavar="NAME", help="that of the options, several as A,B,C, or none")
    add("--answer-column", metavar="NAME", help="the column that holds the reference")
    add("--encoding", metavar="NAME", help="of a file that is not Unicode, such as cp1251")

    add = parser.add_argument_group("results").add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="append results here, and resume; for many runs, a folder",
    )
    add("--table", type=Path, metavar="FILE", help="write a row for each setting (csv, md, tex)")
    add("--plot", type=Path, metavar="IMAGE", help="draw accuracy against tokens (png, svg, pdf)")
    add(
        "--compare",
        type=Path,
        nargs="+",
        action="extend",
        metavar="RESULTS",
        help="earlier files or folders, to show in the table and the plot; FILE is optional",
    )
    add = parser.add_argument_group("sample store").add_mutually_exclusive_group().add_argument
    add(
        "--sample-store",
        type=Path,
        metavar="PATH",
        help="where samples are kept, so that none is computed twice (default: your cache folder)",
    )
    add("--no-sample-store", action="store_true", help="compute every sample, and keep none")

    options.add_strategy_options(parser, default="greedy")
    parser.add_argument(
        "--samples",
        type=_counts,
        metavar="N[,N...]",
        help=f"how many samples to draw; several counts give a curve ({SAMPLES_HELP})",
    )
    options.add_chat_options(parser)
    options.add_sampling_options(parser)
    options.add_engine_options(parser)

    add = parser.add_argument_group("many runs").add_argument
    add("--seed", type=_seeds, metavar="N[,N...]", help="a run for each (default: 0)")
    add(
        "--sweep",
        action="append",
        metavar="KEY=V1,V2",
        help="a run for each value of a flag or of an option; may be repeated",
    )

    add = parser.add_argument_group("replicas").add_argument
    add("--replicas", type=options.positive_int, metavar="N", help="run N engines, on Ray")
    add("--ray-address", metavar="ADDRESS", help="a Ray cluster (default: start a local Ray)")
    parser.set_defaults(handler=partial(_eval, parser))


def _counts(text: str) -> list[int]:
    return [options.positive_int(count.strip()) for count in text.split(",")]


def _seeds(text: str) -> int | list[int]:
    try:
        seeds = [int(seed) for seed in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be whole numbers, not {text!r}") from None
    return seeds if len(seeds) > 1 else seeds[0]


def _sweep(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, list[Any]]:
    """By the keywords of `evaluate`. Each value is read as its flag or `--option` would read it."""
    sweep: dict[str, list[Any]] = {}
    for text in args.sweep or ():
        key, listed = options.key_and_value(text)
        texts = text.partition("=")[2].split(",")
        if isinstance(listed, list):  # In JSON, a value can hold a comma.
            texts = [each if isinstance(each, str) else json.dumps(each) for each in listed]
        values = [options.key_and_value(f"{key}={each}")[1] for each in texts]
        if flag := parser._option_string_actions.get("--" + key.replace("_", "-")):
            if getattr(args, key := flag.dest, None) != flag.default:
                parser.error(f"{flag.option_strings[0]} is both given and swept")
            if flag.nargs != 0:
                values = [_as_flag(parser, flag, each) for each in texts]
            elif not all(isinstance(each, bool) for each in values):
                parser.error(f"--sweep {text}: the values of a switch are true and false")
            elif key == "no_think" or flag.const is False:
                key, values = key.removeprefix("no_"), [not each for each in values]
        if sweep.setdefault(key, values) is not values:
            parser.error(f"{key} is swept twice")
    return sweep


def _as_flag(parser: argparse.ArgumentParser, flag: argparse.Action, text: str) -> Any:
    return getattr(parser.parse_args([f"{flag.option_strings[0]}={text}"]), flag.dest)


def _eval(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.file is None:
        _require_comparison_only(parser, args)
    if args.ray_address is not None and not args.replicas:
        parser.error("--ray-address needs --replicas")
    if args.output and args.output in [path.parent for path in (args.plot, args.table) if path]:
        args.output.mkdir(parents=True, exist_ok=True)
    if args.plot:
        check_plot_path(args.plot, _files_in_use(args))
    if args.table:
        table_writer(args.table)
        check_output(args.table, "the table", _files_in_use(args))
    runs = read_runs(args.compare) if args.compare else {}

    printed: dict[str, Any] = {"format_version": 1}
    reports: dict[str, Report] = {}
    if args.file is not None and isinstance(done := _run(args, _sweep(parser, args)), Sweep):
        reports = done.reports
    elif args.file is not None:
        reports = {str(args.output or "this run"): done}
        printed |= done.to_dict()
    runs |= {name: report.run for name, report in reports.items() if report.run.results}
    failures = [failure for report in reports.values() for failure in report.failures]
    names = ("replayed_tokens", "generated_tokens")
    costs = {name: sum(getattr(report, name) for report in reports.values()) for name in names}
    try:
        comparison = compare(runs)
        if args.json:
            printed |= costs | {"failed": len(failures)} if reports else {}
            is_lone = "settings" in printed and not args.compare
            print(json.dumps(printed | ({} if is_lone else comparison.to_dict())))
        else:
            print(printable(format_comparison(comparison)))
            if costs["replayed_tokens"]:
                replayed = "{:,} tokens were replayed from the sample store, and {:,} generated"
                print("\n" + replayed.format(*costs.values()))
        if args.plot:
            draw_comparison(comparison, args.plot)
        if args.table:
            write_table(comparison, args.table)
    finally:
        for name, report in reports.items():
            _report_failures(args.file, report.failures, f" of {name}" * (len(reports) > 1))
    return 1 if failures else 0


def _require_comparison_only(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if not args.compare:
        parser.error("give a FILE of problems, or results to --compare")
    for name, value in vars(args).items():
        if name not in _COMPARISON_OPTIONS and value != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} needs a FILE of problems, before --compare")


def _files_in_use(args: argparse.Namespace) -> dict[Path, str]:
    names = ("output", "shots", "sample_store")
    roles = {getattr(args, name): f"the --{name.replace('_', '-')} file" for name in names}
    roles |= {args.file: "the problems"} | dict.fromkeys(args.compare or (), "a --compare file")
    return {path: role for path, role in roles.items() if path is not None}


def _run(args: argparse.Namespace, sweep: dict[str, list[Any]]) -> Any:
    is_remote = args.base_url is not None or "base_url" in sweep
    sampling = options.sampling_options(args)
    return evaluate(
        args.file,
        args.model
        or _model_to_resume(args.output)
        or (None if is_remote else options.DEFAULT_MODEL),
        base_url=args.base_url,
        seed=sampling.pop("seed", 0),
        sweep=sweep,
        strategy=args.strategy,
        samples=args.samples,
        sampling_params=sampling,
        limit=args.limit,
        prompt_template=args.prompt_template,
        shots=args.shots,
        raw=args.raw,
        system=args.system,
        think=not args.no_think,
        grader=args.grader,
        extractor=args.extractor,
        question_column=args.question_column,
        choices_column=args.choices_column,
        answer_column=args.answer_column,
        encoding=args.encoding,
        output=args.output,
        sample_store=args.sample_store or not args.no_sample_store,
        concurrency=args.concurrency,
        replicas=args.replicas,
        ray_address=args.ray_address,
        progress=True,
        **options.strategy_options(args),
        **options.engine_options(args),
    )


def _model_to_resume(output: Path | None) -> str | None:
    """A file keeps the model that it was begun with, which may be another release's default."""
    # `evaluate` explains what is wrong with a file that cannot be read.
    with suppress(FileError):
        if output is not None and output.is_file() and (run := read_run(output)).results:
            return run.settings.get("model")
    return None


def _report_failures(path: Path, failures: list[Failure], of_run: str) -> None:
    by_cause = defaultdict(list)
    for failure in failures:
        by_cause[f"{type(failure.error).__name__}: {failure.error}"].append(failure.problem)
    for cause, problems in by_cause.items():
        line, item = min((problem.line, problem.item) for problem in problems)
        more = f" with {len(problems) - 1} more" if len(problems) > 1 else ""
        error = FileError(path, f"left out of the figures{of_run}{more}: {cause}", line, item)
        print(f"scaffold-cpu: error: {one_line(str(error))}", file=sys.stderr)
