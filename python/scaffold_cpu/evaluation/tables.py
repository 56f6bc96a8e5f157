"""The rows of JSONL, JSON, CSV and Parquet files."""

import csv
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from scaffold_cpu.records import FileError, opening

from .columns import column_name

_log = logging.getLogger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# What other code pages look like as Windows-1252.
_ANOTHER_SCRIPT = re.compile("[À-ÖØ-öø-ÿ]{2}")
# Files that were joined with `cat` have byte order marks between their values.
_VALUE_START = re.compile(r"[^\s\ufeff,]")
_JSON_START = re.compile(r'\s*(\{|\[\s*([\[\]{"\d]|$))')
_DELIMITERS = ",;\t|"

IsHeader = Callable[[Iterable[str]], bool]


class Row(NamedTuple):
    # Where it starts, and its position from 1 if it is in a JSON array that starts there.
    line: int
    item: int | None
    # As (column, value) pairs, since a column's name may be repeated.
    cells: Sequence[tuple[str, Any]]


def read_rows(
    path: Path, is_header: IsHeader, encoding: str | None
) -> tuple[list[Row], str | None]:
    """The rows that are not blank, and a CSV's delimiter. Content decides before the suffix."""
    with opening(path):
        data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        if data.startswith(b"PAR1"):
            if encoding:
                raise FileError(path, "Parquet is always UTF-8, so --encoding cannot apply")
            return rows_of_dicts(path, _parquet(path, data)), None
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(path, f"it is damaged or incomplete ({error})") from error
    text = _decoded(path, data, encoding)
    text = re.sub(r"\r+\n?", lambda ends: "\n" if "\n" in ends[0] else "\n" * len(ends[0]), text)
    if _JSON_START.match(text) or path.suffix.lower() in (".json", ".jsonl"):
        return list(_json_rows(path, text, is_header)), None
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = io.StringIO(text).readlines()
    # First, because a row's options may be words such as Input and Output.
    if last := re.search(r'([,;\t]) *"?[A-J]"?[,;\s]*\Z', text[-200:]):
        with suppress(FileError):
            if choices := _unheaded_choices(list(_records(path, lines, 0, last[1]))):
                return choices, last[1]
    # A title may stand above the header. With no header, the first line is reported as wrong.
    for start, line in enumerate(lines):
        for mark in _DELIMITERS:
            if mark in line and is_header(map(column_name, line.split(mark))):
                return _under_header(path, _records(path, lines, start, mark)), mark
    return _under_header(path, _records(path, lines, 0, ","), is_header), ","


def rows_of_dicts(source: Path | str, dicts: Iterable[Mapping[str, Any]]) -> list[Row]:
    rows = []
    for item, row in enumerate(dicts, 1):
        if not isinstance(row, Mapping):
            raise FileError(source, f"expected a dict, not {row!r:.40}", item=item)
        # A DataFrame gives NumPy's arrays and scalars.
        cells = [(name, v.tolist() if hasattr(v, "tolist") else v) for name, v in row.items()]
        rows.append(Row(0, item, cells))
    return rows


def _parquet(path: Path, data: bytes) -> Any:
    try:
        parquet = import_module("pyarrow.parquet")
        return parquet.ParquetFile(io.BytesIO(data)).read().to_pylist()
    except ImportError:
        raise FileError(path, 'Parquet needs the eval extra: pip install ".[eval]"') from None
    except ValueError as error:
        raise OSError(error) from error


def _decoded(path: Path, data: bytes, encoding: str | None) -> str:
    if encoding:
        try:
            return data.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise FileError(path, f"cannot read it with --encoding {encoding}: {error}") from None
    # The check for garbled text is switched off, since formulas would fail it.
    match = from_bytes(data, 1, 0, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    is_guess = match is not None and match.encoding == "cp1252"
    if match is None or "\0" in str(match) or is_guess and _ANOTHER_SCRIPT.search(str(match)):
        fix = "save it as JSONL, JSON or CSV in UTF-8, or name its --encoding, such as cp1252"
        raise FileError(path, f"not a text file in Unicode; {fix}")
    if is_guess:
        _log.warning("%s: not UTF-8, so it is read as Windows-1252; see --encoding", path)
    return str(match)


def _json_rows(path: Path, text: str, is_header: IsHeader) -> Iterator[Row]:
    """JSON has one value, JSONL one on each line, and the output of `jq` several indented ones."""
    # A `Decimal` keeps all of a number's digits, and a tuple of pairs keeps a repeated name.
    decoder = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, object_pairs_hook=tuple)
    line, start, end = 1, 0, 0
    while found := _VALUE_START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
            yield from _rows_of(path, line, value, is_header)
        except json.JSONDecodeError as error:
            # A missing brace is only noticed on the next line, so blame the last text before it.
            line += text[start : error.pos].rstrip().count("\n")
            cause = f"not valid JSON ({error.msg.removesuffix(' at')})"
            raise FileError(path, cause, line) from error
        except RecursionError as error:
            raise FileError(path, "the JSON is nested too deeply", line) from error


def _rows_of(path: Path, line: int, value: Any, is_header: IsHeader) -> Iterator[Row]:
    if isinstance(value, tuple) and not is_header(column_name(name) for name, _ in value):
        arrays = [v for _, v in value if isinstance(v, list) and v and isinstance(v[0], tuple)]
        value = arrays[0] if len(arrays) == 1 else value
    for item, cells in enumerate(value, 1) if isinstance(value, list) else [(None, value)]:
        if not isinstance(cells, tuple):
            raise FileError(path, f"expected a JSON object, not {cells!s:.40}", line, item)
        yield Row(line, item, [(name, _with_dicts(cell)) for name, cell in cells])


def _with_dicts(value: Any) -> Any:
    if isinstance(value, tuple):
        return {name: _with_dicts(each) for name, each in value}
    return [_with_dicts(each) for each in value] if isinstance(value, list) else value


class _CsvRecord(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str


def _records(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[_CsvRecord]:
    # Strict, or a stray quote would swallow the rows after it.
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield _CsvRecord(line, cells, delimiter)
            line = start + reader.line_num + 1
    except csv.Error as error:
        cause = f"not valid CSV ({error}); a quote inside a quoted cell must be doubled"
        raise FileError(path, cause, line) from error


def _under_header(
    path: Path, records: Iterator[_CsvRecord], check: IsHeader | None = None
) -> list[Row]:
    """If the first record fails `check`, it is the only row, so that its columns get the blame."""
    if not (header := next(records, None)):
        return []
    names = list(map(column_name, header.cells))
    columns = [cell.replace("\ufeff", "").strip() for cell in header.cells]
    if check and not check(names):
        return [Row(header.line, None, list(zip_longest(columns, ())))]
    rows = []
    for line, cells, delimiter in records:
        if len(cells) > len(names):
            fix = f"put quotes around a cell that contains {delimiter!r}"
            raise FileError(path, f"{len(cells)} cells under {len(names)} columns; {fix}", line)
        # Files that were joined together repeat the header.
        if list(map(column_name, cells)) != names:
            rows.append(Row(line, None, list(zip_longest(columns, cells, fillvalue=""))))
    return rows


def _unheaded_choices(records: list[_CsvRecord]) -> list[Row]:
    """MMLU's files have no header: a question, its options, and the right one's letter."""
    widths = {len(record.cells) for record in records}
    letters = list(ascii_uppercase[: max(widths, default=2) - 2])
    if len(widths) != 1 or len(letters) < 2 or any(r.cells[-1] not in letters for r in records):
        return []
    columns = ["question", *letters, "answer"]
    return [Row(r.line, None, list(zip(columns, r.cells, strict=False))) for r in records]
