"""Answers chat requests with a scaffolding controller, such as a vote."""

import json
from bisect import bisect_left
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from scaffold_cpu import LLM, SamplingParams, Tokenizer
from scaffold_cpu.answers import CallExtractor
from scaffold_cpu.scaffolding import (
    STRATEGY_NAMES,
    Conversation,
    CpuWorker,
    NativeGenerationController,
    NativeRewardController,
    ScaffoldingLlm,
    ScaffoldingResult,
    Setup,
    Strategy,
    answer_in,
    check_seed,
    derive_seed,
    text_or_ids,
    with_conversation,
)
from scaffold_cpu.text import PreparedChat, for_template, markers_of, prepare_chat

from .bodies import ChatBody, refusal
from .jobs import Threads, Update, Usage


class StrategyRunner:
    """Runs the server's own strategy, if it has one, and the built-in ones that requests choose."""

    def __init__(self, setup: Setup, worker: CpuWorker, threads: Threads) -> None:
        self._setup, self._worker, self._default = setup, worker, setup.strategy
        # Requests for a built-in method bring their own controller, which costs nothing to build.
        scorer = setup.reward_model.worker(worker) if setup.reward_model else worker
        workers = {
            NativeGenerationController.WorkerTag.GENERATION: worker,
            NativeRewardController.WorkerTag.REWARD: scorer,
        }
        self._llm = self._own_llm = ScaffoldingLlm(NativeGenerationController(), workers)
        self._llm.loop.set_default_executor(threads)
        if self._default is not None:
            # Only once, since a factory may load models. Its workers might block all our threads.
            own = setup.build(self._default, worker)
            if self._default.name not in STRATEGY_NAMES:
                self._own_llm = ScaffoldingLlm(*own)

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
            strategy = self._setup.varied(name, body.samples)
        except ValueError as error:
            raise refusal("strategy" if body.samples is None else "samples", str(error)) from None
        return strategy, strategy.samples or 1

    def start(self, strategy: Strategy, body: ChatBody) -> "StrategyJob":
        if body.logprobs:
            raise refusal("logprobs", "not offered with a strategy")
        setup, tokenizer = self._setup, self._worker.tokenizer
        overrides, asked = body.sampling_settings(), body.chat_options(setup)
        chat = prepare_chat(tokenizer, sampling_params=SamplingParams(**overrides), **asked)
        if chat.params.guided_decoding is not None:
            overrides["guided_decoding"] = chat.params.guided_decoding
        check_seed(seed := overrides.pop("seed", setup.sampling.get("seed")))
        implied: dict[str, Any] = setup.implied_limits(overrides, thinks=chat.may_think)
        if chat.hide_special_of is not None:
            # The parser does the skipping, so that it sees the markers of calls.
            overrides.pop("skip_special_tokens", None)
            implied["skip_special_tokens"] = False

        token_ids = chat.prompt.encode(tokenizer, self._worker.llm.model_info.max_seq_len)
        variables = asked["chat_template_kwargs"]
        conversation = Conversation(for_template(asked["messages"]), template_options=variables)
        prompt = with_conversation(
            text_or_ids(tokenizer, chat.prompt.text, token_ids), conversation
        )
        llm, controller = self._own_llm, None
        if strategy.name in STRATEGY_NAMES:
            if chat.format.use.tools:
                strategy = strategy.varied(extract_answer=CallExtractor(chat))
            llm, (controller, _) = self._llm, setup.build(strategy, self._worker)
        results = [
            llm.submit(
                prompt, seed=each, controller=controller, overrides=overrides, implied=implied
            )
            for each in [seed, *(derive_seed(seed, [index]) for index in range(1, body.n))]
        ]
        return StrategyJob(results, chat, tokenizer, len(token_ids))

    def close(self) -> None:
        self._llm.shutdown()
        self._own_llm.shutdown(shutdown_workers=True)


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
            ending: Any = "tool_calls" if parser.tool_calls else "stop"
            yield Update(
                index=index,
                text=text,
                token_ids=token_ids,
                finish_reason="length" if output.finish_reason == "length" else ending,
                reasoning_content=parser.new_reasoning,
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


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A controller may report anything: other objects become text, and infinities null."""
    text = json.dumps(metadata, default=str, skipkeys=True)
    return dict(json.loads(text, parse_constant=lambda _: None))
