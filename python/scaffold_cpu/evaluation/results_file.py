"""The results file, which a run appends to: a line about the run, then a line for each problem."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import fields, is_dataclass, replace
from functools import cache
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

from filelock import FileLock, Timeout

from scaffold_cpu.records import FileError, opening, replacing
from scaffold_cpu.text import split_thinking

from .records import Result, Run

FORMAT = "scaffold-cpu-eval"
VERSION = 2

# Version 1 had one grader, and took nothing from the model.
_VERSION_1_SETTINGS = {"grader": "auto"}
_VERSION_1_DEFAULTS = {"sampling": {}, "thinks": False, "date": None}
_OPENING = f'{{"format": "{FORMAT}"'.encode()


class StoredRun(NamedTuple):
    run: Run
    version: int
    # The length of the file, without a last line that a kill cut short.
    intact_bytes: int


def read_run(path: str | PathLike[str]) -> Run:
    """Read a results file, finished or not."""
    path = Path(path)
    with opening(path), path.open("rb") as file:
        return _parse(path, file).run


def read_runs(runs: Any) -> dict[str, Run]:
    """Runs, their files or folders of those, by name."""
    if isinstance(runs, Mapping):
        found = dict(runs)
    else:
        found = {}
        for number, each in enumerate(
            [runs] if isinstance(runs, str | PathLike | Run) else runs, 1
        ):
            if isinstance(each, Run):
                found[f"run {number}"] = each
            else:
                found |= (
                    _runs_in(Path(each)) if Path(each).is_dir() else {str(each): read_run(each)}
                )
    if not found:
        raise ValueError("there are no runs to compare")
    return found


def _is_results_file(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING
    return False


def _runs_in(folder: Path) -> dict[str, Run]:
    """It may also hold problems, exports, and the empty files of runs that have not begun."""
    runs = {str(p): read_run(p) for p in sorted(folder.glob("*.jsonl")) if _is_results_file(p)}
    if not (runs := {name: run for name, run in runs.items() if run.results}):
        raise FileError(folder, "there are no results in this folder")
    return runs


def _header_line(run: Run) -> bytes:
    about = {name: value for name, value in vars(run).items() if name != "results"}
    return json.dumps({"format": FORMAT, "version": VERSION, **about}).encode() + b"\n"


def _result_line(result: Result) -> bytes:
    return json.dumps(result, default=vars).encode() + b"\n"


def _parse(path: Path, lines: Iterable[bytes]) -> StoredRun:
    lines = iter(lines)
    header = next(lines, b"")
    run, version = _parse_header(path, header)
    results: dict[int, Result] = {}
    intact_bytes = len(header)
    for number, line in enumerate(lines, start=2):
        if line.strip():
            try:
                result = _upgraded(_typed(Result, json.loads(line)))
            except (ValueError, TypeError, RecursionError):
                if not line.endswith(b"\n"):
                    break
                cause = "not a result; delete the line to redo its problem"
                raise FileError(path, cause, line=number) from None
            if results.setdefault(result.index, result) is not result:
                raise FileError(path, f"a second result with index {result.index}", line=number)
        intact_bytes += len(line)
    return StoredRun(replace(run, results=list(results.values())), version, intact_bytes)


def _upgraded(result: Result) -> Result:
    """Before 0.2, a result did not say where the thinking in its texts ends."""
    if result.thinking is not None:
        return result
    samples = [
        replace(
            each, thinking=split_thinking(each.text, each.ended_in_thinking or None).reply_start
        )
        for each in result.samples
    ]
    return replace(result, thinking=split_thinking(result.text).reply_start, samples=samples)


def _parse_header(path: Path, line: bytes) -> tuple[Run, int]:
    foreign = FileError(path, "not a results file of scaffold-cpu eval", line=1)
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        raise foreign from None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise foreign
    if (version := header.get("version")) not in (1, VERSION):
        cause = f"its format version is {version!r}, and this release reads 1 and {VERSION}"
        raise FileError(path, cause)
    try:
        run = _typed(Run, header | {"results": []})
    except TypeError:
        raise foreign from None
    if min(run.counts, default=1) < 1:
        raise foreign
    if version == 1:
        settings = run.settings | _VERSION_1_SETTINGS
        run = replace(run, settings=settings, defaults=dict(_VERSION_1_DEFAULTS))
    return run, version


def _typed(kind: Any, value: Any) -> Any:
    """A JSON value as a `kind`, or a `TypeError`. A record ignores the keys that it lacks."""
    if type(value) is kind:
        return value
    origin = get_origin(kind)
    if origin is UnionType:
        return None if value is None else _typed(get_args(kind)[0], value)
    if origin is list and isinstance(value, list):
        (item_kind,) = get_args(kind)
        return [_typed(item_kind, item) for item in value]
    if (origin, type(value)) == (dict, dict) or (kind, type(value)) == (float, int):
        return value
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        known = _kinds_of(kind)
        return kind(**{name: _typed(known[name], value[name]) for name in known if name in value})
    raise TypeError(f"expected {kind}")


@cache
def _kinds_of(record: Any) -> dict[str, Any]:
    return {field.name: field.type for field in fields(record)}


class ResultsFile:
    """`stored` is what earlier runs finished, if anything. Opening a file never changes it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with opening(path), ExitStack() as stack:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
            if not path.is_file():
                raise FileError(path, "results must go to a regular file")
            real = path.resolve()
            # The system drops the lock when its holder dies. Deleting it could let two runs in.
            try:
                stack.enter_context(FileLock(real.with_name(f".{real.name}.lock"), blocking=False))
            except Timeout as error:
                raise FileError(path, "another evaluation is writing to it") from error
            self.stored = self._read()
            self.close = stack.pop_all().close
        self._is_ready = False

    def append(self, run: Run, result: Result) -> None:
        # The header waits for the first result, so that a run that could not start (a misspelt
        # model, say) does not claim the file for its settings.
        if not self._is_ready:
            self.describe(run)
        self._write(_result_line(result))

    def describe(self, run: Run, corrected: Iterable[Result] = ()) -> None:
        """Make `run` the file's first line. Its other results stay, byte for byte."""
        header, lines = _header_line(run), {each.index: _result_line(each) for each in corrected}
        with opening(self.path):
            if not self._is_ready:
                os.truncate(self.path, self.stored.intact_bytes if self.stored else 0)
            with self.path.open("rb") as file:
                old_header = file.readline()
                file.seek(-1 if old_header else 0, os.SEEK_END)
                last_byte = file.read()
            if not old_header:
                self._write(header)
            else:
                if last_byte != b"\n":
                    self._write(b"\n")
                if lines or json.loads(old_header) != json.loads(header):
                    self._rewrite(header, lines)
        self._is_ready = True

    def _read(self) -> StoredRun | None:
        with self.path.open("rb") as file:
            first = file.readline()
            if not first.endswith(b"\n") and _OPENING.startswith(first[: len(_OPENING)]):
                return None  # Empty, or a kill cut the header short.
            file.seek(0)
            stored = _parse(self.path, file)
        return stored if stored.run.results else None

    def _write(self, data: bytes) -> None:
        with opening(self.path), self.path.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _rewrite(self, header: bytes, lines: dict[int, bytes]) -> None:
        with replacing(self.path) as draft, self.path.open("rb") as old, draft.open("wb") as new:
            old.readline()
            new.write(header)
            for line in old:
                is_result = lines and line.strip()
                new.write(lines.get(json.loads(line)["index"], line) if is_result else line)
