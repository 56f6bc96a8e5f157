"""The routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from scaffold_cpu import LLM
from scaffold_cpu.scaffolding import Setup
from scaffold_cpu.text import prepare_chat

from .bodies import (
    BodyT,
    CacheHintBody,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
    parse_body,
)
from .gateway import Gateway
from .jobs import Admission, EngineJob, Job, Threads
from .monitoring import Health, Metrics
from .replies import ChatWriter, ChoicesReply, CompletionWriter, Reply
from .responses_body import NO_STATE, ResponsesBody
from .responses_reply import ResponseReply
from .settings import ServerSettings
from .strategy import StrategyRunner
from .wire import ApiError, json_response

_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
# Where TensorRT-LLM's worker posts, now and in its earlier versions.
_UPSTREAM_TOKENIZE = ("/_internal/tokenize", "/v1/tokenize")
_UPSTREAM_CACHE_HINTS = (
    "/_control/kv_cache/truncate",
    "/_control/kv_cache/truncate_tokens",
    "/v1/kv_cache_hints",
)


def create_app(
    llm: LLM,
    settings: ServerSettings,
    setup: Setup,
    strategies: StrategyRunner,
    threads: Threads,
    health: Health,
) -> FastAPI:
    admission = Admission(settings)
    metrics = Metrics(llm, admission, health)
    routes = _Routes(llm, settings, setup, strategies, threads, admission, health)

    # No generated pages: they would have browsers load scripts from elsewhere.
    app = FastAPI(openapi_url=None, telemetry=_NO_TELEMETRY)
    app.add_middleware(Gateway, settings=settings, metrics=metrics)
    if settings.allowed_origins:
        # Outside the gateway: a browser's preflight has no key, and a page must see refusals too.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("Retry-After",),
        )
    app.add_exception_handler(HTTPException, _unknown_route)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/responses")(routes.responses)
    app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])(_stored_response)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    for path in ("/tokenize", *_UPSTREAM_TOKENIZE):
        app.post(path)(routes.tokenize)
    for path in _UPSTREAM_CACHE_HINTS:
        app.post(path)(routes.cache_hint)
    app.post("/detokenize")(routes.detokenize)
    app.get("/tokenizer_info")(routes.tokenizer_info)
    app.get("/health")(routes.health)
    app.get("/metrics")(metrics.response)
    return app


class _Routes:
    def __init__(
        self,
        llm: LLM,
        settings: ServerSettings,
        setup: Setup,
        strategies: StrategyRunner,
        threads: Threads,
        admission: Admission,
        health: Health,
    ) -> None:
        self._llm = llm
        self._name = settings.model_name
        self._setup = setup
        self._strategies = strategies
        self._threads = threads
        self._admission = admission
        self._health = health
        self._created = int(time.time())

    async def completions(self, request: Request) -> Response:
        body = await self._parse(CompletionBody, request)
        prompts = await self._threads.if_large(request.state.body, lambda _: body.prompts())
        params = body.sampling_params(
            self._setup,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )

        def start() -> Reply:
            encoded = [list(self._llm.router.encode(each)) for each in prompts]
            body.check_scores(sum(map(len, encoded)))
            job = EngineJob(self._llm, encoded, params, streaming=body.stream)
            writer = CompletionWriter(body, self._llm.tokenizer, job.prompt_ids)
            return ChoicesReply(job, body, writer, self._name)

        return await self._generate(request, start, body.stream, len(prompts) * body.n)

    async def chat(self, request: Request) -> Response:
        body = await self._parse(ChatBody, request)
        writer = ChatWriter(body, self._llm.tokenizer)
        return await self._converse(
            request, body, lambda job: ChoicesReply(job, body, writer, self._name)
        )

    async def responses(self, request: Request) -> Response:
        body, tokenizer = await self._parse(ResponsesBody, request), self._llm.tokenizer
        chat = await self._threads.if_large(request.state.body, lambda _: body.as_chat())
        return await self._converse(
            request, chat, lambda job: ResponseReply(job, body, tokenizer, self._name)
        )

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return json_response(self._model_card())

    async def tokenize(self, request: Request) -> Response:
        body = await self._parse(TokenizeBody, request)
        if (special := body.add_special_tokens) is None:
            # Upstream counts the pieces of a conversation.
            special = request.scope["path"] not in _UPSTREAM_TOKENIZE
        tokens = await self._on_thread(
            request, lambda: self._llm.tokenizer.encode(body.prompt, add_special_tokens=special)
        )
        limit = self._llm.model_info.max_seq_len
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": limit})

    async def detokenize(self, request: Request) -> Response:
        body = await self._parse(DetokenizeBody, request)
        size = self._llm.model_info.vocab_size
        if (highest := max(body.tokens, default=0)) >= size:
            message = f"tokens holds token id {highest}, but the vocabulary has {size} tokens"
            raise ApiError(400, message, param="tokens")
        text = await self._on_thread(request, lambda: self._llm.tokenizer.decode(body.tokens))
        return json_response({"prompt": text})

    async def tokenizer_info(self) -> Response:
        tokenizer = self._llm.tokenizer
        ids = {"bos_token": tokenizer.bos_token_id, "eos_token": tokenizer.eos_token_id}
        tokens = {role: None if id is None else tokenizer.decode([id]) for role, id in ids.items()}
        return json_response({**tokens, "chat_template": tokenizer.chat_template})

    async def cache_hint(self, request: Request) -> Response:
        # Pages that no request holds are already the first to be reused.
        await self._parse(CacheHintBody, request)
        return json_response({"status": "ok"})

    async def health(self) -> Response:
        self._health.require()
        return json_response({"status": "ok"})

    async def _converse(
        self, request: Request, body: ChatBody, reply_to: Callable[[Job], Reply]
    ) -> Response:
        # First, since no method should be made for a number that is out of all proportion.
        self._admission.check_size(body.n, body.samples or 1)
        strategy, samples = self._strategies.choose(body)

        def start() -> Reply:
            if strategy is not None:
                return reply_to(self._strategies.start(strategy, body))
            logprobs = body.top_logprobs if body.logprobs else None
            llm, params = self._llm, body.sampling_params(self._setup, logprobs=logprobs)
            chat = prepare_chat(
                llm.tokenizer, sampling_params=params, **body.chat_options(self._setup)
            )
            prompts = [chat.prompt.encode(llm.tokenizer, llm.model_info.max_seq_len)]
            return reply_to(
                EngineJob(
                    llm, prompts, chat.params, streaming=body.stream, new_parser=chat.new_parser
                )
            )

        return await self._generate(request, start, body.stream, body.n, samples)

    async def _generate(
        self,
        request: Request,
        start: Callable[[], Reply],
        stream: bool,
        choices: int,
        samples: int = 1,
    ) -> Response:
        self._health.require()
        cleanup: ExitStack = request.state.cleanup
        cleanup.enter_context(self._admission.admit(choices, samples))
        starting = self._threads.submit_for(request.state.body, start)
        # A thread cannot be cancelled, so the job of a client that left is aborted once it exists.
        cleanup.callback(starting.add_done_callback, _abort)
        reply = await asyncio.wrap_future(starting)
        request.state.connection.backlog = reply.job.backlog
        return await reply.response(self._threads, stream=stream)

    async def _on_thread(self, request: Request, work: Callable[[], Any]) -> Any:
        with self._admission.admit(1):
            return await asyncio.wrap_future(self._threads.submit_for(request.state.body, work))

    async def _parse(self, kind: type[BodyT], request: Request) -> BodyT:
        body = await self._threads.if_large(request.state.body, partial(parse_body, kind))
        if body.model:
            self._check_model(body.model)
        return body

    def _check_model(self, name: str) -> None:
        if name != self._name:
            message = f"there is no model {name!r}: this server has {self._name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _model_card(self) -> dict[str, Any]:
        return {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "scaffold_cpu",
            "max_model_len": self._llm.model_info.max_seq_len,
            # So that `--base-url` runs with the defaults of a local run.
            "scaffold_cpu": {name: self._setup.defaults[name] for name in ("sampling", "thinks")},
        }


def _abort(starting: "Future[Reply]") -> None:
    if not starting.cancelled() and starting.exception() is None:
        starting.result().job.abort()


async def _stored_response() -> Response:
    raise ApiError(404, f"no response is stored: {NO_STATE}")


async def _unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    return ApiError(error.status_code, message, headers=error.headers).response()
