"""`scaffold-cpu export`: write a row for each sample of some results."""

import argparse
from pathlib import Path

from scaffold_cpu.evaluation import export

from . import options
from .terminal import one_line


def add_parser(subparsers: options.Subparsers) -> None:
    summary = "write a row for each sample, for pandas or for fine-tuning"
    parser = subparsers.add_parser("export", help=summary, description=summary)
    add = parser.add_argument
    add("results", type=Path, nargs="+", metavar="RESULTS", help="files or folders of eval")
    add("--output", type=Path, required=True, metavar="FILE", help=".jsonl, .csv or .parquet")
    parser.set_defaults(handler=_export)


def _export(args: argparse.Namespace) -> None:
    print(f"Wrote {export(args.results, args.output):,} samples to {one_line(str(args.output))}")
