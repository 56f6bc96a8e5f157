"""Results for other programs: a row for each setting, or for each sample."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from scaffold_cpu.records import FileError, check_output, replacing
from scaffold_cpu.text import Split

from .comparison import Comparison, by_setting
from .records import Run
from .results_file import read_runs

Rows = Sequence[Mapping[str, Any]]

_IN_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the end of a row, these two would be read as its options.
    "[": "{[}",
    "*": "{*}",
}


def table_writer(path: Path) -> Callable[[Rows, Path], None]:
    return _writer(path, "a table", {".csv": _csv, ".md": _markdown, ".tex": _latex})


def write_table(comparison: Comparison, path: str | PathLike[str]) -> None:
    """A row for each setting and count of samples, as `.csv`, `.md` or `.tex`."""
    path, rows = Path(path), []
    write = table_writer(path)
    for row in comparison.table:
        for point in row.curve:
            (low, high), cost = point.confidence_interval, point.tokens_per_problem
            figures: dict[str, Any] = {"accuracy": point.accuracy, "low": low, "high": high}
            figures["tokens_per_problem"] = cost
            if write is not _csv:
                interval = f"{100 * low:.1f} to {100 * high:.1f}"
                figures = {"accuracy (%)": f"{100 * point.accuracy:.1f}", "95% interval": interval}
                figures["tokens"] = f"{cost:,.0f}"
            own = {"strategy": row.strategy, **row.settings}
            sizes = {"samples": point.samples, "seeds": len(row.seeds), "problems": row.problems}
            rows.append(own | sizes | figures)
    with replacing(path) as draft:
        write(rows, draft)


def export(
    results: Iterable[Run | str | PathLike[str]] | str | PathLike[str], output: str | PathLike[str]
) -> int:
    """Write a row for each sample, as `.jsonl`, `.csv` or `.parquet`. Gives their number."""
    path = Path(output)
    write = _writer(path, "an export", {".jsonl": _jsonl, ".csv": _csv, ".parquet": _parquet})
    check_output(path, "an export", is_such=_is_export)
    settings = by_setting(read_runs(results).values())
    rows = [
        row for name, (_, runs) in settings.items() for run in runs for row in _samples(name, run)
    ]
    if not rows:
        raise ValueError("there are no samples to export")
    with replacing(path) as draft:
        write(rows, draft)
    return len(rows)


def _is_export(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError), path.open(encoding="utf-8-sig") as file:
        if path.suffix.lower() == ".parquet":
            names = import_module("pyarrow.parquet").read_schema(path).names
        else:
            line = file.readline()
            names = json.loads(line) if line.startswith("{") else line.strip().split(",")
        return {"setting", "sample", "verdict", "chosen"} <= set(names)
    return False


def _samples(setting: str, run: Run) -> Iterator[dict[str, Any]]:
    for result in sorted(run.results, key=lambda result: result.index):
        # Version 1 of the format kept only the output.
        samples: Sequence[Any] = result.samples or [result]
        texts = [each.text for each in samples]
        for number, each in enumerate(samples):
            row = {
                "problem": result.index,
                "question": result.question,
                "expected": result.expected,
                "setting": setting,
                "seed": run.settings.get("seed"),
                "sample": number,
                "text": each.text,
                "reply": Split(each.text, each.thinking or 0).reply,
                "answer": each.answer,
                "verdict": each.correct,
                "score": getattr(each, "score", None),
                "tokens": each.tokens,
                "truncated": each.truncated,
                "chosen": each.text == result.text and texts.index(each.text) == number,
            }
            yield {name: _unicode(value) for name, value in row.items()}


def _unicode(value: Any) -> Any:
    """A server's JSON may hold half of a surrogate pair, which no file format takes."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _writer(path: Path, what: str, writers: Mapping[str, Any]) -> Callable[[Rows, Path], None]:
    if (suffix := path.suffix.lower()) not in writers:
        raise FileError(path, f"the name of {what} must end in {', '.join(writers)}")
    if suffix == ".parquet" and find_spec("pyarrow") is None:
        raise ImportError('pyarrow is missing. It is in the eval extra: pip install ".[eval]"')
    write: Callable[[Rows, Path], None] = writers[suffix]
    return write


def _jsonl(rows: Rows, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _parquet(rows: Rows, path: Path) -> None:
    import pyarrow.parquet  # type: ignore[import-untyped]

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def _csv(rows: Rows, path: Path) -> None:
    def cell(value: Any) -> Any:
        """A spreadsheet would run a text that begins like a formula."""
        is_formula = isinstance(value, str) and re.match(r"(?!-?[\d.]+\Z)\s*[-=+@]|[\t\r]", value)
        return f"'{value}" if is_formula else value

    # Excel takes a file for UTF-8 only if it begins with a mark.
    is_ascii = all(str(value).isascii() for row in rows for value in row.values())
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", newline="") as file:
        csv.writer(file).writerows([rows[0], *(map(cell, row.values()) for row in rows)])


def _cells(rows: Rows, escape: Callable[[str], str]) -> list[list[str]]:
    lines = [rows[0], *(row.values() for row in rows)]
    texts = (["-" if each is None else str(each) for each in line] for line in lines)
    return [[escape(re.sub(r"[\x00-\x20\x7f]+", " ", text)) for text in line] for line in texts]


def _markdown(rows: Rows, path: Path) -> None:
    head, *body = _cells(rows, lambda text: re.sub(r"[\\|`*<\[$&~]|\b_|_\b", r"\\\g<0>", text))
    lines = (f"| {' | '.join(line)} |\n" for line in [head, ["---"] * len(head), *body])
    path.write_text("".join(lines), encoding="utf-8")


def _latex(rows: Rows, path: Path) -> None:
    cells = _cells(rows, lambda text: "".join(_IN_LATEX.get(each, each) for each in text))
    head, *body = (" & ".join(line) + r" \\" for line in cells)
    columns = "l" * (len(rows[0]) - 5) + "r" * 5
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    path.write_text("\n".join([*lines, "\\end{tabular}\n"]), encoding="utf-8")
