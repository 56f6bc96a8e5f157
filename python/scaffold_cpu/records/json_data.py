"""Values and text, made safe to write out."""

import dataclasses
import math
import numbers
import re
import sys
from collections.abc import Mapping
from enum import Enum
from typing import Any

_MAX_DEPTH = 32


def plain(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """A copy of any value that strict JSON can hold."""
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        return {str(key): plain(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, parents) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: plain(getattr(value, name, None), parents) for name in names}
    try:
        # numpy's and torch's arrays and scalars.
        return plain(value.tolist(), parents) if hasattr(value, "tolist") else str(value)
    except Exception:
        return f"<{type(value).__name__}>"


# Control characters other than tab and newline: a terminal would obey them.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text`, with escapes for control characters and for what stdout cannot encode."""
    text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
