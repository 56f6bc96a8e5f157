"""Problems that ask for a function: which of a row's tests are shown, and which grade it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from scaffold_cpu.answers import as_tests

from .columns import Cells, first_of, literal, text_of

TEST_NAMES = ("test_list", "tests", "test")
_SETUP_NAMES = ("test_imports", "test_setup_code")


class CodeTests(NamedTuple):
    shown: str
    """What is added to the question. Nothing else says what the function is to be called."""
    all: tuple[str, ...]
    solution: str
    """As a shot gives it."""


def is_published_code(names: Iterable[str]) -> bool:
    """Whether these are the columns of HumanEval, of MBPP or of a set that follows them."""
    present = set(names)
    return "test_list" in present or {"test", "entry_point"} <= present


def tests_in(cells: Cells, column: str, question: str) -> CodeTests:
    signatures = re.findall(r"(?m)^def (\w+)\(", question)
    function = text_of(cells.get("entry_point")) or "".join(signatures[-1:])
    snippets = (each for name in (*_SETUP_NAMES, column) for each in _snippets(cells.get(name)))
    tests = as_tests(snippets, function)
    first = next((at for at, test in enumerate(tests) if test.startswith("assert")), None)
    shown = f"Name the function {function}." if function and function not in question else ""
    if first is not None and (column == "test_list" or not function):
        # Another function may hold tests of its own.
        before = (test for test in tests[:first] if "assert" not in test)
        shown = "\n".join(["Your code should pass this test:", *before, tests[first]])
    written = cells.get(first_of(("canonical_solution", "code", "solution"), cells) or "") or ""
    whole = f"{question}\n{written}" if "canonical_solution" in cells else written
    return CodeTests(shown, tuple(tests), f"```python\n{text_of(whole)}\n```")


def _snippets(cell: object) -> list[str]:
    listed = cell if isinstance(cell, list) else literal(text_of(cell))
    return list(filter(None, map(text_of, listed if isinstance(listed, list) else [cell])))
