"""Answers chat requests with a scaffolding controller, such as a vote."""

import json
from bisect import bisect_left
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from scaffold_cpu import LLM, RequestError, SamplingParams, Tokenizer
from scaffold_cpu.scaffolding import (
    Controller,
    CpuWorker,
    GenerationTask,
    ScaffoldingLlm,
    ScaffoldingOutput,
    ScaffoldingResult,
    Strategy,
)
from scaffold_cpu.scaffolding.answers.calls import ballot_for
from scaffold_cpu.scaffolding.defaults import DEFAULT_THINKING_TOKENS
from scaffold_cpu.scaffolding.methods import METHOD_WITH_SCORER
from scaffold_cpu.scaffolding.runtime.controller import Step
from scaffold_cpu.scaffolding.runtime.llm import submit
from scaffold_cpu.scaffolding.runtime.seeds import check_seed, derive_seed
from scaffold_cpu.scaffolding.strategies import STRATEGY_NAMES, answer_in
from scaffold_cpu.scaffolding.tasks.conversation import Conversation, with_conversation
from scaffold_cpu.scaffolding.tasks.prompts import text_or_ids
from scaffold_cpu.scaffolding.tasks.task import SETTING_FIELDS, Prompt, is_set
from scaffold_cpu.server.protocol import ChatBody
from scaffold_cpu.server.protocol.base import refusal
from scaffold_cpu.server.settings import RequestDefaults
from scaffold_cpu.server.work.jobs import Update, Usage
from scaffold_cpu.server.work.threads import Threads
from scaffold_cpu.text.chat import PreparedChat, prepare_chat
from scaffold_cpu.text.chat.conversation import for_template
from scaffold_cpu.text.chat.reply import Thinking
from scaffold_cpu.text.thinking import markers_of


class StrategyRunner:
    """Runs the server's own strategy, and the built-in ones that requests choose.

    Those are variations of `base`, with its settings and its scorer. If it `is_default`, it
    also answers the requests that choose none.
    """

    def __init__(
        self,
        base: Strategy,
        worker: CpuWorker,
        threads: Threads,
        *,
        is_default: bool,
        seed: int | None,
    ) -> None:
        self._base = base
        self._default = base if is_default else None
        self._worker = worker
        self._seed = seed
        self._tokenizer = worker.tokenizer
        self._max_seq_len = worker.llm.model_info.max_seq_len
        self._worker_params = worker.sampling_params
        self._operator_settings = base.settings()
        # Only once, since a factory may load models. A built-in method costs nothing to build.
        self._own_controller, own_workers = base.build(worker)
        _, workers = base.varied(METHOD_WITH_SCORER).build(worker)
        self._llm = self._own_llm = ScaffoldingLlm(_PerRequest(), workers)
        # Not for a factory's workers, which might block all of them.
        self._llm.loop.set_default_executor(threads)
        if base.name not in STRATEGY_NAMES:
            self._own_llm = ScaffoldingLlm(_PerRequest(), own_workers)

    def engines(self) -> set[LLM]:
        workers = (*self._llm.workers.values(), *self._own_llm.workers.values())
        return {worker.llm for worker in workers if isinstance(worker, CpuWorker)}

    def choose(self, body: ChatBody) -> tuple[Strategy | None, int]:
        """The strategy of a request, and how many places each of its choices takes in the queue."""
        if body.strategy is None and body.samples is None:
            return self._default, 1
        name = body.strategy or (self._default.name if self._default else None)
        if name not in STRATEGY_NAMES:
            raise refusal("samples", f"needs a strategy, one of {', '.join(STRATEGY_NAMES)}")
        if body.strategy == "greedy" and body.temperature:
            raise refusal("temperature", "the strategy greedy does not sample")
        try:
            strategy = self._base.varied(name, body.samples)
        except ValueError as error:
            raise refusal("strategy" if body.samples is None else "samples", str(error)) from None
        return strategy, strategy.samples or 1

    def start(self, strategy: Strategy, body: ChatBody, defaults: RequestDefaults) -> "StrategyJob":
        if body.logprobs:
            raise refusal("logprobs", "not offered with a strategy")
        settings = body.sampling_settings()
        asked = body.chat_options(defaults)
        chat = prepare_chat(self._tokenizer, sampling_params=SamplingParams(**settings), **asked)
        implied = self._implied_limits(settings, chat.format.thinking is not Thinking.UNEXPECTED)
        if chat.params.guided_decoding is not None:
            settings["guided_decoding"] = chat.params.guided_decoding
        if chat.hide_special_of is not None:
            settings["skip_special_tokens"] = False

        token_ids = chat.prompt.encode(self._tokenizer, self._max_seq_len)
        messages, variables = for_template(asked["messages"]), asked["chat_template_kwargs"]
        conversation = Conversation(messages, template_options=variables)
        prompt = with_conversation(
            text_or_ids(self._tokenizer, chat.prompt.text, token_ids), conversation
        )
        check_seed(seed := settings.pop("seed", self._seed))
        seeds = [seed, *(derive_seed(seed, [index]) for index in range(1, body.n))]
        llm, controller = self._own_llm, self._own_controller
        if strategy.name in STRATEGY_NAMES:
            llm = self._llm
            controller, _ = strategy.varied(
                extract_answer=ballot_for(chat, conversation.question)
            ).build(self._worker)
        options = {"controller": controller, "settings": settings, "implied": implied}
        results = [submit(llm, prompt, options, seed=seed) for seed in seeds]
        return StrategyJob(results, chat, self._tokenizer, len(token_ids))

    def shutdown(self) -> None:
        self._llm.shutdown()
        self._own_llm.shutdown(shutdown_workers=True)

    def _implied_limits(self, settings: Mapping[str, Any], thinks: bool) -> dict[str, Any]:
        """The worker's two limits were chosen together, for a request that changes neither."""
        total, thinking = self._worker_params.max_tokens, self._worker_params.max_thinking_tokens
        if "max_tokens" in settings:
            is_chosen = "max_thinking_tokens" in {**self._operator_settings, **settings}
            return {} if is_chosen or thinking is None else {"max_thinking_tokens": None}
        if total is None:
            return {}
        if (asked := settings.get("max_thinking_tokens")) is not None:
            room = total - (thinking or 0)
            return {"max_tokens": asked + (room if room > 0 else total)}
        if thinks and thinking is None and "max_tokens" not in self._operator_settings:
            # The request has turned on what the server has off.
            budget = DEFAULT_THINKING_TOKENS
            return {"max_thinking_tokens": budget, "max_tokens": budget + total}
        return {}


class StrategyJob:
    """A choice has a single update: no text is the answer until the controller has chosen."""

    is_incremental = False

    def __init__(
        self,
        results: Sequence[ScaffoldingResult],
        chat: PreparedChat,
        tokenizer: Tokenizer,
        prompt_tokens: int,
    ) -> None:
        self._results = results
        self._chat = chat
        self._tokenizer = tokenizer
        self._prompt_tokens = prompt_tokens
        self._reasoning_tokens = 0

    async def updates(self) -> AsyncGenerator[Update, None]:
        for index, result in enumerate(self._results):
            output = answer_in(await result)
            parser, token_ids = self._chat.new_parser(), list(output.token_ids or ())
            text = parser.feed(output.text, token_ids, final=True)
            if parser.new_reasoning:
                self._reasoning_tokens += self._count_thinking(token_ids)
            # A controller that stops a sample early has its answer all the same.
            ending = "tool_calls" if parser.tool_calls else "stop"
            yield Update(
                index=index,
                text=text,
                token_ids=token_ids,
                finish_reason="length" if output.finish_reason == "length" else ending,
                reasoning=parser.new_reasoning,
                tool_calls=parser.tool_calls,
                metadata=_as_json(result.metadata),
            )

    def usage(self) -> Usage:
        generated = sum(result.generated_tokens for result in self._results)
        return Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=generated,
            reasoning_tokens=self._reasoning_tokens,
        )

    def backlog(self) -> int:
        return 0

    def abort(self) -> None:
        for result in self._results:
            result.abort()

    def _count_thinking(self, token_ids: list[int]) -> int:
        def is_closed(count: int) -> bool:
            return markers_of(self._tokenizer).end in self._tokenizer.decode(token_ids[:count])

        return bisect_left(range(len(token_ids)), True, key=is_closed)


class _PerRequest(Controller):
    """Puts a request's sampling settings on the task that its controller starts from."""

    def generate(
        self, prompt: Prompt, **kwargs: Any
    ) -> Generator[Step, None, ScaffoldingOutput | None]:
        controller: Controller = kwargs["controller"].clone()
        settings: Mapping[str, Any] = kwargs["settings"]
        if type(controller).generate is not Controller.generate:
            # That one is asked for by the parser, which can do without it.
            if unusable := [name for name in settings if name != "skip_special_tokens"]:
                raise RequestError(
                    f"this strategy makes its own tasks, so it cannot use {', '.join(unusable)}"
                )
            return (yield from controller.generate(prompt))
        # Nobody asked for these, so a strategy with tasks of its own does without them.
        settings = {**kwargs["implied"], **settings}
        task = replace(
            GenerationTask.create_from_prompt(prompt),
            **{name: value for name, value in settings.items() if name in SETTING_FIELDS},
        )
        # The rest, with any value such as `stop=[]` that counts as unset in a field.
        task.custom_sampling_params = {n: v for n, v in settings.items() if not is_set(task, n)}
        yield from controller.process([task])
        return task.create_scaffolding_output()


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A controller may report anything: other objects become text, and infinities null."""
    text = json.dumps(metadata, default=str, skipkeys=True)
    return dict(json.loads(text, parse_constant=lambda _: None))
