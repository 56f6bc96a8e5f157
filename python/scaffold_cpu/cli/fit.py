"""`scaffold-cpu fit`: fit a probe to graded results."""

import argparse
import json
from pathlib import Path

from scaffold_cpu.evaluation import Fit, fit
from scaffold_cpu.records import check_output

from . import options

_VERDICTS = {
    "helps": "The probe helps.",
    "does not help": "The probe does not help: keep the plain vote.",
    "too few problems": "There are too few problems to tell whether the probe helps.",
}


def add_parser(subparsers: options.Subparsers) -> None:
    summary = "fit a probe on hidden states, for --reward-model"
    parser = subparsers.add_parser("fit", help=summary, description=summary)
    add = parser.add_argument
    add("results", type=Path, nargs="+", metavar="RESULTS", help="eval's files, of several samples")
    add("--output", type=Path, required=True, metavar="PROBE", help="such as probe.safetensors")
    add("--model", help="where the results' model is now, if it has moved")
    add("--json", action="store_true", help="print the report as JSON")
    options.add_engine_options(parser)
    parser.set_defaults(handler=_fit)


def _fit(args: argparse.Namespace) -> None:
    check_output(args.output, "the probe", dict.fromkeys(args.results, "the results"))
    fitted = fit(args.results, model=args.model, progress=True, **options.engine_options(args))
    fitted.probe.save(args.output)
    print(json.dumps({"format_version": 1, **fitted.to_dict()}) if args.json else _report(fitted))


def _report(it: Fit) -> str:
    gain, low, high = (f"{100 * each:+.1f}" for each in (it.gain, *it.gain_interval))
    auc = "{:.3f} ({:.3f} to {:.3f})".format(it.auc, *it.auc_interval)
    return (
        f"{it.problems:,} problems, of which {it.mixed_problems:,} have right and wrong samples.\n"
        "On problems that the probe was not fitted to, with 95% intervals:\n"
        f"  AUC within problems  {auc}\n"
        f"  plain vote           {it.vote_accuracy:.1%}\n"
        f"  weighted vote        {it.vote_accuracy + it.gain:.1%}\n"
        f"  gain, in points      {gain} ({low} to {high})\n"
        f"{_VERDICTS[it.verdict]}"
    )
