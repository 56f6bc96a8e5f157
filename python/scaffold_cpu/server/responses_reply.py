"""The reply of the Responses route. A whole one is what its stream would have ended with."""

import itertools
import json
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from scaffold_cpu import Tokenizer, ToolCall

from .jobs import Job, Update
from .logprobs import chat_logprobs
from .replies import Reply
from .responses_body import ResponsesBody
from .wire import ApiError, event

Event = dict[str, Any]


class OutputItems:
    """An event may refer to what changes later, so encode each before taking the next."""

    def __init__(self) -> None:
        self.items: list[dict[str, Any]] = []
        # The last item's only part, while text is being added to it.
        self._part: dict[str, Any] | None = None
        self._pieces: list[str] = []
        self._unsent_logprobs: list[dict[str, Any]] = []

    def add_logprobs(self, logprobs: list[dict[str, Any]]) -> None:
        """They go out with the next text, since not every token has text of its own."""
        self._unsent_logprobs += logprobs

    def add_reasoning(self, text: str) -> Iterator[Event]:
        yield from self._open("reasoning_text", "rs", {"type": "reasoning", "summary": []})
        yield self._delta(text)

    def add_text(self, text: str) -> Iterator[Event]:
        item = {"type": "message", "role": "assistant"}
        part = yield from self._open("output_text", "msg", item, annotations=[], logprobs=[])
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        part["logprobs"] += logprobs
        yield self._delta(text, logprobs=logprobs)

    def add_call(self, item: dict[str, Any], key: str, text: str) -> Iterator[Event]:
        """`key` is where the item has its `text`: in `arguments`, or a custom tool's `input`."""
        yield from self.close("completed")
        yield self._add_item("fc" if key == "arguments" else "ctc", item | {key: ""})
        self.items[-1][key] = text
        yield self._event(f"{item['type']}_{key}.delta", delta=text)
        yield self._event(f"{item['type']}_{key}.done", name=item["name"], **{key: text})
        yield self._finish_item("completed")

    def close(self, status: str) -> Iterator[Event]:
        """End the text or the reasoning that is being written, if any is."""
        if (part := self._part) is None:
            return
        if self._unsent_logprobs and "logprobs" in part:
            yield from self.add_text("")
        part["text"], self._part, self._pieces = "".join(self._pieces), None, []
        ending = {key: part[key] for key in ("text", "logprobs") if key in part}
        yield self._event(f"{part['type']}.done", content_index=0, **ending)
        yield self._event("content_part.done", content_index=0, part=part)
        yield self._finish_item(status)

    def _open(
        self, kind: str, id_prefix: str, item: dict[str, Any], **fields: Any
    ) -> Generator[Event, None, dict[str, Any]]:
        if self._part is None or self._part["type"] != kind:
            yield from self.close("completed")
            yield self._add_item(id_prefix, {**item, "content": []})
            self._part = {"type": kind, "text": "", **fields}
            self.items[-1]["content"].append(self._part)
            yield self._event("content_part.added", content_index=0, part=self._part)
        return self._part

    def _delta(self, text: str, **fields: Any) -> Event:
        assert self._part is not None
        self._pieces.append(text)
        return self._event(f"{self._part['type']}.delta", content_index=0, delta=text, **fields)

    def _add_item(self, id_prefix: str, fields: dict[str, Any]) -> Event:
        item_id = f"{id_prefix}_{uuid.uuid4().hex}"
        self.items.append({"id": item_id, **fields, "status": "in_progress"})
        return self._item_event("added")

    def _finish_item(self, status: str) -> Event:
        self.items[-1]["status"] = status
        return self._item_event("done")

    def _item_event(self, change: str) -> Event:
        place = {"output_index": len(self.items) - 1, "item": self.items[-1]}
        return {"type": f"response.output_item.{change}", **place}

    def _event(self, kind: str, /, **fields: Any) -> Event:
        place = {"output_index": len(self.items) - 1, "item_id": self.items[-1]["id"]}
        return {"type": f"response.{kind}", **place, **fields}


class ResponseReply(Reply):
    def __init__(
        self, job: Job, body: ResponsesBody, tokenizer: Tokenizer, model_name: str
    ) -> None:
        super().__init__(job)
        self._tokenizer = tokenizer
        self._alternatives = body.top_logprobs
        self._output = OutputItems()
        self._calls: list[ToolCall] = []
        self._tools = {name: (tool, group) for name, tool, group in body.callable_tools()}
        self._has_text = False
        self._numbers = itertools.count()
        self._response: dict[str, Any] = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": self._output.items,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **body.echoed(),
        }

    def _whole(self, updates: list[Update]) -> object:
        deque(self._take(updates[0]), maxlen=0)
        return self._response

    def _opening(self) -> Iterator[str]:
        yield self._announce("created")
        yield self._announce("in_progress")

    def _progress(self, update: Update) -> Iterator[str]:
        return map(self._encode, self._take(update))

    def _ending(self) -> Iterator[str]:
        yield self._announce(self._response["status"])

    def _failure(self, error: ApiError) -> Iterator[str]:
        yield from map(self._encode, self._output.close("incomplete"))
        details = error.body["error"]
        # The protocol has the details at the top. The official client raises only for `error`.
        yield self._encode({**details, "type": "error", "error": details})
        code = "invalid_prompt" if error.status < 500 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._announce("failed")

    def _take(self, update: Update) -> Iterator[Event]:
        if update.logprobs is not None:
            scores = (update.token_ids, update.logprobs, self._alternatives)
            self._output.add_logprobs(chat_logprobs(self._tokenizer, *scores)["content"])
        if update.reasoning_content:
            yield from self._output.add_reasoning(update.reasoning_content)
        if update.text:
            self._has_text = True
            yield from self._output.add_text(update.text)
        # Calls come last, so that text on both sides of one is still a single message.
        self._calls += update.tool_calls
        if update.finish_reason is not None:
            yield from self._finish(update)

    def _finish(self, last: Update) -> Iterator[Event]:
        status = "incomplete" if last.finish_reason == "length" else "completed"
        if status == "completed" and not (self._has_text or self._calls):
            # Without a message, an agent's loop would ask again.
            yield from self._output.add_text("")
        yield from self._output.close(status)
        for call in self._calls:
            yield from self._add_call(call)
        self._response |= {"status": status, "usage": self._usage()}
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())
        if last.metadata is not None:
            self._response["strategy_metadata"] = last.metadata

    def _add_call(self, call: ToolCall) -> Iterator[Event]:
        (tool, group), arguments = self._tools[call.function.name], call.function.arguments
        item = {"call_id": call.id, "name": tool.name} | (
            {"namespace": group.name} if group else {}
        )
        if tool.type == "function":
            return self._output.add_call({"type": "function_call", **item}, "arguments", arguments)
        text = json.loads(arguments).get("input", "")
        text = text if isinstance(text, str) else json.dumps(text)
        return self._output.add_call({"type": "custom_tool_call", **item}, "input", text)

    def _usage(self) -> dict[str, Any]:
        usage = self.job.usage()
        cached = {"cached_tokens": usage.cached_tokens or 0, "cache_write_tokens": 0}
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _announce(self, state: str) -> str:
        return self._encode({"type": f"response.{state}", "response": self._response})

    def _encode(self, fields: Event) -> str:
        return event({**fields, "sequence_number": next(self._numbers)}, fields["type"])
