"""The server that `--base-url` names: what it can do, and the worker that runs a method on it."""

import asyncio
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from scaffold_cpu.records import stop_line_ends
from scaffold_cpu.text import Split, split_thinking, thinking_variables

from ..runtime.worker import TaskError
from ..tasks.prompts import Conversation, prompt_of
from ..tasks.task import GenerationTask, Task, TaskStatus, is_open_stream, split_output
from .model import Generation
from .openai import OpenaiWorker, reasoning_of, wants_newer_limit

KEY_VARIABLE = "OPENAI_API_KEY"
# With the client's own waits, these take about a quarter of a minute.
_RETRIES = 5
_GREETING_SECONDS = 60
_LONGEST_CAUSE = 1000
_FAILED_ENDINGS = ("error", "abort", "cancelled", "content_filter")
_GREETING = [{"role": "user", "content": "Hi"}]


class RemoteServer:
    """Nothing is sent until something is asked about it, and each question is asked once."""

    def __init__(self, base_url: str, model: str | None) -> None:
        if find_spec("openai") is None:
            raise ImportError('--base-url needs the openai extra: pip install ".[openai]"')
        url = urlsplit(base_url)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("--base-url must be an address such as http://127.0.0.1:8000/v1")
        if url.username or url.password or url.query:
            raise ValueError(f"--base-url must hold no key or query: set {KEY_VARIABLE}")
        self.url = base_url.rstrip("/") + ("" if url.path.strip("/") else "/v1")
        self._model, self._key = model, os.environ.get(KEY_VARIABLE, "").strip()
        self._loss: str | None = None
        self._probing = threading.Lock()

    def client(self, *, is_async: bool) -> Any:
        import openai

        # With no connection kept open, a client needs no closing.
        return (openai.AsyncOpenAI if is_async else openai.OpenAI)(
            base_url=self.url,
            api_key=self._key or "none",
            max_retries=_RETRIES,
            default_headers={"Connection": "close"},
        )

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Errors lose the key, which a server may quote."""
        if self._loss:
            raise TaskError(self._loss)
        try:
            yield
        except Exception as error:
            body = getattr(error, "body", None)
            said = str(body.get("message", body) if isinstance(body, dict) else body or "")
            cause = f"{self.url}: {error}" + ("" if said in str(error) else f": {said}")
            cause = cause.replace(self._key or "\0", "[the key]")[:_LONGEST_CAUSE]
            raise TaskError(cause) from None

    def notice_if_lost(self) -> None:
        """After a failure. If a greeting fails too, no later request waits for its retries."""
        import openai

        with suppress(TaskError), self._probing, self.reporting():
            try:
                self._chat(self._client.with_options(max_retries=0, timeout=_GREETING_SECONDS))
            except (openai.APIConnectionError, openai.InternalServerError) as error:
                self._loss = f"{self.url} no longer answers ({type(error).__name__})"

    @cached_property
    def model(self) -> str:
        if self._model is None and len(self._cards) != 1:
            offered = ", ".join(list(self._cards)[:10]) or "no list of them"
            raise ValueError(f"name the server's model with --model: it has {offered}")
        return self._model or next(iter(self._cards))

    def identity(self) -> dict[str, Any]:
        return {"server": self.url, "model": self.model, "repeatable": False}

    def defaults(self, *, think: bool, raw: bool) -> dict[str, Any]:
        """As `Setup.defaults`. Our server states its model's. Any other is seen to think or not."""
        stated = getattr(self._cards.get(self.model), "scaffold_cpu", None) or {}
        thinks = stated.get("thinks", False) and not raw
        if not raw and not (stated and think):
            switches = {} if think else {"chat_template_kwargs": thinking_variables("none")}
            with self.reporting():
                reply = self._chat(self._client, extra_body=switches).message
            thinks = (
                bool(reasoning_of(reply)) or split_thinking(reply.content or "").reply_start > 0
            )
        return {
            "sampling": stated.get("sampling", {}),
            "thinks": thinks,
            "date": None,
            "limits_thinking": bool(stated),
        }

    def gives_logprobs(self, *, raw: bool) -> bool:
        return self._scores_text if raw else self._scores_chats

    @cached_property
    def _scores_text(self) -> bool:
        choice = self._if_offered(lambda: self._complete("Hi", logprobs=1))
        return bool(choice and choice.logprobs)

    @cached_property
    def _scores_chats(self) -> bool:
        choice = self._if_offered(lambda: self._chat(self._client, logprobs=True, top_logprobs=1))
        return bool(choice and choice.logprobs and choice.logprobs.content)

    @cached_property
    def continues_text(self) -> bool:
        return self._if_offered(lambda: self._complete("Hi")) is not None

    @cached_property
    def fields_for_token_ids(self) -> dict[str, bool] | None:
        """What a request must say for its reply to have them. None if it never does."""
        for fields in ({}, {"return_token_ids": True}):
            choice = self._if_offered(lambda: self._complete([1], extra_body=fields))  # noqa: B023
            if getattr(choice, "token_ids", None):
                return fields
        return None

    @cached_property
    def _client(self) -> Any:
        return self.client(is_async=False)

    @cached_property
    def _cards(self) -> dict[str, Any]:
        return {
            card.id: card for card in self._if_offered(self._client.models.list, 401, 403) or ()
        }

    def _chat(self, client: Any, **fields: Any) -> Any:
        fields |= {"model": self.model, "messages": _GREETING}
        try:
            return client.chat.completions.create(max_tokens=4, **fields).choices[0]
        except Exception as error:
            if not wants_newer_limit(error):
                raise
        return client.chat.completions.create(max_completion_tokens=64, **fields).choices[0]

    def _complete(self, prompt: Any, **fields: Any) -> Any:
        fields |= {"model": self.model, "prompt": prompt, "max_tokens": 1}
        return self._client.completions.create(**fields).choices[0]

    def _if_offered(self, ask: Any, *refusals: int) -> Any:
        with self.reporting():
            try:
                return ask()
            except Exception as error:
                if getattr(error, "status_code", None) not in (400, 404, 405, 422, 501, *refusals):
                    raise
        return None


class RemoteWorker(OpenaiWorker):
    """With `chat`, a prompt goes as the messages behind it, and the server applies its template."""

    def __init__(self, server: RemoteServer, chat: Conversation | None, **options: Any) -> None:
        """`chat` has what comes before a prompt that a controller wrote itself."""
        self._server, self._chat_before = server, chat
        self.reads_conversations = chat is not None
        self._clients: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        super().__init__(None, server.model, **options)

    def _client(self) -> Any:
        """A client serves one event loop, and each count of a curve has its own."""
        if (loop := asyncio.get_running_loop()) not in self._clients:
            self._clients[loop] = self._server.client(is_async=True)
        return self._clients[loop]

    def identity(self) -> dict[str, Any]:
        return self._server.identity()

    async def run_task(self, task: Task) -> TaskStatus:
        try:
            with self._server.reporting():
                status = await super().run_task(task)
                if (reason := getattr(task, "finish_reason", None)) in _FAILED_ENDINGS:
                    raise TaskError(f"the server ended a sample with the reason {reason}")
        except TaskError:
            await asyncio.to_thread(self._server.notice_if_lost)
            raise
        if isinstance(task, GenerationTask) and not is_open_stream(task):
            self._end_at_stop_line(task)
            if task.finish_reason and task.usage_prompt_tokens is None:
                warnings.warn("the server sends no usage, so the costs are wrong", stacklevel=1)
        return status

    def convert_task_params(self, task: GenerationTask) -> dict[str, Any]:
        params = super().convert_task_params(task)
        params["extra_body"].pop("stop_line", None)
        if self._chat_before is not None:
            # A chat's stop strings are for its reply anyway.
            params["extra_body"].pop("stop_in_thinking", None)
            switches = self._conversation(task).template_options
            params["extra_body"] |= {"chat_template_kwargs": dict(switches)} if switches else {}
        if params.get("logprobs") == 0:
            params["logprobs"] = 1  # llama.cpp takes 0 to mean none at all.
        return params

    async def _start(self, task: GenerationTask) -> Generation:
        if self._chat_before is None:
            return await super()._start(task)
        return await self._request_chat(task, self._conversation(task).messages, whole_text=True)

    def _conversation(self, task: GenerationTask) -> Conversation:
        before = self._chat_before or Conversation(())
        if hasattr(task, "messages"):
            return before
        if task.conversation is not None:
            return task.conversation
        if not isinstance(text := prompt_of(task), str):
            raise TaskError("a prompt of token ids needs --tokenizer")
        messages = [*before.messages, {"role": "user", "content": text}]
        return Conversation(messages, template_options=before.template_options)

    def _end_at_stop_line(self, task: GenerationTask) -> None:
        """No server takes that setting, so the text is cut afterwards."""
        split = split_output(task)
        for end in stop_line_ends(split.reply, self.sampling_params.stop_line)[:1]:
            task.output_str = split.text[: split.reply_start + end]
            task.thinking_split = Split(task.output_str, split.reply_start)
            task.finish_reason = "stop"
