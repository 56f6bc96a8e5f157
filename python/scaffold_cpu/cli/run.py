"""`scaffold-cpu run`: run code written for TensorRT-LLM, unedited."""

import argparse
import logging
import os
import sys
from functools import partial
from typing import Any

from scaffold_cpu.compat import install, run_module, run_script

from . import options
from .terminal import one_line


def add_parser(subparsers: options.Subparsers) -> None:
    summary = "run a script written for TensorRT-LLM on this machine's CPU"
    parser = subparsers.add_parser(
        "run",
        help=summary,
        description=f"{summary}. Whatever follows SCRIPT or MODULE is passed to it.",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        prog="scaffold-cpu run",
        # With abbreviations, a script's own --m would be refused as ambiguous.
        allow_abbrev=False,
    )
    parser.add_argument(
        "--trtllm",
        metavar="CHECKOUT",
        help="use this clone's tensorrt_llm/scaffolding (default: scaffold_cpu's own)",
    )
    parser.add_argument(
        "--model",
        action="append",
        metavar="[OLD=]NEW",
        help="load NEW in place of every model, or only of OLD; may be repeated",
    )
    parser.add_argument(
        "--max-tokens", type=options.positive_int, metavar="N", help="cap every request at N tokens"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, such as pytest"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(handler=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    # argparse ends an option's arguments at "--", and gives the rest to the positional.
    command = [*(args.module or ()), *args.script]
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("give a SCRIPT, or -m MODULE")

    install(args.trtllm, model=_replacements(args.model), max_tokens=args.max_tokens)
    _show_notices()
    name, *arguments = command
    return run_script(name, arguments) if args.module is None else run_module(name, arguments)


def _replacements(values: list[str] | None) -> dict[Any, str] | None:
    replacements: dict[str | None, str] = {}
    for value in values or ():
        old, _, new = ("", "", value) if os.path.exists(value) else value.rpartition("=")
        if not new or replacements.setdefault(old or None, new) != new:
            raise ValueError(f"--model needs one replacement for {old or 'every model'}")
    return replacements or None


class _Notices(logging.Handler):
    """Writes to wherever stderr is at the time, since pytest swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"scaffold-cpu: {one_line(record.getMessage())}", file=sys.stderr)


def _show_notices() -> None:
    """The root logger is left alone: it is the script's."""
    logger = logging.getLogger("scaffold_cpu")
    logger.addHandler(_Notices())
    logger.setLevel(logging.INFO)
    logger.propagate = False
