"""Writes a job's updates as a reply. The chat and completions routes give a list of choices."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import asdict
from typing import Any, Protocol

from fastapi.responses import Response

from scaffold_cpu import Tokenizer

from .bodies import ChatBody, CompletionBody, GenerationBody
from .jobs import Job, Threads, Update
from .logprobs import CompletionLogprobs, chat_logprobs
from .wire import END_OF_STREAM, ApiError, as_api_error, event, json_response, stream_response


class Reply(ABC):
    """Sends a job's updates, as one JSON object or as a stream of events."""

    def __init__(self, job: Job) -> None:
        self.job = job

    async def response(self, threads: Threads, *, stream: bool) -> Response:
        updates = self.job.updates()
        if stream:
            # The headers wait for the first update, so that an early failure gets its status.
            return stream_response(self._events(await anext(updates), updates, threads))
        whole = sorted([update async for update in updates], key=lambda update: update.index)
        # On a thread, because many scores take a while to lay out.
        return await threads.run(lambda: json_response(self._whole(whole)))

    async def _events(
        self, first: Update, rest: AsyncGenerator[Update, None], threads: Threads
    ) -> AsyncIterator[str]:
        async def progress(update: Update) -> str:
            if update.prompt_logprobs is None:
                return "".join(self._progress(update))
            # A whole prompt's scores would hold up every other stream.
            return await threads.run(lambda: "".join(self._progress(update)))

        try:
            async with aclosing(rest):
                yield "".join(self._opening()) + await progress(first)
                async for update in rest:
                    if events := await progress(update):
                        yield events
            yield "".join(self._ending())
        except Exception as error:
            # The status has been sent, so the error travels as an event. Clients raise it.
            yield "".join(self._failure(as_api_error(error)))

    @abstractmethod
    def _whole(self, updates: list[Update]) -> object:
        """The body, from one update for each choice."""

    @abstractmethod
    def _opening(self) -> Iterable[str]: ...

    @abstractmethod
    def _progress(self, update: Update) -> Iterable[str]: ...

    @abstractmethod
    def _ending(self) -> Iterable[str]: ...

    @abstractmethod
    def _failure(self, error: ApiError) -> Iterable[str]: ...


class ChoiceWriter(Protocol):
    id_prefix: str
    object_name: str

    def openings(self) -> list[dict[str, Any]]:
        """The choices that begin a stream whose choices come token by token."""

    def choice(self, update: Update) -> dict[str, Any]:
        """The fields that are this route's own. Updates must be given in order."""


class CompletionWriter:
    id_prefix = "cmpl"
    object_name = "text_completion"

    def __init__(
        self, body: CompletionBody, tokenizer: Tokenizer, prompt_ids: Sequence[list[int]]
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._prompts = [
            (prompt if isinstance(prompt, str) else tokenizer.decode(token_ids), token_ids)
            for prompt, token_ids in zip(body.prompts(), prompt_ids, strict=True)
        ]
        self._started: dict[int, CompletionLogprobs] = {}

    def openings(self) -> list[dict[str, Any]]:
        return []

    def choice(self, update: Update) -> dict[str, Any]:
        prompt, prompt_ids = self._prompts[update.index // self._body.n]
        echo = self._body.echo and update.index not in self._started
        if update.index not in self._started:
            skip = self._body.skip_special_tokens is not False
            scorer = CompletionLogprobs(self._tokenizer, prompt, skip_special_tokens=skip)
            self._started[update.index] = scorer

        scorer, logprobs = self._started[update.index], None
        if update.logprobs is not None:
            logprobs = scorer.of_output(update.token_ids, update.logprobs)
            if echo and update.prompt_logprobs is not None:
                lead = scorer.of_prompt(prompt_ids, update.prompt_logprobs)
                logprobs = {column: lead[column] + logprobs[column] for column in lead}
        return {"text": prompt + update.text if echo else update.text, "logprobs": logprobs}


class ChatWriter:
    id_prefix = "chatcmpl"

    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        self._body = body
        self._tokenizer = tokenizer
        self._calls_sent: Counter[int] = Counter()

    def openings(self) -> list[dict[str, Any]]:
        # The official client's stream helper needs the choices to begin in order. It also takes
        # the other fields of a first chunk, such as `token_ids`, for those of the whole choice.
        blanks = map(Update, range(self._body.n))
        return [{"index": b.index, "finish_reason": None, **self.choice(b)} for b in blanks]

    def choice(self, update: Update) -> dict[str, Any]:
        logprobs = None
        if update.logprobs is not None:
            logprobs = chat_logprobs(
                self._tokenizer, update.token_ids, update.logprobs, self._body.top_logprobs
            )
        key = "delta" if self._body.stream else "message"
        message = self._delta(update) if self._body.stream else self._message(update)
        choice: dict[str, Any] = {key: message, "logprobs": logprobs}
        if self._body.functions is not None:
            # A request in the older form gets its reply in that form.
            if calls := message.pop("tool_calls", None):
                message["function_call"] = calls[0]["function"]
            if update.finish_reason == "tool_calls":
                choice["finish_reason"] = "function_call"
        return choice

    def _message(self, update: Update) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": update.text, "refusal": None}
        if update.reasoning_content:
            message["reasoning_content"] = update.reasoning_content
        if update.tool_calls:
            message["content"] = update.text or None
            message["tool_calls"] = [asdict(call) for call in update.tool_calls]
        return message

    def _delta(self, update: Update) -> dict[str, Any]:
        is_first = update.index not in self._calls_sent
        calls = enumerate(update.tool_calls, self._calls_sent[update.index])
        self._calls_sent[update.index] += len(update.tool_calls)
        parts = {
            "content": update.text,
            "reasoning_content": update.reasoning_content,
            "tool_calls": [{"index": index, **asdict(call)} for index, call in calls],
        }
        opening = {"role": "assistant", "content": ""} if is_first else {}
        return opening | {name: value for name, value in parts.items() if value}


class ChoicesReply(Reply):
    def __init__(
        self, job: Job, body: GenerationBody, writer: ChoiceWriter, model_name: str
    ) -> None:
        super().__init__(job)
        self._writer = writer
        self._options = body.stream_options
        self._head = {
            "id": f"{writer.id_prefix}-{uuid.uuid4().hex}",
            "object": writer.object_name,
            "created": int(time.time()),
            "model": model_name,
        }

    def _whole(self, updates: list[Update]) -> object:
        return {**self._head, "choices": list(map(self._choice, updates)), "usage": self._usage()}

    def _opening(self) -> Iterator[str]:
        if self.job.is_incremental:
            yield from map(self._chunk, self._writer.openings())

    def _progress(self, update: Update) -> Iterator[str]:
        yield self._chunk(self._choice(update))

    def _ending(self) -> Iterator[str]:
        if self._options.include_usage:
            yield event({**self._head, "choices": [], "usage": self._usage()})
        yield END_OF_STREAM

    def _failure(self, error: ApiError) -> Iterator[str]:
        yield event(error.body)
        yield END_OF_STREAM

    def _chunk(self, choice: dict[str, Any]) -> str:
        chunk = {**self._head, "choices": [choice]}
        if self._options.continuous_usage_stats:
            return event({**chunk, "usage": self._usage()})
        return event({**chunk, "usage": None} if self._options.include_usage else chunk)

    def _choice(self, update: Update) -> dict[str, Any]:
        choice = {
            "index": update.index,
            "finish_reason": update.finish_reason,
            **self._writer.choice(update),
            "stop_reason": update.stop_reason,
            "token_ids": update.token_ids,
        }
        return choice if update.metadata is None else {**choice, "metadata": update.metadata}

    def _usage(self) -> dict[str, Any]:
        usage = self.job.usage()
        counts: dict[str, Any] = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if usage.cached_tokens is not None:
            counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
        if usage.reasoning_tokens is not None:
            counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return counts
