"""The tests that a question shows, and further inputs like theirs."""

import ast
import builtins
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from .code import has_node, longest_parse

_GIVES = re.compile(r"\s*#?\s*(?:=*>|->|==?|➞|→|(?:should |would )?returns?:?|gives|is)\s*")
_INPUT_AND_OUTPUT = re.compile(r"Input:\s*(.+?),?\s*Output:\s*")
_MOST_VARIANTS = 12


class Examples(NamedTuple):
    tests: tuple[str, ...]
    calls: tuple[str, ...]
    """Inputs like those of the tests, for which the question gives no result."""


@lru_cache(maxsize=256)
def examples_in(question: str) -> Examples:
    """Assertions, doctests, and calls with their results, such as `f(2) => 4`."""
    names = re.findall(r"(?m)^\s*def (\w+)\(", question)
    if names:
        question = _INPUT_AND_OUTPUT.sub(rf"{names[-1]}(\1) == ", question)
    tests, setup = [], ""
    for found in re.finditer(r"(?m)(^[ \t]*>>> |(?=\bassert\b))([^`\n]+)", question):
        line, rest = found[2].strip(), question[found.end() :]
        node = next(iter(longest_parse([line])), None)
        if isinstance(node, ast.Assert):
            tests.append(setup + ast.unparse(node))
        elif isinstance(node, ast.Expr):
            if result := _literal(rest.lstrip()):
                tests.append(f"{setup}assert {_operand(node.value)} == {result}")
            elif isinstance(node.value, ast.Compare):
                tests.append(f"{setup}assert {ast.unparse(node)}")
        elif node is not None:
            setup += line + "\n"
    names += [name for test in tests for name in re.findall(r"(?<![\w.])(\w+)\(", test)]
    calls: list[ast.Call] = []
    for name in dict.fromkeys(name for name in names if not hasattr(builtins, name)):
        for call, rest in _calls_of(name, question):
            calls.append(call)
            is_known = any(ast.unparse(call) in test for test in tests)
            if (
                not is_known
                and (gives := _GIVES.match(rest))
                and (result := _literal(rest[gives.end() :]))
            ):
                tests.append(f"assert {ast.unparse(call)} == {result}")
    variants = dict.fromkeys(each for call in calls for each in _variants(call))
    return Examples(tuple(tests), tuple(variants)[:_MOST_VARIANTS])


def _operand(node: ast.expr) -> str:
    return ast.unparse(node) if isinstance(node, ast.Call) else f"({ast.unparse(node)})"


def _calls_of(name: str, text: str) -> Iterator[tuple[ast.Call, str]]:
    """Those whose arguments are literals, each with the text after it."""
    for start in re.finditer(rf"(?<![\w.]){name}\(", text):
        rest = text[start.start() : start.end() + 500]
        for end in (each.end() for each in re.finditer(r"\)", rest)):
            match longest_parse([rest[:end]]):
                case [ast.Expr(ast.Call() as call)]:
                    if not any(has_node(each, ast.Name) for each in (*call.args, *call.keywords)):
                        yield call, text[start.start() + end :]
                    break


def _literal(text: str) -> str | None:
    """The value that a line begins with, if only a remark follows."""
    line = re.sub(r"^(true|false)\b", lambda word: word[0].title(), text.partition("\n")[0])
    line = re.sub(r"""(?<=\S)\s*("{3}|'{3})\s*$""", "", line)
    ends = [each.start() for each in re.finditer(r"\s*$|[.,;]?\s+(?=[(#A-Za-z])|\.$", line)]
    for end in reversed(ends):
        match longest_parse([line[:end]]):
            case [ast.Expr(value)] if not has_node(value, ast.Name):
                return _operand(value) if isinstance(value, ast.Compare) else ast.unparse(value)
    return None


def _variants(call: ast.Call) -> Iterator[str]:
    """The call, and the same with one argument changed a little."""
    yield ast.unparse(call)
    for at, node in enumerate(call.args):
        text = ast.unparse(node)
        if isinstance(node, ast.List | ast.Tuple) or text[0] in "'\"":
            changed = [f"{text}[::-1]", f"{text}[1:]"]
        else:
            changed = [f"{text} + 1", f"{text} + 4"] if text.lstrip("-").isdecimal() else []
        for each in changed:
            args = [*call.args[:at], ast.Name(each), *call.args[at + 1 :]]
            yield ast.unparse(ast.Call(call.func, args, call.keywords))
