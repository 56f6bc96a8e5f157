"""Tests as people write them, in a question or a file, as statements that can be run."""

import ast
import builtins
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from .code import has_node, longest_parse, parse

_GIVES = re.compile(r"`?\s*#?\s*(?:=*>|->|==?|➞|→|(?:should |would )?returns?:?|gives|is)\s*`?")
_INPUT_AND_OUTPUT = re.compile(r"Input:\s*(.+?),?\s*Output:\s*")
# A doctest's line, an assertion, or an assignment that one may need.
_STATEMENT = re.compile(r"(?m)(^[ \t]*>>> |(?=\bassert\b)|^(?=\w+ = ))(.+?)`*\.?$")
_MOST_VARIANTS = 12
_MOST_CHARACTERS = 2000


class Examples(NamedTuple):
    tests: tuple[str, ...]
    calls: tuple[str, ...]
    """Inputs like those of the tests, for which the question gives no result."""


@lru_cache(maxsize=256)
def examples_in(question: str) -> Examples:
    """Assertions, doctests, and calls with their results, such as `f(2) => 4`."""
    names = re.findall(r"(?m)^\s*def (\w+)\((?!self\b)", question)
    if names:
        question = _INPUT_AND_OUTPUT.sub(rf"{names[-1]}(\1) == ", question)
    tests, setup = [], ""
    for found in _STATEMENT.finditer(question):
        node, is_doctest = next(iter(longest_parse([found[2].strip()])), None), bool(found[1])
        result = is_doctest and _literal(question[found.end() :][:_MOST_CHARACTERS].lstrip())
        match node:
            case ast.Assert(test) | ast.Expr(ast.Compare() as test) if not result:
                tests += [f"{setup}assert {ast.unparse(test)}"] * has_node(test, ast.Call)
            case ast.Expr(ast.Call(ast.Name("print"), [value])) if result:
                tests.append(f"{setup}assert str({ast.unparse(value)}) == str({result})")
            case ast.Expr(value) if result:
                tests.append(f"{setup}assert {_operand(value)} == {result}")
            case ast.stmt() if is_doctest or not has_node(getattr(node, "value", node), ast.Name):
                setup += ast.unparse(node) + "\n"
    calls: list[ast.Call] = []
    known = "\n".join(tests)
    for name in dict.fromkeys(names or re.findall(r"(?<![\w.])([^\W\d]\w*)\(", question)):
        for call, rest in () if hasattr(builtins, name) else _calls_of(name, question):
            calls.append(call)
            gives = ast.unparse(call) not in known and _GIVES.match(rest)
            if gives and (result := _literal(rest[gives.end() :])):
                tests.append(f"assert {ast.unparse(call)} == {result}")
    variants = dict.fromkeys(each for call in calls for each in _variants(call))
    return Examples(tuple(dict.fromkeys(tests)), tuple(variants)[:_MOST_VARIANTS])


def _operand(node: ast.expr) -> str:
    return ast.unparse(node) if isinstance(node, ast.Call) else f"({ast.unparse(node)})"


def _calls_of(name: str, text: str) -> Iterator[tuple[ast.Call, str]]:
    """Those whose arguments are literals, each with the text after it."""
    for start in re.finditer(rf"(?<![\w.]){name}\(", text):
        rest = text[start.start() : start.end() + _MOST_CHARACTERS]
        for end in (each.end() for each in re.finditer(r"\)", rest)):
            match longest_parse([rest[:end]]):
                case [ast.Expr(ast.Call() as call)]:
                    if not any(has_node(each, ast.Name) for each in (*call.args, *call.keywords)):
                        yield call, rest[end:]
                    break


def _literal(text: str) -> str | None:
    """The value that a line begins with, if only a remark follows."""
    line = re.sub(r"^(true|false)\b", lambda word: word[0].title(), text.partition("\n")[0])
    line = re.sub(r"""(?<=\S)\s*("{3}|'{3})\s*$""", "", line)
    ends = [each.start() for each in re.finditer(r"\s*$|[.,;]?\s+(?=[(#A-Za-z])|\.$|`", line)]
    for end in reversed(ends):
        match longest_parse([line[:end]]):
            case [ast.Expr(value)] if not (has_node(value, ast.Name) or has_node(value, ast.Not)):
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


def as_tests(snippets: Iterable[str], function: str) -> list[str]:
    """Their statements, in a form that runs: a comparison is asserted, and a test is called.

    `function` is what a `check` is to be given. Raises `ValueError` if nothing would be checked.
    """
    tests, uncalled, is_checked = [], {}, False
    for snippet in snippets:
        try:
            nodes = parse(snippet)
        except SyntaxError as error:
            raise ValueError(f"the test {snippet!r:.60} is not Python: {error.msg}") from None
        for node in nodes:
            text = ast.get_source_segment(snippet, node) or ""
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):
                text = f"assert {text}"
            if isinstance(node, ast.FunctionDef) and re.match("check$|test", node.name):
                uncalled[node.name] = function if node.args.args else ""
            elif isinstance(node, ast.Expr):
                uncalled.pop(text.partition("(")[0], None)
            is_checked |= text.startswith("assert") or has_node(node, ast.Assert | ast.Raise)
            tests.append(ast.unparse(node) if getattr(node, "decorator_list", None) else text)
    if not is_checked:
        raise ValueError("the tests assert nothing")
    return tests + [f"{name}({argument})" for name, argument in uncalled.items()]
