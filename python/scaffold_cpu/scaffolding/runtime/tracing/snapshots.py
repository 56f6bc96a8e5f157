"""Reads a task of any class, ours or not. Nothing here may fail the request that it records."""

import json
from collections.abc import Hashable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

from scaffold_cpu.records import plain
from scaffold_cpu.text import THINK

from ...tasks.messages import as_dict
from ...tasks.task import is_open_stream

Ids = tuple[int, ...]
TOTALS = ("generated_tokens", "prefill_tokens", "cached_tokens")


def text_of(task: Any, name: str) -> str | None:
    value = getattr(task, name, None)
    return value if isinstance(value, str) else None


def ids_of(task: Any, name: str) -> Ids | None:
    try:
        return tuple(map(int, getattr(task, name)))
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None


def count_of(task: Any, name: str) -> int:
    value = getattr(task, name, 0)
    return value if isinstance(value, int) else 0


def messages_of(task: Any) -> Sequence[Any] | None:
    messages = getattr(task, "messages", None)
    return messages if isinstance(messages, list) else None


def input_of(task: Any) -> str | Ids:
    if (messages := messages_of(task)) is not None:
        return chat_text(messages)
    if tool := text_of(task, "tool_name"):
        return _call(tool, getattr(task, "args", None))
    text = None if getattr(task, "skip_tokenizer", False) else text_of(task, "input_str")
    return text or ids_of(task, "input_tokens") or text_of(task, "content") or ""


def chat_text(messages: Sequence[Any]) -> str:
    return "".join(f"[{_role(each)}]\n{said(each)}\n\n" for each in messages) + "[assistant]\n"


def said(message: Any) -> str:
    """One message's thinking, words and calls."""
    fields = _fields(message)
    thinking = text_of(message, "reasoning_content") or fields.get("reasoning_content")
    content = fields.get("content") or ""
    parts = [content if isinstance(content, str) else json.dumps(plain(content))]
    with suppress(TypeError, KeyError):
        functions = [call["function"] for call in fields.get("tool_calls") or ()]
        parts += [_call(function["name"], function["arguments"]) for function in functions]
    text = "\n".join(filter(None, parts))
    return f"{THINK.start}{thinking}{THINK.end}{text}" if thinking else text


def fingerprints(task: Any) -> list[Hashable]:
    """Equal for a task and for any copy that has its whole text, however that is divided."""
    found: list[Hashable] = []
    prompt_ids, output_ids = ids_of(task, "input_tokens"), ids_of(task, "output_tokens")
    if prompt_ids and output_ids:
        found.append(("ids", hash(prompt_ids + output_ids)))
    prompt, output = text_of(task, "input_str"), text_of(task, "output_str")
    if prompt is not None and output is not None:
        found.append(("text", hash(prompt + output)))
    return found


def logprobs_of(task: Any, ids: Ids | None) -> list[float] | list[dict[str, float]] | None:
    """Each sampled token's. A server names tokens by their text, and all of those are kept."""
    with suppress(AttributeError, TypeError, ValueError, LookupError):
        if not (rows := task.logprobs):
            return None
        if isinstance(next(iter(rows[0])), str):
            return [{str(text): float(each.logprob) for text, each in row.items()} for row in rows]
        return [float(row[token].logprob) for token, row in zip(ids or (), rows, strict=True)]
    return None


def _fields(message: Any) -> Mapping[str, Any]:
    try:
        return as_dict(message)
    except (AttributeError, TypeError, ValueError):
        return {"content": message}


def _role(message: Any) -> str:
    return str(_fields(message).get("role"))


def _call(name: str, arguments: Any) -> str:
    if not isinstance(arguments, str):
        arguments = json.dumps(plain(arguments), ensure_ascii=False)
    return f"{name}({arguments})"


class TokenCount:
    """A task's counts before it is yielded, to tell afterwards what was added."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._totals = {name: count_of(task, name) for name in TOTALS}
        self._length, self._tokens = self._output_length(), getattr(task, "output_tokens", None)
        self._was_stream = is_open_stream(task) or getattr(task, "end_flag", False)

    def added(self, total: str) -> int:
        return count_of(self._task, total) - self._totals[total]

    def received(self) -> int:
        """How many new tokens the output has."""
        tokens = getattr(self._task, "output_tokens", None)
        # A stream adds to its output and a reward model leaves it alone. Others replace it.
        kept = self._was_stream or (tokens is not None and tokens is self._tokens)
        return self._output_length() - (self._length if kept else 0)

    def generated(self) -> int:
        """With those that a cancel threw away, if the worker keeps a total."""
        has_total = count_of(self._task, "generated_tokens")
        return self.added("generated_tokens") if has_total else self.received()

    def _output_length(self) -> int:
        tokens = getattr(self._task, "output_tokens", None)
        listed = len(tokens) if isinstance(tokens, Sized) else 0
        return listed or count_of(self._task, "completion_tokens_num")
