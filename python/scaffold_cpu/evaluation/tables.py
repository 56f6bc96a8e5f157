"""Rows of JSONL, JSON and CSV files, as editors and spreadsheets save them."""

import codecs
import csv
import io
import json
import json.scanner
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from .errors import FileError, opening

_log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Comments too, and the byte order marks of files that were joined with `cat`.
_BETWEEN_VALUES = re.compile(r"(?:[\s\ufeff,]|(?://|#).*)*")
# Text that was pasted from a chat or a README.
_MARKDOWN_FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)


@dataclass(frozen=True)
class Row:
    line: int
    # (lower-case column name, value), as a list because a file may repeat a name.
    cells: list[tuple[str, Any]]
    # The CSV delimiter; None in JSON.
    delimiter: str | None = None


def read_rows(path: Path, is_header: Callable[[list[str]], bool]) -> list[Row]:
    """Read every row that is not blank. The content decides the format, before the suffix.

    `is_header` recognises a list of column names, so that a title above them can be skipped.
    JSON numbers arrive as `Decimal`, which keeps all their digits.
    """
    text = _read_text(path)
    if fenced := _MARKDOWN_FENCE.fullmatch(text):
        text = fenced[1] + fenced[2]
    if not text.strip():
        return []
    if text.lstrip().startswith(("{", "[", "//")) or path.suffix.lower() in (".json", ".jsonl"):
        return list(_json_rows(path, text, is_header))
    return list(_csv_rows(path, text, is_header))


def _read_text(path: Path) -> str:
    with opening(path):
        data = path.read_bytes()
    marked = next((name for bom, name in _BYTE_ORDER_MARKS.items() if data.startswith(bom)), None)
    if marked is None and b"\0" in data:
        cause = "a NUL byte, so this is not a text file; save it as JSONL, JSON or CSV in UTF-8"
        raise FileError(path, cause, line=data.count(b"\n", 0, data.index(b"\0")) + 1)
    try:
        text = data.decode(marked or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        # A file with any real UTF-8 in it is damaged, and another encoding would garble the rest.
        if marked or not data.decode(errors="ignore").isascii():
            raise FileError(path, "the text is not valid Unicode", line=line) from error
        _log.warning("%s, line %d: not UTF-8, so the file is read as Windows-1252", path, line)
        text = data.decode("cp1252", errors="replace")
    # Old DOS tools end a file with Ctrl-Z.
    return re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")


def _column_name(name: str) -> str:
    return name.replace("\ufeff", "").strip().casefold()


@dataclass(frozen=True)
class _Object:
    """A JSON object and where it starts."""

    offset: int
    pairs: list[tuple[str, Any]]


def _json_decoder() -> json.JSONDecoder:
    """A decoder that keeps each object's position, which only the pure Python scanner can do."""
    decoder: Any = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, object_pairs_hook=list)
    parse_object = decoder.parse_object

    def parse_located_object(text_and_offset: tuple[str, int], *rest: Any) -> tuple[_Object, int]:
        pairs, end = parse_object(text_and_offset, *rest)
        return _Object(text_and_offset[1] - 1, pairs), end

    decoder.parse_object = parse_located_object
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder  # type: ignore[no-any-return]


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """The top-level values and their offsets. JSON has one; JSONL has one on each line."""
    decoder = _json_decoder()
    end = 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A missing brace is only noticed on the next line, so blame the last text before it.
            blamed = start + len(text[start : error.pos].rstrip())
            cause = f"not valid JSON ({error.msg.removesuffix(' at')})"
            raise FileError(path, cause, line=text.count("\n", 0, blamed) + 1) from error
        except RecursionError as error:
            line = text.count("\n", 0, start) + 1
            raise FileError(path, "the JSON is nested too deeply", line=line) from error
        yield start, value


def _json_rows(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    line, counted_to = 1, 0
    for offset, value in _json_values(path, text):
        for item in _unwrap(value, is_header):
            # What is not an object has no position of its own: the one before it is nearest.
            start = item.offset if isinstance(item, _Object) else max(offset, counted_to)
            line += text.count("\n", counted_to, start)
            counted_to = start
            if not isinstance(item, _Object):
                raise FileError(path, f"expected a JSON object, not {str(item):.40}", line=line)
            yield Row(line, [(_column_name(name), cell) for name, cell in item.pairs])


def _unwrap(value: Any, is_header: Callable[[list[str]], bool]) -> list[Any]:
    """The rows in a value: an array, an object such as {"data": [...]}, or a row itself."""
    if isinstance(value, list):
        return value
    if isinstance(value, _Object) and not is_header([_column_name(key) for key, _ in value.pairs]):
        arrays = [
            cell
            for _, cell in value.pairs
            if isinstance(cell, list) and cell and isinstance(cell[0], _Object)
        ]
        if len(arrays) == 1:
            return arrays[0]
    return [value]


def _csv_records(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line it starts on."""
    # Strict, or a stray quote would swallow the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        cause = f"not valid CSV ({error}); a quote inside a quoted cell must be doubled"
        raise FileError(path, cause, line=line) from error


def _find_header(text: str, is_header: Callable[[list[str]], bool]) -> tuple[int, str] | None:
    """The line of the column names, and the delimiter that reveals them."""
    for line, content in enumerate(text.split("\n"), start=1):
        for delimiter in _DELIMITERS:
            if is_header([_column_name(name).strip('"') for name in content.split(delimiter)]):
                return line, delimiter
    return None


def _csv_rows(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    # With no header to be found, the caller reports the first line's names as the wrong ones.
    first_line = text.count("\n", 0, len(text) - len(text.lstrip())) + 1
    header_line, delimiter = _find_header(text, is_header) or (first_line, ",")
    below_title = "\n" * (header_line - 1) + text.split("\n", header_line - 1)[-1]
    records = _csv_records(path, below_title, delimiter)
    names = [_column_name(name) for name in next(records, (header_line, []))[1]]
    if not is_header(names):
        yield Row(header_line, [(name, "") for name in names], delimiter)
        return
    while not names[-1]:
        names.pop()
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            cause = (
                f"{len(cells)} cells under {len(names)} column names; "
                f"put quotes around a cell that contains {delimiter!r}"
            )
            raise FileError(path, cause, line=line)
        # Files that were joined together repeat the header.
        if [_column_name(cell) for cell in cells[: len(names)]] != names:
            padded = cells + [""] * len(names)
            yield Row(line, list(zip(names, padded, strict=False)), delimiter)
