"""The `scaffold-cpu` command.

Each subcommand is a module whose `add_parser(subparsers)` adds its parser and sets the default
`handler`: a function of the parsed arguments that returns an exit status, or None for success.
"""

import argparse
import os
import platform
import sys
from collections.abc import Sequence

from scaffold_cpu import __version__, _native

from . import ask, chat, evaluate, export, fit, run, serve, view
from .options import DEFAULT_MODEL
from .terminal import Parser, run_reporting_mistakes, use_utf8_on_pipes

__all__ = ["main"]

_SUBCOMMANDS = (ask, chat, evaluate, export, fit, view, serve, run)


def main(argv: Sequence[str] | None = None) -> int:
    use_utf8_on_pipes()
    parser = Parser(prog="scaffold-cpu", description="Run inference-time methods on a CPU.")
    parser.add_argument("--version", action="version", version=f"scaffold-cpu {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    summary = "show the version, instruction set and thread count"
    subparsers.add_parser("info", help=summary, description=summary).set_defaults(handler=_info)
    args = parser.parse_args(argv)
    # `python -m` looks for a user's modules in the current folder, but a console script does not.
    naming = ("strategy", "grader", "extractor", "option", "sweep")
    names_module = any(":" in str(getattr(args, option, "")) for option in naming)
    if names_module and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    return run_reporting_mistakes(lambda: args.handler(args))


def _info(args: argparse.Namespace) -> None:
    isa, num_threads = _native.machine_info()
    facts = {
        "version": __version__,
        "instruction set": isa,
        "threads": num_threads,
        "platform": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "default model": DEFAULT_MODEL,
    }
    for name, value in facts.items():
        print(f"{name + ':':<17}{value}")
