"""Keeps users' and tools' text from spelling the tokens that give a chat its structure.

A template copies that text about, and may escape it. So each spelling gets a random mark inside
it before rendering. Afterwards the marks are taken out, and show what to encode as plain text.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any

from scaffold_cpu._native import RequestError

from .template import plain_messages
from .thinking import THINK
from .tokenizer import Tokenizer, encode_prompt

# Whoever writes these turns is the operator or the model, and may mean the tokens.
_TRUSTED_ROLES = ("system", "developer", "assistant")
# Added tokens that are no markup, such as runs of spaces, are words like any other.
_MARKUP = re.compile(r"[<\[].+|.+[>\]]")
_BARRED = re.compile(r"<[|｜].+[|｜]>")
_TOOL_MARKUP = re.compile(r"</?(tools?|tool_\w+|function=?)>?|\[/?(TOOL_\w+|ARGS|CALL_ID)\]")
# Templates look these keys up, so they must stay as they are.
_STRUCTURE = ("type", "function", "name", "description", "parameters", "properties", "arguments")


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    """With every special token that it needs."""
    text_spans: Sequence[tuple[int, int]] = ()
    """Where it only seems to have one."""

    def encode(self, tokenizer: Tokenizer, max_seq_len: int | None = None) -> list[int]:
        return encode_prompt(
            tokenizer, self.text, max_seq_len, add_special_tokens=False, text_spans=self.text_spans
        )


def new_mark() -> str:
    """To find a place again after rendering. Digits come through any escape or change of case."""
    return str(10**24 + secrets.randbelow(10**24))


class Guard:
    """For one rendering of `template`. With `allow_special_tokens`, it changes nothing."""

    def __init__(self, tokenizer: Tokenizer, template: str, *, allow_special_tokens: bool) -> None:
        if not isinstance(allow_special_tokens, bool):
            raise RequestError("allow_special_tokens must be True or False")
        self._is_off = allow_special_tokens
        self._tokens, self._starts = _control_tokens(tokenizer._added_tokens, template)
        self._mark = new_mark()

    def messages(self, messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        guarded = plain_messages(messages)
        for message in guarded:
            # A call's arguments often quote a user or a tool.
            keys = {"tool_calls"} if message["role"] in _TRUSTED_ROLES else message.keys()
            message |= {key: self.data(message[key]) for key in keys & message.keys()}
        return guarded

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Keywords of `apply_chat_template`."""
        return {k: self.data(v) if k in ("tools", "documents") else v for k, v in options.items()}

    def data(self, value: Any) -> Any:
        try:
            return value if self._is_off else self._marked(value)
        except RecursionError:
            raise RequestError("a message or a tool is nested too deeply") from None

    def prompt(self, rendered: str) -> ChatPrompt:
        pieces = rendered.split(self._mark)
        ends = accumulate(map(len, pieces[:-1]))
        return ChatPrompt("".join(pieces), [(end - 1, end) for end in ends if end])

    def explain(self, error: RequestError) -> RequestError:
        """A template's complaint, which may quote a message, without the marks."""
        return RequestError(str(error).replace(self._mark, ""))

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._starts.sub(lambda first: first[0] + self._mark, value)
        if isinstance(value, Mapping):
            return {self._marked_key(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._marked(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return value

    def _marked_key(self, key: Any) -> Any:
        # Some templates make a tag of each key in a schema.
        is_tag = key not in _STRUCTURE and not self._tokens.isdisjoint((f"<{key}>", f"</{key}>"))
        return f"{key}{self._mark}" if is_tag else self._marked(key)


@lru_cache(maxsize=32)
def _control_tokens(
    added: frozenset[tuple[str, bool]], template: str
) -> tuple[frozenset[str], re.Pattern[str]]:
    """Their spellings, and a pattern that matches the first character of each."""
    # These markers are looked for in the text, whether or not they are tokens.
    tokens = set(THINK.tokens)
    for token, is_special in added:
        is_used = token in template or _BARRED.fullmatch(token) or _TOOL_MARKUP.fullmatch(token)
        if token.strip() and (is_special or (is_used and _MARKUP.fullmatch(token))):
            tokens.add(token)
    starts = (f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(tokens))
    return frozenset(tokens), re.compile("|".join(starts))


def _any_of(texts: Collection[str]) -> str:
    """As a tree, since `re` tries alternatives one by one, and there may be thousands."""
    if len(texts) == 1 or "" in texts:
        return re.escape(min(texts))
    return f"(?:{'|'.join(re.escape(first) + _any_of(rests) for first, rests in _by_first(texts))})"


def _by_first(texts: Iterable[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(sorted(texts), key=lambda text: text[0])
    return [(first, [text[1:] for text in group]) for first, group in groups]
