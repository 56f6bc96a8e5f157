"""Where a model's thinking begins and ends. Whatever needs to know asks here."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from scaffold_cpu._native import RequestError
from scaffold_cpu.records import SamplingParams

from .tokenizer import Tokenizer


class Markers(NamedTuple):
    """How a family of models sets its thinking apart."""

    start: str
    end: str
    closing: str
    """How a model ends its thinking by itself, and so how we end it for the model."""
    tokens: tuple[str, ...]
    """The parts of these that may be special tokens."""
    reply_start: str = ""
    """What a reply begins with, whether or not there was any thinking."""
    header_end: str | None = None
    """If the model writes a row of messages, what ends the header of each."""


THINK = Markers("<think>", "</think>", "\n</think>\n\n", ("<think>", "</think>"))
GEMMA = Markers("<|channel>thought", "<channel|>", "\n<channel|>", ("<|channel>", "<channel|>"))
HARMONY = Markers(
    start="<|channel|>analysis<|message|>",
    end="<|end|><|start|>assistant",
    closing="<|end|><|start|>assistant<|channel|>final<|message|>",
    tokens=("<|channel|>", "<|message|>", "<|end|>", "<|start|>"),
    reply_start="<|channel|>final<|message|>",
    header_end="<|message|>",
)
_ALL_MARKERS = (THINK, GEMMA, HARMONY)

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# The control tokens with which templates end a turn or begin the next.
_TURN_MARK = re.compile(r"<[|｜][^<>\s]{1,40}>|<(?:start|end)_of_turn>|\[/INST\]|</s>")
_ENDING_TOKENS = 32


class Split(NamedTuple):
    """A sample's text, divided into its thinking and its reply."""

    text: str
    reply_start: int = 0
    unfinished: bool = False
    """The text ends inside the thinking, so there is no reply."""

    @property
    def reply(self) -> str:
        return self.text[self.reply_start :]

    @property
    def thinking(self) -> str:
        """Without its markers."""
        text = self.text[: self.reply_start].strip()
        if text.startswith(HARMONY.tokens[0]) or HARMONY.end in text:
            thoughts = (body for header, _, body in _messages(text) if "analysis" in header)
            return "\n\n".join(map(str.strip, thoughts))
        for markers in _ALL_MARKERS:
            text = text.removeprefix(markers.start).removesuffix(markers.end)
        return text.strip()

    def __reduce__(self) -> tuple[Any, ...]:
        # As a plain tuple, so that the pickle of a task names no private class.
        return tuple, (tuple(self),)


class ThinkingRule(NamedTuple):
    """How the engine is to follow a request's thinking. Its `Thinking` explains the fields."""

    start: str
    end: str
    header_end: str | None
    open: bool
    keeps_markers: bool
    closings: list[list[int]]


def markers_of(tokenizer: Tokenizer) -> Markers:
    def has(markers: Markers) -> bool:
        return all(tokenizer.token_to_id(token) is not None for token in markers.tokens)

    return next(filter(has, _ALL_MARKERS), THINK)


def split_thinking(text: str, began: bool | None = None) -> Split:
    """Divide a text of which the engine has not said: a server's, or one that a controller made.

    `began` says whether its prompt left the thinking open, if that is known.
    """
    opening = text.lstrip()
    if opening.startswith(HARMONY.tokens[0]) or began is not False and HARMONY.end in text:
        # The last message is the reply, unless it is more thinking or only part of a header.
        header, has_body, body = _messages(opening)[-1]
        if not has_body or "analysis" in header:
            return Split(text, len(text), True)
        # A call's tool is named only in its header.
        reply = header + has_body + body if "to=" in header else body.lstrip()
        return Split(text, len(text) - len(reply))
    markers = next((each for each in _ALL_MARKERS if opening.startswith(each.start)), None)
    if markers is None:
        markers = next((each for each in _ALL_MARKERS if each.end in text), THINK)
        before, found, _ = text.partition(markers.end)
        if not (found and markers.start not in before if began is None else began):
            return Split(text)
    _, closed, reply = text.partition(markers.end)
    return Split(text, len(text) - len(reply.lstrip()), not closed)


def _messages(text: str) -> list[tuple[str, str, str]]:
    """Harmony's, each as (header, the header's end, body). The prompt may have the first header."""
    text = text if text.startswith(HARMONY.tokens[0]) else HARMONY.start + text
    return [message.partition(HARMONY.header_end or "") for message in text.split(HARMONY.end)]


def open_markers(prompt: str) -> Markers | None:
    """Those of the thinking that a prompt leaves open: by its template, a prefill or a step."""
    for markers in _ALL_MARKERS:
        before, found, after = prompt.rpartition(markers.start)
        if found and markers.end not in after and not _TURN_MARK.search(after):
            # `<think>` in the middle of a line is a mention, not a marker.
            opens_line = before.rstrip(" ")[-1:] in ("", "\n", ">", "]", ":")
            if opens_line or not after.strip() or markers is not THINK:
                return markers
    return None


def ends_in_thinking(prompt: str) -> bool:
    return open_markers(prompt) is not None


def may_think(template: str, prompt: str) -> bool:
    """Whether to expect thinking in the reply to `prompt`, which `template` wrote."""
    lasts = (markers.reply_start or markers.end for markers in _ALL_MARKERS)
    is_ahead = any(last in template and not prompt.rstrip().endswith(last) for last in lasts)
    return is_ahead or ends_in_thinking(prompt)


def without_special_tokens(tokenizer: Tokenizer, token_ids: Sequence[int]) -> list[int]:
    """Those that a task's text shows. The markers are among them, even where they are special."""
    markers = set(map(tokenizer.token_to_id, markers_of(tokenizer).tokens))
    return [token for token in token_ids if token in markers or not tokenizer.is_special(token)]


def thinking_variables(effort: str | None) -> dict[str, Any]:
    """OpenAI's `reasoning_effort`, as the variables that templates read."""
    if effort is None:
        return {}
    if effort not in EFFORTS:
        raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
    if effort == "none":
        # No template knows this effort, and some refuse one that they do not know.
        return {"enable_thinking": False, "thinking": False}
    return {"enable_thinking": True, "thinking": True, "reasoning_effort": effort}


def thinking_rule(
    tokenizer: Tokenizer, token_ids: Sequence[int], params: SamplingParams, max_seq_len: int
) -> ThinkingRule:
    markers, has_budget = markers_of(tokenizer), params.max_thinking_tokens is not None
    closings = (markers.closing, markers.end) if has_budget else ()
    return ThinkingRule(
        markers.start,
        markers.end,
        markers.header_end,
        open=_ids_end_in_thinking(tokenizer, token_ids, markers, max_seq_len),
        keeps_markers=has_budget or params.stop_in_thinking is not None,
        closings=[tokenizer.encode(text, add_special_tokens=False) for text in closings],
    )


def _ids_end_in_thinking(
    tokenizer: Tokenizer, token_ids: Sequence[int], markers: Markers, max_seq_len: int
) -> bool:
    try:
        opening = tokenizer.token_to_id(markers.tokens[0])
        # A user's text may spell the marker, but not with its token.
        if len(token_ids) > max_seq_len or opening is not None and opening not in token_ids:
            return False
        # The end of a prompt nearly always decides, and a search sends many long ones.
        ending = tokenizer.decode(token_ids[-_ENDING_TOKENS:])
        # A mark at the very front may be the rest of a start marker.
        is_decided = markers.end in ending or _TURN_MARK.search(ending, len(markers.start))
        return ends_in_thinking(ending if is_decided else tokenizer.decode(token_ids))
    except (TypeError, ValueError, OverflowError):
        return False  # The prompt is malformed, and the request's own check will say how.
