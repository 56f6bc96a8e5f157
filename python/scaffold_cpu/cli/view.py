"""`scaffold-cpu view`: write results files as one HTML page."""

import argparse
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scaffold_cpu.evaluation import Run, compare, read_runs, with_common_fingerprints
from scaffold_cpu.records import FileError, without_folder
from scaffold_cpu.view import check_page_path, page_html, write_page

from . import options
from .terminal import one_line


def add_parser(subparsers: options.Subparsers) -> None:
    summary = "show the results of eval on one HTML page, which works offline"
    parser = subparsers.add_parser("view", help=summary, description=summary)
    add = parser.add_argument
    add("results", metavar="RESULTS", type=Path, nargs="+", help="files or folders of eval")
    add("--output", metavar="PAGE", type=Path, required=True, help="the HTML file to write")
    parser.set_defaults(handler=_view)


def _view(args: argparse.Namespace) -> None:
    check_page_path(args.output)
    runs = read_runs(args.results)
    for path, run in runs.items():
        if not run.results:
            raise FileError(Path(path), "it has no results yet")
    figures = _figures(runs)
    shown = [
        {
            "name": _without_folders(summary["name"]),
            "source": Path(path).name,
            "settings": _without_folders(run.settings),
            "curve": summary.pop("curve"),
            "summary": _without_folders(summary),
            "results": [
                # `asdict` would copy every trace.
                vars(result) | {"samples": list(map(vars, result.samples))}
                for result in run.results
            ],
        }
        for (path, run), summary in zip(
            with_common_fingerprints(runs).items(), figures["runs"], strict=True
        )
    ]
    write_page(
        args.output, page_html(shown, *_without_folders([figures["pairs"], figures["table"]]))
    )
    print(f"Wrote {one_line(str(args.output))}")


def _without_folders(value: Any) -> Any:
    """A page is made to be passed on, so it has only the last part of a path."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    return without_folder(value) if isinstance(value, str) else value


def _figures(runs: Mapping[str, Run]) -> dict[str, Any]:
    """Those of `eval --compare`, unless the runs cannot be compared."""
    if len({Path(path).name for path in runs}) == len(runs):
        runs = {Path(path).name: run for path, run in runs.items()}
    try:
        comparison = compare(runs)
        return comparison.to_dict() | ({"pairs": []} if comparison.is_crowded else {"table": []})
    except ValueError as error:
        warnings.warn(f"{error}, so each is shown with its own", stacklevel=1)
    alone = [
        compare([run]).to_dict()["runs"][0] | {"name": f"{run.name} ({key})"}
        for key, run in runs.items()
    ]
    return {"runs": alone, "pairs": [], "table": []}
