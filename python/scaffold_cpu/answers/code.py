"""Finds the program in a reply. It is parsed here, and never run."""

import ast
import re
import symtable
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import UnionType
from typing import Any, NamedTuple

CODE_INSTRUCTION = "Write the whole function in one Python code block, with no explanation."

_SOURCE = "<model's text>"
# Python remarks on a backslash in a regular expression as it parses.
warnings.filterwarnings("ignore", module=re.escape(_SOURCE))

# Looking no further for a statement's end keeps the time linear.
_MOST_LINES = 1000
_CODE_START = re.compile(r"[ \t]*(?:def (\w+) ?\(|class \w+[(:]|import \w|from \S+ import |@\w)")
# What code may share a line with: `def ...`, ```python def ..., or MBPP's [BEGIN] def ...
_INLINE = re.compile(r"(?:`(?:python3? +)?|\[BEGIN\] *)(def [^`]+?)(?:`+|\[DONE\]|\Z) *")
_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef
_IMPORT = ast.Import | ast.ImportFrom


class Statement(NamedTuple):
    node: ast.stmt
    text: str
    unparsed: str = ""
    """The lines of a function from its first syntax error on."""


def program_in(reply: str, question: str = "") -> str | None:
    """The question's imports and helpers, and the reply's code without its examples of use."""
    # A signature that somebody pasted may have no body.
    given = statements_in(
        re.sub(r"(?m)^(def .*:)[ \t]*$(?!\s*\n[ \t]+[^\s>])", r"\1 pass", question)
    )
    stubs = [each for each in given if _is_stub(each)]
    called = set(re.findall(r"\b(\w+)[.(]", question))
    own = _written(_INLINE.sub(r"\n\1\n", reply))
    # A block that the token limit cut short must not replace a whole one.
    closed = _written(reply.rpartition("```")[0]) if reply.count("```") % 2 else []
    if _defined(closed, called) and not closed[-1].unparsed:
        own = closed
    if stubs and not _defined(stubs[-1:]) & _defined(own, called):
        own = _with_bare_body(stubs[-1].node, reply) or own
    if not (defined := _defined(own, called)):
        return None
    kept = [
        it._replace(unparsed="") for it in given if not (_is_stub(it) or _defined([it]) & defined)
    ]
    return "\n\n".join(each.text + each.unparsed for each in _needed([*kept, *own], called))


def statements_in(text: str) -> list[Statement]:
    """Those at the top level. Lines that are not Python, such as prose and fences, are skipped."""
    lines = re.sub(r"(?m)(?<=[^\s`])```\s*$", "\n```", text.replace("\r\n", "\n")).split("\n")
    found: list[Statement] = []
    start = 0
    while start < len(lines):
        line, opening = lines[start], _CODE_START.match(lines[start])
        margin = line[: len(line) - len(line.lstrip())]
        if not line.strip() or margin and not opening:
            start += 1
            continue
        own = [each.removeprefix(margin) for each in lines[start : start + _MOST_LINES]]
        end = 0
        for node in longest_parse(own):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            source = ast.unparse(node) if ";" in own[first - 1] and first == node.end_lineno else ""
            end = node.end_lineno or first
            found.append(Statement(node, source or "\n".join(own[first - 1 : end])))
        if not end and opening and opening[1]:
            found.append(Statement(parse("def f(): f")[0], own[0]))
            vars(found[-1].node)["name"], end = opening[1], 1
        if end and isinstance(found[-1].node, _FUNCTION):
            rest = re.match(
                r"(?:\n[ \t]*(?=\n))*(?:\n[ \t]+[^\s#`].*)*", "\n".join(["", *own[end:]])
            )
            if rest and rest[0].strip():
                found[-1], end = found[-1]._replace(unparsed=rest[0]), end + rest[0].count("\n")
        start += end or 1
    return found


def parse(source: str) -> list[ast.stmt]:
    return ast.parse(source, _SOURCE).body


def longest_parse(lines: list[str]) -> list[ast.stmt]:
    end = len(lines)
    while end > 0:
        try:
            return parse("\n".join(lines[:end]))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            end = min(end, getattr(error, "lineno", None) or 1) - 1
    return []


def has_node(node: ast.AST, kind: type | UnionType) -> bool:
    return any(isinstance(each, kind) for each in ast.walk(node))


def _written(text: str) -> list[Statement]:
    return [each for each in statements_in(text) if not _is_stub(each)]


def _is_stub(statement: Statement) -> bool:
    def says_nothing(line: ast.stmt) -> bool:
        is_docstring = isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
        return is_docstring or isinstance(line, ast.Pass | ast.Raise | _IMPORT)

    return isinstance(statement.node, _FUNCTION) and all(map(says_nothing, statement.node.body))


def _with_bare_body(stub: Any, reply: str) -> list[Statement]:
    """The body opens the reply or its first block, and may have lost some of its indent."""
    imports = [line for line in stub.body if isinstance(line, _IMPORT)]
    signature = ast.unparse(type(stub)(**vars(stub) | {"body": imports}))
    blocks = re.split(r"[ \t]*```.*", reply)
    readings = (
        statements_in(f"{signature}\n{body}")
        for block in blocks[:2]
        for body in (f"    {block.lstrip()}", textwrap.indent(textwrap.dedent(block), "    "))
    )
    bodies = [each for each in readings if each and has_node(each[0].node, ast.Return)]
    return max(bodies, key=lambda it: (not it[0].unparsed, len(it[0].text)), default=[])


def _names(node: ast.AST, use: type) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _defined(statements: Iterable[Statement], called: set[str] | None = None) -> set[str]:
    """Functions and classes, and other names for one that the question has `called`."""
    names: set[str] = set()
    for node, *_ in statements:
        if isinstance(node, _FUNCTION | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            targets = _names(node, ast.Store) - _names(node, ast.Load)
            names |= targets if isinstance(node.value, ast.Lambda) else targets & (called or set())
    return names


def _changed(node: ast.stmt) -> set[str]:
    """The global names that a statement sets, or whose values it may change."""
    if isinstance(node, _IMPORT):
        return {(each.asname or each.name).partition(".")[0] for each in node.names}
    if isinstance(node, _FUNCTION | ast.ClassDef):
        return {node.name}
    names = _names(node, ast.Store)
    for each in ast.walk(node):
        if isinstance(each, ast.Subscript | ast.Attribute) and isinstance(each.ctx, ast.Store):
            names |= _names(each.value, ast.Load)
        elif isinstance(each, ast.Expr) and isinstance(each.value, ast.Call):
            names |= _names(each.value.func, ast.Load)
    return names


def _globals_used(statement: Statement) -> set[str]:
    try:
        tables = [symtable.symtable(statement.text, _SOURCE, "exec")]
    except (SyntaxError, RecursionError):
        return _names(statement.node, ast.Load)
    for table in tables:
        tables += table.get_children()
    used = (each for table in tables for each in table.get_symbols() if each.is_referenced())
    return {each.get_name() for each in used if each.is_global()}


def _needed(statements: list[Statement], called: set[str]) -> Iterator[Statement]:
    """The definitions, but for tests, and whatever sets a name that they or the question use."""
    defined = _defined(statements, called)
    imported = {n for node, *_ in statements if isinstance(node, _IMPORT) for n in _changed(node)}
    setting = defaultdict(list)
    for at, (node, text, _) in enumerate(statements):
        names = _changed(node)
        if isinstance(node, _IMPORT):
            names -= defined
        elif not _defined([statements[at]], called):
            # To call a helper may be to set it up. To call what is asked for is an example.
            names -= imported | called | (_names(node, ast.Store) & defined)
        for name in () if re.match(r"if __name__\b", text) else names:
            setting[name].append(at)
    wanted = ["*", *called, *(n for n in defined if not re.match(r"(?i)main$|test|run_tests", n))]
    kept: set[int] = set()
    for name in wanted:
        for at in set(setting.pop(name, ())) - kept:
            kept.add(at)
            wanted += _globals_used(statements[at])
    imports = set()
    for statement in (statements[at] for at in sorted(kept)):
        if statement.text not in imports:
            yield statement
        if isinstance(statement.node, _IMPORT):
            imports.add(statement.text)
