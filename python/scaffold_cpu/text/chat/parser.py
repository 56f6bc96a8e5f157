"""Splits a reply into reasoning, content and tool calls, as it arrives."""

import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum

from scaffold_cpu.records import FunctionCall, ToolCall

from ..thinking import THINK, Markers, ends_in_thinking, may_think
from ..tokenizer import Tokenizer
from .formats.base import CallFormat, from_json
from .reader import Mismatch, Reader, Reading, begun_length
from .tools import ToolUse

_WORD = re.compile(r"\w*")


class ThinkingState(Enum):
    UNEXPECTED = "the template knows no reasoning, or has closed it"
    POSSIBLE = "the model may open its reply with reasoning"
    STARTED = "the prompt ends inside the reasoning"


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    thinking: ThinkingState
    calls: CallFormat
    use: ToolUse
    spelling: Markers = THINK

    @property
    def markers(self) -> tuple[str, ...]:
        """What the parser must get to see, even if they are special tokens."""
        return (*self.spelling.tokens, *(self.calls.markers if self.use.tools else ()))


def thinking_of(template: str, prompt: str) -> ThinkingState:
    if ends_in_thinking(prompt):
        return ThinkingState.STARTED
    return ThinkingState.POSSIBLE if may_think(template, prompt) else ThinkingState.UNEXPECTED


class ReplyParser:
    """Reads one sample. The outcome is the same however the text is cut into pieces.

    Text is held back only while it could be part of a marker or a call. Whatever turns out not
    to be a well-formed call of a known tool stays in the content. Given `hide_special_of`, the
    parser drops that tokenizer's special tokens, which the engine was told to keep for its sake.
    """

    def __init__(self, format: ReplyFormat, hide_special_of: Tokenizer | None = None) -> None:
        self.new_reasoning = ""
        """What the last `feed` added to the reasoning."""
        self.reasoning_tokens = 0
        self.tool_calls: list[ToolCall] = []
        self._format = format
        self._filter = hide_special_of and _SpecialTokenFilter(hide_special_of, format.markers)
        self._reasoning, self._content = _Outflow(), _Outflow()
        self._is_thinking = format.thinking is ThinkingState.STARTED
        self._reader = Reader()
        self._reading = self._read()

    def feed(self, text: str, token_ids: Sequence[int], *, final: bool) -> str:
        """Take the next tokens and their text. Returns the content that is new."""
        if self._filter:
            text = self._filter.feed(text, token_ids, final)
        was_thinking = self._is_thinking
        self.reasoning_tokens += len(token_ids) if was_thinking else 0
        self._reader.add(text, final=final)
        next(self._reading, None)
        self.reasoning_tokens += len(token_ids) if self._is_thinking and not was_thinking else 0
        self.new_reasoning = self._reasoning.take()
        return self._content.take()

    def _read(self) -> Reading[None]:
        space = yield from self._reader.space()
        if (yield from self._reader.skip(self._format.spelling.start)) or self._is_thinking:
            yield from self._read_thinking()
            yield from self._reader.space()
        else:
            self._content.add(space)
        if self._format.use.tools:
            yield from self._read_content_and_calls()
        if not self.tool_calls:
            self._content.keep_space()
        yield from self._reader.pass_on(self._content.add)

    def _read_thinking(self) -> Reading[None]:
        # With a reader of its own, not even a call that is left open can run past the thinking.
        thoughts = Reader()
        reading = self._read_thoughts(thoughts)

        def think(text: str, final: bool = False) -> None:
            thoughts.add(text, final=final)
            next(reading, None)

        self._is_thinking = True
        self._reasoning.drop_space(ahead=True)
        if (yield from self._reader.pass_on(think, until=self._format.spelling.end)):
            yield from self._reader.skip(self._format.spelling.end)
            self._is_thinking = False
        think("", final=True)

    def _read_thoughts(self, reader: Reader) -> Reading[None]:
        """Calls are only drafts here, unless the reply ends with them and never closed."""
        start = self._format.calls.start if self._format.use.tools else ""
        while (yield from reader.pass_on(self._reasoning.add, until=start)):
            reader.mark()
            tokens_before = self.reasoning_tokens
            calls: list[FunctionCall] = []
            while (yield from reader.sees(start)):
                if not (block := (yield from self._read_block(reader))):
                    calls.clear()
                    break
                calls += block
                yield from reader.space()
            if calls and not (yield from reader.peek()) and self._is_thinking:
                self.reasoning_tokens, self._is_thinking = tokens_before, False
                self._accept(calls)
            else:
                self._reasoning.add(reader.since_mark())

    def _read_content_and_calls(self) -> Reading[None]:
        reader, start = self._reader, self._format.calls.start
        reader.mark()
        if (misspelt := self._format.calls.misspelt_start) and (yield from reader.skip(misspelt)):
            if calls := (yield from self._read_block(reader)):
                self._accept(calls)
            else:
                self._content.add(reader.since_mark())
        while not start or (yield from reader.pass_on(self._content.add, until=start)):
            reader.mark()
            if calls := (yield from self._read_block(reader)):
                self._accept(calls)
                continue
            self._content.add(reader.since_mark())
            if not start:
                return

    def _read_block(self, reader: Reader) -> Reading[list[FunctionCall]]:
        yield from reader.skip(self._format.calls.start)
        try:
            calls = yield from self._format.calls.read(reader, self._format.use)
            return calls if all(map(self._fits, calls)) else []
        except Mismatch:
            return []

    def _fits(self, call: FunctionCall) -> bool:
        """A parameter that its tool does not take is the sign of a call that was misread."""
        tool = self._format.use.find(call.name)
        return tool is not None and (tool.strict or tool.takes(from_json(call.arguments)))

    def _accept(self, calls: list[FunctionCall]) -> None:
        self.tool_calls += [ToolCall(function=call) for call in calls]
        if not self._format.use.parallel:
            del self.tool_calls[1:]
        # Between two stretches of content, the space is all that keeps their words apart.
        self._content.drop_space(ahead=self._content.is_blank)


class ChannelParser(ReplyParser):
    """For Harmony, in which a reply is a row of messages: each a header, and then its text."""

    def _read(self) -> Reading[None]:
        reader, (channel, body, *_) = self._reader, self._format.spelling.tokens
        if self._is_thinking:
            yield from self._read_thinking()
        while (yield from reader.peek()):
            reader.mark()
            yield from reader.space()
            name = (yield from reader.run(_WORD)) if (yield from reader.skip(channel)) else None
            yield from reader.space()
            if self._format.use.tools and (yield from reader.sees(self._format.calls.start)):
                if calls := (yield from self._read_block(reader)):
                    self._accept(calls)
                    yield from reader.skip(self._format.spelling.end)
                    continue
                self._content.add(reader.since_mark())
            elif name is None:
                # The prompt has written the header.
                self._content.add(reader.since_mark())
            else:
                yield from reader.pass_on(lambda _: None, until=body)
                yield from reader.skip(body)
                if "to=" in (header := reader.since_mark()):
                    # It is addressed to a tool that we do not know, so it is no answer.
                    self._content.add(header)
                elif name == "analysis":
                    yield from self._read_thinking()
                    continue
            if (yield from reader.pass_on(self._content.add, until=self._format.spelling.end)):
                yield from reader.skip(self._format.spelling.end)
                self._content.add("\n\n")
            elif not self.tool_calls:
                self._content.keep_space()


class _Outflow:
    """Text on its way out. Space waits for what follows, since a marker would take it along."""

    def __init__(self) -> None:
        self.is_blank = True
        self._ready: list[str] = []
        self._space: list[str] = []
        self._skips_space = self._keeps_space = False

    def add(self, text: str) -> None:
        if self._skips_space:
            text = text.lstrip()
        if body := text if self._keeps_space else text.rstrip():
            self._ready += [*self._space, body]
            self._space.clear()
            self.is_blank = self._skips_space = False
        self._space.append(text[len(body) :])

    def drop_space(self, *, ahead: bool) -> None:
        self._space.clear()
        self._skips_space = ahead

    def keep_space(self) -> None:
        """No marker can follow, so nothing need wait."""
        self._keeps_space = True
        self._ready += self._space
        self._space.clear()

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class _SpecialTokenFilter:
    """Removes special tokens other than markers from a text, which may lag behind its tokens."""

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._markers = markers
        self._due: deque[str] = deque()
        self._unread = ""

    def feed(self, text: str, token_ids: Sequence[int], final: bool) -> str:
        special = (self._tokenizer.decode([t]) for t in token_ids if self._tokenizer.is_special(t))
        self._due += (spelling for spelling in special if spelling not in self._markers)
        text, kept, start = self._unread + text, [], 0
        while self._due and (found := text.find(self._due[0], start)) >= 0:
            kept.append(text[start:found])
            start = found + len(self._due.popleft())
        text = text[start:]
        end = len(text) - (begun_length(text, self._due[0]) if self._due and not final else 0)
        self._unread = text[end:]
        return "".join([*kept, text[:end]])
