"""Writes grammars in llguidance's dialect of Lark."""

import re
from collections.abc import Mapping
from typing import Any

from scaffold_cpu._native import compact_json_schema, lark_literal
from scaffold_cpu.records import lenient, schema_text

ANY_TEXT, SOME_TEXT = "/(?s:.*)/", "/(?s:.+)/"


class Lark:
    """Each method returns an expression, and notes the rules that it refers to."""

    def __init__(self, special_markers: Mapping[str, int]) -> None:
        self._special_markers = special_markers
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def lexeme(self, expression: str) -> str:
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def json(self, schema: Mapping[str, Any], *, exact: bool = True) -> str:
        """Unless it is to be `exact`, keywords that cannot be enforced are passed over."""
        if not exact:
            schema = lenient(schema)
        # The engine bounds the whitespace of a schema, but not of one inside a grammar.
        return self.rule(f"%json {compact_json_schema(schema_text(schema))}")

    def marker(self, marker: str) -> str:
        """A fixed text, which may have special tokens in it."""
        ids = self._special_markers
        return " ".join(
            f"<[{ids[p]}]>" if p in ids else lark_literal(p) for p in self._parts(marker)
        )

    def text_through(self, marker: str, among: str = ANY_TEXT) -> str:
        """Any text, up to and including the first `marker`."""
        if (first := self._parts(marker)[0]) in self._special_markers:
            return f"{self.text_without(first, f'{among} & {SOME_TEXT}')}? {self.marker(marker)}"
        return self.rule(f"{among} {lark_literal(marker)}", "[lazy]")

    def quoted(self, quote: str, among: str, *, may_be_empty: bool) -> str:
        """A text between two of `quote`, with no escapes."""
        if quote in self._special_markers:
            text = self.text_without(quote, f"({among}) & {SOME_TEXT}") + "?" * may_be_empty
            return f"{self.marker(quote)} {text} {self.marker(quote)}"
        text, mark = self.text_without(quote, f"({among})"), lark_literal(quote)
        return self.lexeme(f"{mark} {text} {mark}")

    def text_without(self, marker: str, among: str) -> str:
        return self.lexeme(f"{among} & ~({ANY_TEXT} {lark_literal(marker)} {ANY_TEXT})")

    def _parts(self, marker: str) -> list[str]:
        special = "|".join(map(re.escape, self._special_markers))
        return list(filter(None, re.split(f"({special})", marker))) if special else [marker]


def regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n"}
    escaped = re.sub(r"\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), pattern)
    return f"/(?:{escaped})/"


def any_of(options: list[str]) -> str:
    """An empty one stands for nothing written."""
    written = " | ".join(filter(None, options))
    return written and f"({written}){'' if all(options) else '?'}"
