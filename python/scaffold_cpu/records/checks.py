"""Refusals that the engine does not raise itself."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from scaffold_cpu._native import EngineError, RequestError


class LateRefusal(RequestError, EngineError):
    """A request failed by its own fault after it was accepted, as an impossible grammar does."""


class FileError(ValueError):
    """A file cannot be used. The message names it, and the line or the item of a JSON array."""

    def __init__(
        self, path: Path | str, cause: str, line: int = 0, item: int | None = None
    ) -> None:
        place = f", item {item}" if item else f", line {line}" if line else ""
        super().__init__(f"{path}{place}: {cause}")


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Report the system's refusal as a `FileError`."""
    try:
        yield
    except OSError as error:
        raise FileError(path, error.strerror or str(error)) from error


def error_of(message: str, kind: str | None, code: str | None) -> Exception:
    """What a request raises whose step had this `error`, `error_kind` and `error_code`."""
    if kind != "request":
        return EngineError(message)
    refusal = LateRefusal(message)
    refusal.code = code
    return refusal


def require_positive(**counts: object) -> None:
    for name, value in counts.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise RequestError(f"{name} must be a whole number of at least 1, not {value!r}")


def require_above_zero(**values: Any) -> None:
    for name, value in values.items():
        if not (_is_number(value) and 0 < value < math.inf):
            raise ValueError(f"{name} must be a number above 0, not {value!r}")


def require_share(**values: Any) -> None:
    for name, value in values.items():
        if not (_is_number(value) and 0 < value <= 1):
            raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
