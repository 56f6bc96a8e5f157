"""Measure scaffold_cpu beside OpenVINO GenAI, llama.cpp and transformers.

Peers and converted models are set up on first use, in ~/.cache/scaffold_cpu-peers or in
$SCAFFOLD_CPU_PEERS. Tables go to stdout and progress to stderr.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from . import accuracy, layout, over_http, prepare, real_text, report, results, scaling, speed
from .engines import BASELINE, ENGINES, Engine, split_by_width
from .workloads import LONG_WORKLOADS, QUESTIONS, WORKLOADS

COMMANDS = {
    "setup": "install the peers and convert the models",
    "tune": "find and remember the peers' fastest settings on this machine",
    "quick": "for everyday use: the short workloads once, and what guessing gains us with --text",
    "speed": "tokens per second on the workloads of random ids",
    "answers": "tokens per second on real questions, with and without guesses (needs --text)",
    "accuracy": "KL divergence from transformers in f32 (needs --text)",
    "loading": "our load time and memory",
    "growth": "our time and memory on larger votes",
    "conditions": "our speed on 1 thread, beside a busy process, and on narrower vectors",
    "serving": "our speed on `vote` through the server, beside in process",
    "all": "every measurement; answers and accuracy only if --text is given",
    "report": "print the tables saved in --results",
}
MAIN_MODEL = "360M"
ANSWERING_MODEL = "1.7B"
LARGE_MODELS = ["1.7B", "SmolLM3"]
# What `setup` and `all` take by default.
PUBLISHED_MODELS = [
    MAIN_MODEL,
    "1.7B",
    "SmolLM3",
    "Granite-350M",
    "Granite-MoE",
    layout.RANDOM_QWEN,
]
_ROUNDS = 3
_OUR_FORMATS = [Engine("ours", "q8"), Engine("ours", "q4")]


def _default_threads() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:12}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    engines = [*dict.fromkeys(engine.program for engine in ENGINES), *map(str, ENGINES)]
    add = parser.add_argument
    add("command", choices=COMMANDS)
    add(
        "--models",
        nargs="+",
        choices=layout.MODELS,
        help="default: those that the command is reported on",
    )
    add("--engines", nargs="+", choices=engines, metavar="NAME", help=", ".join(engines))
    add("--workloads", nargs="+", choices=[*WORKLOADS, *QUESTIONS])
    add(
        "--rounds",
        type=_positive,
        help="timed runs of each (default: 3; 1 for the speeds of large models and long workloads)",
    )
    add("--threads", type=_positive, default=_default_threads())
    add("--text", type=Path, help="GSM8K problems, as JSON lines with `question` and `answer`")
    add("--passages", type=_positive, default=8, help="for accuracy (default: 8)")
    add("--passage-tokens", type=_positive, default=512, help="(default: 512)")
    add("--results", type=Path, help="folder for the raw results")
    add("--chart", type=Path, help=f"draw the {MAIN_MODEL} model's speeds in this SVG or PNG file")
    args = parser.parse_args()
    on_text = args.command in ("accuracy", "answers") or QUESTIONS.keys() & set(
        args.workloads or ()
    )
    if on_text and not args.text:
        parser.error("accuracy and real questions need --text")
    if args.text and not args.text.is_file():
        parser.error(f"--text: there is no file {args.text}")
    if args.command == "report" and not (args.results and any(args.results.glob("*.json"))):
        parser.error("report needs --results, a folder of saved results")
    if not args.models:
        both = [MAIN_MODEL, ANSWERING_MODEL]
        usual = {
            "setup": PUBLISHED_MODELS,
            "all": PUBLISHED_MODELS,
            "answers": [ANSWERING_MODEL],
            "quick": both,
            "tune": both,
        }
        args.models = usual.get(args.command, [MAIN_MODEL])
    if args.command == "quick":
        args.rounds = args.rounds or 1
    return args


def _ours_and_rivals(model: str) -> list[Engine]:
    peers = [e for e in ENGINES if e.program != "ours" and e != BASELINE and e.weights != "Q4_K_M"]
    if model not in layout.SMOLLM2_SIZES:
        peers = [engine for engine in peers if engine.program == "llama.cpp"]
    return _OUR_FORMATS + peers


def _chosen_engines(args: argparse.Namespace, model: str) -> list[Engine]:
    if args.engines:
        return [engine for engine in ENGINES if {engine.program, str(engine)} & set(args.engines)]
    # Other models take up to ten times as long.
    return ENGINES if model == MAIN_MODEL and args.command != "quick" else _ours_and_rivals(model)


def _workloads(args: argparse.Namespace, model: str) -> list[str]:
    """Those of random ids."""
    with_long = model == MAIN_MODEL and args.command != "quick"
    usual = [name for name in WORKLOADS if with_long or name not in LONG_WORKLOADS]
    return [name for name in args.workloads or usual if name in WORKLOADS]


def _questions(args: argparse.Namespace) -> list[str]:
    usual = ["answer"] if args.command == "quick" else QUESTIONS
    return [name for name in args.workloads or usual if name in QUESTIONS]


def _answering_engines(args: argparse.Namespace, engines: list[Engine]) -> list[Engine]:
    if args.engines:
        return engines
    return [Engine("ours", "q8")] if args.command == "quick" else split_by_width(engines)[0]


def _measure_speed(args: argparse.Namespace, model: str, engines: list[Engine]) -> list[dict]:
    rows, is_large = [], model in LARGE_MODELS
    for name in _workloads(args, model):
        is_long = name in LONG_WORKLOADS
        rounds = args.rounds or (1 if is_large or is_long else _ROUNDS)
        entrants = engines if args.engines or not is_long else _ours_and_rivals(model)
        # All engines at once would need over 20 GB for a large model.
        for heat in split_by_width(entrants) if is_large else [entrants]:
            rows += speed.measure(model, heat, [name], rounds, args.threads)
    return rows


def _measure(args: argparse.Namespace, model: str) -> Iterator[tuple[str, list[dict]]]:
    engines = _chosen_engines(args, model)
    ours = [engine for engine in engines if engine.program == "ours"]
    scaled = ours if args.engines else _OUR_FORMATS
    rounds, threads = args.rounds or _ROUNDS, args.threads

    def wanted(kind: str, *, in_all: bool = True) -> bool:
        return args.command == kind or (args.command == "all" and in_all)

    is_quick, can_answer = args.command == "quick", model == ANSWERING_MODEL and bool(args.text)
    if wanted("speed") or (is_quick and model != ANSWERING_MODEL):
        yield "speed", _measure_speed(args, model, engines)
    if wanted("answers", in_all=can_answer) or (is_quick and can_answer):
        entrants, jobs = _answering_engines(args, engines), _questions(args)
        yield (
            "answers",
            real_text.measure(model, entrants, jobs, args.text, args.rounds or 1, threads),
        )
    if wanted(
        "accuracy", in_all=model not in ("1.7B", layout.RANDOM_QWEN) and args.text is not None
    ):
        passages = args.passages, args.passage_tokens
        yield "accuracy", accuracy.measure(model, engines, args.text, passages, threads)
    if wanted("loading"):
        yield "loading", scaling.measure_loading(model, ours, rounds, threads)
    if wanted("growth", in_all=model == MAIN_MODEL):
        yield "growth", scaling.measure_growth(model, scaled, threads)
    if wanted("conditions", in_all=model == MAIN_MODEL):
        yield "conditions", scaling.measure_conditions(model, scaled, rounds, threads)
    if wanted("serving", in_all=model == MAIN_MODEL):
        yield "serving", over_http.measure(model, scaled, rounds, threads)


def main() -> None:
    args = _parse_arguments()
    if args.command == "setup":
        for model in args.models:
            for engine in _chosen_engines(args, model):
                prepare.ensure_ready(engine, model)
        return
    if args.command == "tune":
        for model in args.models:
            engines = _chosen_engines(args, model)
            if model != ANSWERING_MODEL:
                workloads = _workloads(args, model)
                speed.tune(model, engines, workloads, args.rounds or _ROUNDS, args.threads)
            elif args.text:
                entrants = _answering_engines(args, engines)
                real_text.tune(model, entrants, _questions(args), args.text, args.threads)
        return

    if args.command == "report":
        measured = results.load(args.results)
    else:
        measured = []
        for model in args.models:
            for kind, rows in _measure(args, model):
                result = results.Result(kind, model, results.describe_machine(), args.threads, rows)
                measured.append(result)
                if args.results:
                    result.save(args.results)
    print(report.markdown(measured))
    if args.command in ("all", "quick") and not args.text:
        print("Nothing was measured on real text: that needs --text.", file=sys.stderr)
    if args.chart:
        from . import chart  # matplotlib is needed for nothing else

        speeds = [r for r in measured if (r.kind, r.model) == ("speed", MAIN_MODEL)]
        if not speeds:
            sys.exit(f"--chart needs speeds on the {MAIN_MODEL} model")
        chart.draw(speeds[0], args.chart)


if __name__ == "__main__":
    main()
