"""Refusals that the engine does not raise itself."""

import math
from numbers import Real
from typing import Any

from scaffold_cpu._native import EngineError, RequestError


class LateRefusal(RequestError, EngineError):
    """A request failed by its own fault after it was accepted, as an impossible grammar does."""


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
