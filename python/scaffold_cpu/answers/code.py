"""Finds the program in a reply. It is parsed here, and never run."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterable
from typing import NamedTuple

CODE_INSTRUCTION = "Write the whole function in one Python code block, with no explanation."

_SOURCE = "<model's text>"
# Python remarks on a backslash in a regular expression as it parses.
warnings.filterwarnings("ignore", module=re.escape(_SOURCE))

_FENCED = re.compile(r"(?ms)```(?:[\w+]*[ \t]*\n|(?:python3?|py)[ \t]+)(.*?)(```|\Z)")
_CODE_START = re.compile(r"(?m)^[ \t]*(?:def \w+\(|class \w+[(:]|import \w|from \S+ import |@\w)")
_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef
_DEFINITION = _FUNCTION | ast.ClassDef
_IMPORT = ast.Import | ast.ImportFrom


class _Statement(NamedTuple):
    node: ast.stmt
    text: str


def program_in(reply: str, question: str = "") -> str | None:
    """The question's imports and helpers, and the reply's code without its examples of use."""
    given = _given_code(question)
    first, *others = _blocks(reply)
    own = _written([first, *others])
    stubs = [each for each in given if _is_stub(each.node)]
    if stubs and not _defined(stubs[-1:]) & _defined(own):
        # A bare body, which may have lost the indent of its first line or of all.
        bodies = ("    " + first.lstrip(), textwrap.indent(textwrap.dedent(first), "    "))
        whole = (_statements(f"{stubs[-1].text}\n{body}") for body in bodies)
        longest = max(whole, key=lambda found: len(found[0].text) if found else 0)
        if longest and has_node(longest[0].node, ast.Return):
            own = [*longest, *_written(others)]
    if not _defined(own):
        return None
    replaced = _defined(own)
    kept = [each for each in given if not _is_stub(each.node) and not _defined([each]) & replaced]
    return "\n\n".join(dict.fromkeys(each.text for each in _needed([*kept, *own], question)))


def _written(blocks: list[str]) -> list[_Statement]:
    return [each for block in blocks for each in _statements(block) if not _is_stub(each.node)]


def _blocks(text: str) -> list[str]:
    if _continues_a_block(text):
        text = "```\n" + text
    fenced = _FENCED.findall(text)
    # A block that the token limit cut short must not replace a whole one.
    closed = [code for code, end in fenced if end]
    blocks = closed if any(map(_CODE_START.search, closed)) else [code for code, _ in fenced]
    return blocks or [text]


def _continues_a_block(text: str) -> bool:
    """Whether its first fence closes a block that the prompt opened."""
    before, fence, after = text.partition("```")
    is_code = before.lstrip("\n").startswith((" ", "\t")) or _CODE_START.match(before.strip())
    return bool(fence and is_code and not after.partition("\n")[0].strip())


def _given_code(question: str) -> list[_Statement]:
    # A signature that somebody pasted may have no body.
    whole = re.sub(r"(?m)^(def .*:)[ \t]*$(?!\s*\n[ \t]+[^\s>])", r"\1\n    pass", question)
    return [each for block in _blocks(whole) for each in _statements(block)]


def _statements(block: str) -> list[_Statement]:
    """Those at the top level. Lines that are not Python, such as prose, are passed over."""
    lines, found = textwrap.dedent(block).replace("\r\n", "\n").split("\n"), []
    start = 0
    while start < len(lines):
        indent = len(lines[start]) - len(lines[start].lstrip())
        own = [line.removeprefix(lines[start][:indent]) for line in lines[start:]]
        nodes = longest_parse(own) if not indent or _CODE_START.match(lines[start]) else []
        for node in nodes:
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.append(_Statement(node, "\n".join(own[first - 1 : node.end_lineno])))
        start += (nodes[-1].end_lineno or 1) if nodes else 1
    return found


def longest_parse(lines: list[str]) -> list[ast.stmt]:
    end = len(lines)
    while end > 0:
        try:
            nodes = ast.parse("\n".join(lines[:end]), _SOURCE).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            end = min(end, getattr(error, "lineno", None) or 1) - 1
        else:
            return nodes
    return []


def _is_stub(node: ast.stmt) -> bool:
    def says_nothing(line: ast.stmt) -> bool:
        is_docstring = isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
        return is_docstring or isinstance(line, ast.Pass)

    return isinstance(node, _FUNCTION) and all(map(says_nothing, node.body))


def has_node(node: ast.AST, kind: type) -> bool:
    return any(isinstance(each, kind) for each in ast.walk(node))


def _names(node: ast.AST, use: type) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _defined(statements: Iterable[_Statement]) -> set[str]:
    names: set[str] = set()
    for node, _ in statements:
        if isinstance(node, _DEFINITION):
            names.add(node.name)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda):
            names |= _names(node.targets[0], ast.Store)
    return names


def _changed(node: ast.stmt) -> set[str]:
    """The global names that a statement sets, or whose values it may change."""
    if isinstance(node, _IMPORT):
        return {(each.asname or each.name).partition(".")[0] for each in node.names}
    names = _names(node, ast.Store)
    for each in ast.walk(node):
        if isinstance(each, ast.Subscript | ast.Attribute) and isinstance(each.ctx, ast.Store):
            names |= _names(each.value, ast.Load)
        elif isinstance(each, ast.Expr) and isinstance(each.value, ast.Call):
            is_method = isinstance(each.value.func, ast.Attribute)
            names |= _names(each.value.func, ast.Load) if is_method else set()
    return names


def _globals_read(node: ast.stmt) -> set[str]:
    if not isinstance(node, _DEFINITION):
        return _names(node, ast.Load)
    inner = list(ast.walk(node))
    local = _names(node, ast.Store) | {each.arg for each in inner if isinstance(each, ast.arg)}
    declared = {name for each in inner if isinstance(each, ast.Global) for name in each.names}
    return _names(node, ast.Load) - local | declared


def _needed(statements: list[_Statement], question: str) -> list[_Statement]:
    """The definitions, and whatever sets a name that they or the question's tests read."""
    kept = {at for at, each in enumerate(statements) if _defined([each])}
    imported = {n for node, _ in statements if isinstance(node, _IMPORT) for n in _changed(node)}
    read = {"*", *re.findall(r"\b(\w+)[.(]", question)} & (imported | {"*"})
    while True:
        read = read.union(*(_globals_read(statements[at].node) for at in kept))
        wanted = {
            at
            for at, (node, _) in enumerate(statements)
            if _changed(node) & (read if isinstance(node, _IMPORT) else read - imported)
        }
        if wanted <= kept:
            return [statements[at] for at in sorted(kept)]
        kept |= wanted
