"""The user's own functions: finding one by name, and knowing when it was edited."""

import hashlib
import importlib
import inspect
import json
import re
import runpy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

UsersFunction = str | Callable[..., Any]


def users_function(
    given: UsersFunction, role: str, parameters: Sequence[str], built_in: Iterable[str] = ()
) -> tuple[Callable[..., Any], dict[str, str | None]]:
    """The function, and the settings that name it. `built_in` lists the other choices."""
    if callable(given):
        inner = given.func if isinstance(given, partial) else given
        owner = inner if hasattr(inner, "__qualname__") else type(inner)
        name = f"{owner.__module__}:{owner.__qualname__}"
        function, digest = given, source_digest(_description(given, set()).encode()) or None
    else:
        choices = [*(built_in or ["file.py:function"]), "module:function"]
        name, (function, digest) = given, load_function(str(given), role, choices)
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        call = f"{role}({', '.join(parameters)})"
        raise ValueError(f"cannot call {name} as {call}: {error}") from None
    return function, {role: name, f"{role}_source": digest}


def load_function(
    spec: str, kind: str, choices: Iterable[str]
) -> tuple[Callable[..., Any], str | None]:
    """The function, and a digest of its file: results from before and after an edit must not mix.

    Errors call it a `kind`, and list the `choices` that `spec` could have been.
    """
    source, _, name = spec.rpartition(":")
    is_file = source.endswith(".py")
    if not source or not name or source.startswith(".") and not is_file:
        *others, last = choices
        raise ValueError(f"unknown {kind} {spec!r}: use {', '.join(others)} or {last}")
    try:
        members = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except (ImportError, OSError, SyntaxError) as error:
        raise ValueError(f"cannot load the {kind} {spec}: {error}") from error
    if not callable(function := members.get(name)):
        raise ValueError(f"cannot load the {kind} {spec}: {source} has no function {name}")
    if not (path := members.get("__file__")):
        return function, None
    # On Windows, git gives the same file other line ends.
    return function, source_digest(Path(path).read_bytes().replace(b"\r\n", b"\n"))


def source_digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def _description(value: Any, seen: set[int]) -> str:
    """A function's source, with the constants and the helpers of its module that it uses."""
    if isinstance(value, str | bytes | int | float | re.Pattern | None):
        return repr(value)
    if isinstance(value, tuple):
        return str([_description(each, seen) for each in value])
    if isinstance(value, partial):
        bound = json.dumps([value.args, value.keywords], default=lambda _: "", skipkeys=True)
        return _description(value.func, seen) + bound
    if not callable(value) or id(value) in seen:
        return ""  # Mutable values are left out: they may be logs or caches.
    seen.add(id(value))
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(value if hasattr(value, "__qualname__") else type(value))
    if not inspect.isfunction(value):
        return source
    codes, names = [value.__code__], set[str]()
    for code in codes:  # A comprehension has code of its own.
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    used = [value.__globals__.get(name) for name in sorted(names)]
    own = [
        each
        for each in used
        if not callable(each) or getattr(each, "__module__", None) == value.__module__
    ]
    closed = inspect.getclosurevars(value).nonlocals.values()
    return source + _description((*own, *closed, value.__defaults__), seen)
