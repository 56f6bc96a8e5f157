"""Problems that ask for a function: which of a row's tests are shown, and which grade it."""

from collections.abc import Iterable
from typing import NamedTuple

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
    tests, setup = (
        _snippets(cells[column]),
        [s for n in _SETUP_NAMES for s in _snippets(cells.get(n))],
    )
    entry_point = text_of(cells.get("entry_point"))
    if entry_point and any("def check(" in test for test in tests):
        tests.append(f"check({entry_point})")
    is_first_shown = column == "test_list" or len(tests) > 1 and "def " not in question
    shown = "\n".join(["Your code should pass this test:", *setup, *tests[:1]])
    written = cells.get(first_of(("canonical_solution", "code", "solution"), cells) or "") or ""
    whole = f"{question}\n{written}" if "canonical_solution" in cells else written
    solution = f"```python\n{text_of(whole)}\n```"
    return CodeTests(
        shown if is_first_shown and not entry_point else "", (*setup, *tests), solution
    )


def _snippets(cell: object) -> list[str]:
    listed = cell if isinstance(cell, list) else literal(text_of(cell))
    return list(filter(None, map(text_of, listed if isinstance(listed, list) else [cell])))
