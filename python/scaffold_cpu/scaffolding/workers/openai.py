"""`OpenaiWorker`: runs tasks on a server that speaks OpenAI's protocol."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any
from urllib.parse import urlsplit

from scaffold_cpu import EngineStats, GuidedDecodingParams, Logprob, RequestError, SamplingParams
from scaffold_cpu.records import json_schema, plain_form
from scaffold_cpu.text import THINK, Split

from ..runtime.tracing.snapshots import TOTALS
from ..runtime.worker import TaskError
from ..tasks.prompts import prompt_of
from ..tasks.task import (
    ChatTask,
    DropKVCacheTask,
    GenerationTask,
    TaskStatus,
    TokenizeTask,
    message_dicts,
)
from .model import Generation, ModelWorker, tool_options

_STANDARD_SETTINGS = (
    "max_tokens",
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "seed",
    "stop",
    "logprobs",
)
_DETERMINISTIC_VARIABLE = "SCAFFOLDING_DETERMINISTIC"
_DETERMINISTIC_SEED = 42
# TensorRT-LLM's server has moved these routes. The newest comes first.
_HINT_ROUTES = ("/_control/kv_cache/truncate", "/v1/kv_cache_hints")
_TOKENIZE_ROUTES = ("/_internal/tokenize", "/v1/tokenize", "/tokenize")


class OpenaiWorker(ModelWorker):
    """`async_client` is an `openai.AsyncOpenAI`, which stays the caller's to close.

    Settings that OpenAI lacks, such as `top_k`, are sent as extra fields, for the server to
    honour or refuse, and so is `extra_body`. With `kv_cache_hint_enabled`, a `DropKVCacheTask`
    is passed on to the server. `sampling_params` supplies whatever a task has not set, and
    `tokenizer` is for the methods that need the model's.
    """

    sums_logprobs = False

    def __init__(
        self,
        async_client: Any,
        model: str,
        kv_cache_hint_enabled: bool = False,
        extra_body: Mapping[str, Any] | None = None,
        *,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        tokenizer: Any = None,
    ) -> None:
        super().__init__(sampling_params)
        self.tokenizer = tokenizer
        self._totals: Counter[str] = Counter()
        self._needs_newer_limit = False
        self.async_client = async_client
        self.model = model
        self.kv_cache_hint_enabled = kv_cache_hint_enabled
        self.extra_body = dict(extra_body or {})

    def identity(self) -> dict[str, Any]:
        # Not the whole address, which may hold a password or a key.
        url = urlsplit(str(self.async_client.base_url))
        return {"server": f"{url.scheme}://{url.netloc.rpartition('@')[2]}", "model": self.model}

    def stats(self) -> EngineStats:
        """Only the counts of tokens are known, from the server's `usage`."""
        counts: dict[str, Any] = {
            each.name: self._totals[each.name] for each in fields(EngineStats)
        }
        return replace(EngineStats(**counts), isa="")

    def convert_task_params(self, task: GenerationTask) -> dict[str, Any]:
        """The keywords of the client's `create`, without the prompt."""
        own = {each: getattr(self.sampling_params, each.name) for each in fields(SamplingParams)}
        extra = {each.name: value for each, value in own.items() if value != each.default}
        extra |= self._settings_for(task)
        extra.pop("n", None)
        for name in ("return_context_logits", "hidden_layers"):
            if extra.pop(name, None):
                raise RequestError(f"{name} needs a local model: use CpuWorker")
        if not extra.pop("exclude_input_from_output", True):
            extra["echo"] = True
        if (guide := extra.pop("guided_decoding", None)) is not None:
            extra |= _guide_fields(guide)
        if os.environ.get(_DETERMINISTIC_VARIABLE) == "1":
            extra = {"seed": _DETERMINISTIC_SEED} | extra | {"temperature": 0.0, "top_p": 1.0}
        if markers := getattr(task, "sub_request_markers", None):
            extra["agent_hierarchy"] = markers[-1:]
        task.used_seed = extra.get("seed")
        params = {name: extra.pop(name) for name in _STANDARD_SETTINGS if name in extra}
        if task.user is not None:
            params["user"] = task.user
        return {"model": self.model, **params, "extra_body": self.extra_body | extra}

    async def send_kv_cache_truncate_tokens(
        self,
        prefixes: Sequence[Sequence[int]],
        num_tokens_to_keep: Sequence[int],
        request_timeout_s: float = 60.0,
    ) -> None:
        await super().send_kv_cache_truncate_tokens(prefixes, num_tokens_to_keep)
        if prefixes:
            body = {"prefixes": list(map(list, prefixes))}
            await self._post(
                ["/_control/kv_cache/truncate_tokens"],
                body | {"num_tokens_to_keep": list(num_tokens_to_keep)},
                timeout=request_timeout_s,
            )

    def _client(self) -> Any:
        return self.async_client

    async def _start(self, task: GenerationTask) -> Generation:
        task.llm_request_params = self.convert_task_params(task)
        # An explicit null, because this route stops after 16 tokens if the limit is left out.
        params = {"prompt": prompt_of(task), "max_tokens": None, **task.llm_request_params}
        stream = task.streaming_output_flag or hasattr(task, "streaming_step")
        generation = _ServerGeneration(self.end_strings, self._totals)
        return await generation.request(self._client().completions, params, stream=stream)

    async def _start_chat(self, task: ChatTask) -> Generation:
        return await self._request_chat(task, message_dicts(task.messages), **tool_options(task))

    async def _request_chat(
        self, task: GenerationTask, messages: Sequence[Any], whole_text: bool = False, **tools: Any
    ) -> Generation:
        """With `whole_text` the task gets the thinking and the reply as one text."""
        params = task.llm_request_params = self.convert_task_params(task)
        if (alternatives := params.get("logprobs")) is not None:
            params.update(logprobs=True, top_logprobs=alternatives)
        params = {"messages": list(messages), **params, **tools}
        generation = _ServerGeneration(self.end_strings, self._totals, whole_text)
        route, stream = self._client().chat.completions, task.streaming_output_flag
        stream = stream or whole_text and hasattr(task, "streaming_step")
        if not self._needs_newer_limit or "max_tokens" not in params:
            try:
                return await generation.request(route, params, stream=stream)
            except Exception as error:
                if "max_tokens" not in params or not wants_newer_limit(error):
                    raise
        params["max_completion_tokens"] = params.pop("max_tokens")
        await generation.request(route, params, stream=stream)
        self._needs_newer_limit = True
        return generation

    async def _drop_kv_cache(self, task: DropKVCacheTask) -> TaskStatus:
        if self.kv_cache_hint_enabled:
            # The server renders both lists, so it needs whatever else shaped the prompt.
            hint = self.extra_body | tool_options(task.chat_task) | {"action": "truncate"}
            hint["messages"] = message_dicts(task.chat_task.messages)
            hint["messages_to_retain"] = message_dicts(task.messages_to_retain)
            await self._post(_HINT_ROUTES, hint)
        return TaskStatus.SUCCESS

    async def _tokenize(self, task: TokenizeTask) -> TaskStatus:
        try:
            match await self._post(_TOKENIZE_ROUTES, {"prompt": task.content or ""}):
                case {"count": int(count)}:
                    task.token_count = count
                case {"tokens": list(tokens)}:
                    task.token_count = len(tokens)
                case _:
                    raise TaskError("the server's reply has neither a count nor tokens")
        except Exception as error:
            task.tokenize_error = str(error)
            raise
        task.tokenize_error = None
        return TaskStatus.SUCCESS

    async def _post(self, routes: Sequence[str], body: Mapping[str, Any], **options: Any) -> Any:
        """To the first of `routes` that the server has. They start at its root, above `/v1`."""
        root = str(self._client().base_url).rstrip("/").removesuffix("/v1")
        for route in routes:
            try:
                return await self._client().post(
                    root + route,
                    cast_to=object,
                    body={"model": self.model, **body},
                    options=options,
                )
            except Exception as error:
                if getattr(error, "status_code", None) != 404:
                    raise
        raise TaskError(f"the server answered 404 at {', '.join(routes)}")

    task_handlers = ModelWorker.task_handlers | {
        DropKVCacheTask: _drop_kv_cache,
        TokenizeTask: _tokenize,
    }


class TRTOpenaiWorker(OpenaiWorker):
    """For TensorRT-LLM's server, which gives token ids only in place of the text."""

    def convert_task_params(self, task: GenerationTask) -> dict[str, Any]:
        params = super().convert_task_params(task)
        if task.skip_detokenizer and not hasattr(task, "messages"):
            params["extra_body"]["detokenize"] = False
        return params


def wants_newer_limit(error: Exception) -> bool:
    """Some servers know only `max_tokens`, and OpenAI's later models only its newer name."""
    return getattr(error, "status_code", None) == 400 and "max_completion_tokens" in str(error)


def reasoning_of(message: Any) -> str:
    """Servers have two names for it."""
    return getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None) or ""


def _guide_fields(guide: object) -> dict[str, Any]:
    """OpenAI's own field where it has one, and otherwise both of the names that servers use.

    A server ignores the name that it does not know, and would then write free text.
    """
    if not isinstance(guide, GuidedDecodingParams):
        raise RequestError("guided_decoding must be a GuidedDecodingParams")
    if (schema := json_schema(guide)) is None:
        return dict.fromkeys(("guided_decoding", "structured_outputs"), plain_form(guide))
    described = {"name": "output", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


class _ServerGeneration(Generation):
    """The protocol does not say how many tokens a chunk holds, so a step here is one chunk."""

    def __init__(
        self, end_strings: Sequence[str], worker_totals: Counter[str], whole_text: bool = False
    ) -> None:
        super().__init__(end_strings)
        self._worker_totals, self._is_whole_text = worker_totals, whole_text
        self._stream: Any = None
        self._calls_by_index: dict[int | None, Any] = {}

    @property
    def finished(self) -> bool:
        return self._stream is None

    async def request(
        self, route: Any, params: dict[str, Any], *, stream: bool
    ) -> "_ServerGeneration":
        if stream:
            usage = {"include_usage": True}
            self._stream = await route.create(**params, stream=True, stream_options=usage)
        else:
            self._take_in(await route.create(**params))
            self._require_ending()
        return self

    async def _receive(self, num_tokens: int) -> None:
        # The usage comes after the last token, and belongs to the same step.
        while not self.finished and (num_tokens > 0 or self.finish_reason):
            num_tokens -= 1
            if (chunk := await anext(self._stream, None)) is None:
                await self._abort()
                self._require_ending()
            else:
                self._take_in(chunk)

    async def _abort(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            await stream.close()

    def _fill(self, task: GenerationTask) -> None:
        super()._fill(task)
        if self._is_whole_text and self.reasoning:
            is_cut = not self.text and self.finish_reason != "stop"
            thinking = THINK.start + self.reasoning + ("" if is_cut else THINK.closing)
            task.output_str = thinking + self.text
            task.thinking_split = Split(task.output_str, len(thinking), is_cut)

    def _require_ending(self) -> None:
        if self.finish_reason is None:
            raise TaskError("the server's reply ended before its generation did")

    def _take_in(self, body: Any) -> None:
        """Add a whole response, or one chunk."""
        self._worker_totals.subtract(self.totals)
        self.request_id = self.request_id or getattr(body, "id", None)
        # An estimate, for a stream that is cancelled before its usage arrives.
        self.totals["generated_tokens"] += len(body.choices or ())
        if usage := getattr(body, "usage", None):
            cached = getattr(getattr(usage, "prompt_tokens_details", None), "cached_tokens", 0) or 0
            counts = (usage.completion_tokens, usage.prompt_tokens - cached, cached)
            self.prompt_tokens, self.totals = (
                usage.prompt_tokens,
                dict(zip(TOTALS, counts, strict=True)),
            )
            details = getattr(usage, "completion_tokens_details", None)
            self.reasoning_tokens = getattr(details, "reasoning_tokens", None) or 0
        self._worker_totals.update(self.totals)
        for choice in body.choices or ():
            self._take_choice(choice)

    def _take_choice(self, choice: Any) -> None:
        self.finish_reason = choice.finish_reason or self.finish_reason
        # Two extensions that TensorRT-LLM's and vLLM's servers share.
        self.stop_reason = getattr(choice, "stop_reason", None) or self.stop_reason
        if token_ids := getattr(choice, "token_ids", None):
            self.token_ids = self.token_ids or []
            self.token_ids += token_ids

        message = getattr(choice, "message", None) or getattr(choice, "delta", None)
        if message is None:
            self.text += getattr(choice, "text", None) or ""
        else:
            self.text += message.content or ""
            self.reasoning += reasoning_of(message)
            for call in message.tool_calls or ():
                self._take_tool_call(call)
        if choice.logprobs is not None:
            self._take_logprobs(choice.logprobs)

    def _take_tool_call(self, call: Any) -> None:
        # A stream sends each call's arguments in pieces, under the call's index. Some servers
        # give every call the index 0, so a new id also begins a new call.
        begun = self._calls_by_index.get(index := getattr(call, "index", None))
        if self._stream is None or begun is None or call.id not in (None, "", begun.id):
            self.tool_calls.append(call)
            self._calls_by_index[index] = call
        elif call.function is not None:
            function = begun.function
            function.arguments = (function.arguments or "") + (call.function.arguments or "")

    def _take_logprobs(self, logprobs: Any) -> None:
        if hasattr(logprobs, "content"):
            for item in logprobs.content or ():
                top = {other.token: other.logprob for other in item.top_logprobs or ()}
                self._take_token(item.token, item.logprob, top)
        else:
            tokens, chosen = logprobs.tokens or [], logprobs.token_logprobs or []
            tops = logprobs.top_logprobs or [None] * len(tokens)
            for token, logprob, top in zip(tokens, chosen, tops, strict=True):
                # Nothing predicts the first token of an echoed prompt.
                if logprob is not None:
                    self._take_token(token, logprob, top or {})

    def _take_token(self, token: str, logprob: float, top: dict[str, float]) -> None:
        ranked = sorted({**top, token: logprob}.items(), key=lambda pair: -pair[1])
        self.logprobs = self.logprobs or []
        self.logprobs.append({t: Logprob(p, rank) for rank, (t, p) in enumerate(ranked, 1)})
        self.cumulative_logprob = (self.cumulative_logprob or 0.0) + logprob
