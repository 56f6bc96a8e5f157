"""Runs a program and its tests in Monty: another process, with no files, network or environment."""

import builtins
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache, reduce
from importlib.util import find_spec
from typing import Any, NamedTuple

PASSED, FAILED, TIMED_OUT, UNSUPPORTED = "passed", "failed", "timed out", "unsupported"
SECONDS = 3.0
_MEMORY_BYTES = 256 << 20
_OUTPUT_BYTES = 1 << 20
_SHOWN_CHARACTERS = 300
# A program that reads the clock or draws random numbers still repeats.
_POLICY: Any = {"datetime": datetime(2026, 1, 1), "sleep": "zero", "random_start": {"seed": 0}}
_MISSING = re.compile(r"(?:'([\w.]+)'(?: object)? has no attribute|name) '(\w+)'")
# Monty makes a list of a generator expression: `next` cannot take one, nor `any` stop early in it.
_LACKING = re.compile(r"(?i)\bmonty\b|not supported in this|not yet|'list' .* iterator")
_STOPS_EARLY = re.compile(r"\b(any|all|next)\(.* for ")
_SPECIAL_METHOD = re.compile(r"def __(?!init)\w+__")


class Outcome(NamedTuple):
    status: str
    detail: str
    """The error. For a snippet that passed, its value if that is a string."""


def require_monty() -> None:
    if find_spec("pydantic_monty") is None:
        raise ImportError(
            "running code needs Monty, which is in the code extra, on Python 3.11 or later: "
            'pip install ".[code]"'
        )
    # Monty finds its binary by these, which two threads must not be the first to ask for.
    sysconfig.get_config_vars()


@lru_cache(maxsize=1024)
def run_program(
    program: str, snippets: tuple[str, ...], seconds: float = SECONDS
) -> tuple[Outcome, ...]:
    """The outcome of each snippet, run after the program. Each has `seconds` to run.

    If the program itself fails, or a limit is reached, that is the outcome of all that are left.
    """
    require_monty()
    outcomes = list(_run(program, snippets, seconds))
    return (*outcomes, *outcomes[-1:] * (len(snippets) - len(outcomes)))


def _run(program: str, snippets: Sequence[str], seconds: float) -> Iterator[Outcome]:
    from pydantic_monty import CollectString, Monty, MontyError

    limits: Any = {"max_feed_duration_secs": seconds, "max_memory": _MEMORY_BYTES}
    printed = CollectString(_OUTPUT_BYTES)
    # Only Linux has a clock that other work on the machine does not move.
    clock: Any = "cpu" if sys.platform == "linux" else "wall"
    with (
        Monty(max_processes=1, request_timeout=20 * SECONDS, execution_clock=clock) as pool,
        pool.checkout(limits=limits, os_policy=_POLICY) as session,
    ):
        for number, snippet in enumerate([program, *snippets]):
            try:
                value = session.feed_run(snippet, print_callback=printed)
            except MontyError as error:
                yield _failure(error, number, program)
                # A limit stops Monty in the middle of an operation, which leaves its heap unsound.
                if not number or not _is_survivable(error):
                    return
            else:
                if number:
                    yield Outcome(PASSED, value if isinstance(value, str) else "")


def _is_survivable(error: Any) -> bool:
    is_limit = isinstance(error.exception(), TimeoutError | MemoryError)
    return hasattr(error, "traceback") and not is_limit


def _failure(error: Any, number: int, program: str) -> Outcome:
    cause = error.exception()
    if isinstance(cause, TimeoutError) or getattr(error, "timed_out", False):
        return Outcome(TIMED_OUT, "the program ran out of time")
    frames = error.traceback() if hasattr(error, "traceback") else []
    # The line of the test says more than that of the program.
    lines = [it.source_line for it in frames if not number or it.filename != "<python-input-0>"]
    parts = [(lines[-1] or "").strip() if lines else "", f"{type(cause).__name__}: {cause}"]
    detail = "\n".join(part[:_SHOWN_CHARACTERS] for part in parts if part)
    is_eager = isinstance(cause, LookupError | MemoryError) and any(
        _STOPS_EARLY.search(each.source_line or "") for each in frames
    )
    is_special = isinstance(cause, TypeError) and _SPECIAL_METHOD.search(program)
    return Outcome(
        UNSUPPORTED if is_eager or is_special or _is_beyond_monty(cause) else FAILED, detail
    )


def _is_beyond_monty(cause: BaseException) -> bool:
    """Whether the error says that Monty lacks what Python has."""
    if isinstance(cause, ModuleNotFoundError | PermissionError):
        return True
    if found := re.match(r"cannot import name '(\w+)' from '(\w+)'", str(cause)):
        cause = AttributeError(f"'{found[2]}' has no attribute '{found[1]}'")
    if isinstance(cause, AttributeError | NameError) and (found := _MISSING.search(str(cause))):
        # Only what is loaded here already is looked at, since the message is the program's.
        first, *rest = (found[1] or "builtins").split(".")
        types = {**vars(sys.modules["collections"]), **vars(builtins)}
        owner = sys.modules.get(first) if first in sys.stdlib_module_names else types.get(first)
        return found[2] in dir(reduce(lambda it, name: getattr(it, name, None), rest, owner))
    return bool(_LACKING.search(str(cause)))


def first_failure(outcomes: Iterable[Outcome]) -> Outcome | None:
    """A program that is plainly wrong is so whatever else it needs."""
    failures = (each for each in outcomes if each.status != PASSED)
    return min(failures, key=lambda each: each.status == UNSUPPORTED, default=None)


def run_tests(program: str | None, tests: tuple[str, ...]) -> tuple[Outcome, ...]:
    if program is None:
        return (Outcome(FAILED, "the reply holds no function"),) * len(tests)
    return run_program(program, tests)
