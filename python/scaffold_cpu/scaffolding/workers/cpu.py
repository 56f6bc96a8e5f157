"""`CpuWorker` and `RayWorker`: tasks on our own engine, here or as replicas."""

import asyncio
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from scaffold_cpu import LLM, EngineStats, GenerationStep, RequestError, SamplingParams, Tokenizer
from scaffold_cpu.engine import EngineOptions, ModelName, brief_identity
from scaffold_cpu.llm import Prompt
from scaffold_cpu.records import checked_params, no_states, require_positive, with_state
from scaffold_cpu.text import ReplyParser, Split, prepare_chat

from ..runtime.worker import logits_for
from ..tasks.prompts import prompt_of
from ..tasks.task import (
    ChatTask,
    DropKVCacheTask,
    GenerationTask,
    RewardTask,
    TaskStatus,
    TokenizeTask,
    message_dicts,
)
from .model import Generation, ModelWorker, tool_options

_log = logging.getLogger(__name__)

# Shorter texts take less time to tokenise than a trip to another thread.
_LONG_TEXT_CHARACTERS = 4096
_GPU_OPTIONS = (
    "backend",
    "kv_cache_free_gpu_memory_fraction",
    "disable_overlap_scheduler",
    "scheduler_config",
)


class CpuWorker(ModelWorker):
    """Serves a generator or a reward model, from any event loop.

    `model` is an `LLM`, which the worker leaves running, or anything that `LLM` takes, with its
    `options`. `sampling_params` supplies whatever a task has not set. Upstream's
    `(llm, tokenizer)` works too: a `tokenizer` that is not a model's name is kept for controllers.
    """

    def __init__(
        self,
        model: LLM | ModelName | EngineOptions | None = None,
        tokenizer: Any = None,
        *,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(sampling_params)
        source: Any = options.pop("llm", model)
        if isinstance(tokenizer, str | os.PathLike):
            options["tokenizer"], tokenizer = tokenizer, None
        self.own_llm = not isinstance(source, LLM)
        if options and not self.own_llm:
            raise RequestError(
                f"{', '.join(options)} cannot apply to an LLM that is loaded already"
            )
        self.llm: LLM = LLM(source, **options) if self.own_llm else source
        self.tokenizer: Tokenizer = self.llm.tokenizer if tokenizer is None else tokenizer
        self.head = self.llm.model_info.head

    @classmethod
    def init_with_new_llm(
        cls, model_dir: str | os.PathLike[str], backend: str | None = None, **options: Any
    ) -> "CpuWorker":
        """Upstream's constructor. Its GPU options are accepted and logged."""
        options["backend"] = backend
        for name in _GPU_OPTIONS:
            if (value := options.pop(name, None)) is not None:
                _log.info("%s=%r has no effect on a CPU", name, value)
        return cls(model_dir, **options)

    def convert_task_params(self, task: GenerationTask) -> SamplingParams:
        """The task's sampling settings, laid over the worker's."""
        return checked_params(replace(self.sampling_params, **self._settings_for(task)))

    def identity(self) -> dict[str, Any]:
        """`kv_tokens` is how much of one sample the KV cache holds. None is the whole context."""
        info = self.llm.model_info
        capacity = info.kv_tokens if info.kv_tokens < info.max_seq_len else None
        return {**self._identity, "kv_tokens": capacity}

    @cached_property
    def _identity(self) -> dict[str, str]:
        """It hashes local weights, and a server's probe asks at each request."""
        return brief_identity(self.llm.router.options)

    def stats(self) -> EngineStats:
        return self.llm.stats()

    def shutdown(self) -> None:
        if self.own_llm:
            self.llm.shutdown()

    async def _generate(self, task: GenerationTask) -> TaskStatus:
        if self.llm.model_info.num_labels is None:
            await (await self._start(task)).finish(task)
            return TaskStatus.SUCCESS
        await self._score(task)
        if task.output_str is None and task.output_tokens is None:
            task.output_str, task.output_tokens = "", []
        return TaskStatus.SUCCESS

    async def _start(self, task: GenerationTask) -> Generation:
        params, prompt = self.convert_task_params(task), prompt_of(task)
        if params.stop_in_thinking is None:
            params = replace(params, stop_in_thinking=_only_separates_steps(params.stop))
        start = partial(_EngineGeneration, self, prompt, params)
        # Compiling a grammar or tokenising a long text must not hold up the event loop.
        return (
            await asyncio.to_thread(start)
            if params.guided_decoding or _is_long(prompt)
            else start()
        )

    async def _start_chat(self, task: ChatTask) -> Generation:
        messages, params = message_dicts(task.messages), self.convert_task_params(task)

        def start() -> Generation:
            chat = prepare_chat(self.llm.tokenizer, messages, params, **tool_options(task))
            token_ids = chat.prompt.encode(self.llm.tokenizer, self.llm.model_info.max_seq_len)
            return _EngineGeneration(self, token_ids, chat.params, chat.new_parser())

        return await asyncio.to_thread(start)

    async def _score(self, task: Any) -> TaskStatus:
        """Run a reward model over the task's input and output, which stay as they are."""
        if self.llm.model_info.num_labels is None:
            raise RequestError("a RewardTask needs a reward model, but this one is a generator")
        prompt = prompt_of(task)
        if answer := getattr(task, "output_str", None):
            if task.input_str is None:
                raise RequestError("scoring needs input_str: models do not share token ids")
            prompt = task.input_str + answer
        first = getattr(task, "logits_from", None)
        params = SamplingParams(max_tokens=1, return_context_logits=True, logits_from=first)
        encode = self.llm.router.encode
        token_ids = await asyncio.to_thread(encode, prompt) if _is_long(prompt) else encode(prompt)
        result = await self.llm.generate_async(token_ids, params)
        task.context_logits = logits_for(task, result.context_logits)
        computed = len(token_ids) - result.cached_tokens
        task.prefill_tokens = getattr(task, "prefill_tokens", 0) + computed
        task.cached_tokens = getattr(task, "cached_tokens", 0) + result.cached_tokens
        return TaskStatus.SUCCESS

    async def _tokenize(self, task: TokenizeTask) -> TaskStatus:
        text = task.content or ""
        token_ids = await asyncio.to_thread(self.tokenizer.encode, text, add_special_tokens=False)
        task.token_count = len(token_ids)
        return TaskStatus.SUCCESS

    async def _drop_kv_cache(self, task: DropKVCacheTask) -> TaskStatus:
        # Pages that no request holds are already the first to be reused.
        return TaskStatus.SUCCESS

    task_handlers = ModelWorker.task_handlers | {
        GenerationTask: _generate,
        RewardTask: _score,
        TokenizeTask: _tokenize,
        DropKVCacheTask: _drop_kv_cache,
    }


class ReplicaStatus(NamedTuple):
    host: str
    pid: int
    alive: bool
    stats: EngineStats


class RayWorker(CpuWorker):
    """A `CpuWorker` whose engine is `replicas` Ray actors. `options` apply to each of them.

    `address` names a Ray cluster. Without one it uses the Ray that the program is connected to,
    or else starts one on this machine, which stops with the worker. A `sample_store` is kept
    by this process, in front of them all.
    """

    def __init__(
        self,
        model: ModelName,
        *,
        replicas: int,
        address: str | None = None,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        sample_store: ModelName | None = None,
        **options: Any,
    ) -> None:
        require_positive(replicas=replicas)
        if isinstance(model, LLM):
            raise RequestError("each replica loads the model itself: give its name, not an LLM")
        each = EngineOptions.of(model, options | {"sample_store": sample_store})
        spread = replace(each, replicas=replicas, ray_address=address)
        super().__init__(spread, sampling_params=sampling_params)
        engine: Any = self.llm.router.engine
        self._replicated = getattr(engine, "inner", engine)

    def replica_status(self) -> list[ReplicaStatus]:
        """Where each replica runs, and its statistics. `llm.stats()` gives their sum."""
        return [
            ReplicaStatus(link.actor.loaded.host, link.actor.loaded.pid, link.alive, link.stats)
            for link in self._replicated.links
        ]


class _EngineGeneration(Generation):
    """Reads one request's steps. Dropping it aborts the request."""

    token_ids: list[int]

    def __init__(
        self,
        worker: CpuWorker,
        prompt: Prompt,
        params: SamplingParams,
        parser: ReplyParser | None = None,
    ) -> None:
        super().__init__(worker.end_strings)
        self._router, self._parser = worker.llm.router, parser
        (self._mailbox,) = self._router.submit([(prompt, params)], streaming=True)
        request = self._mailbox.request
        self._echoes = not params.exclude_input_from_output
        self.text = self._router.echo(self._mailbox, params)
        self.token_ids = request.prompt if self._echoes else []
        self.logprobs, self.cumulative_logprob = None if params.logprobs is None else [], 0.0
        self.request_id, self.prompt_tokens = str(request.id), request.prompt_tokens
        self._first_step = GenerationStep(request_id=request.id, index=0)
        self._states = no_states(request.hidden_layers, worker.llm.model_info)
        self._reply_start, self._in_thinking = 0, request.begins_in_thinking

    @property
    def finished(self) -> bool:
        return self._mailbox.exhausted

    async def _receive(self, num_tokens: int) -> None:
        if num_tokens:
            await self._mailbox.wait_async(num_tokens)
        pieces, length = [self.text], len(self.text)
        for step in self._take(num_tokens or math.inf):
            token_ids = [] if step.token_id is None else [step.token_id]
            self.token_ids += token_ids
            self.cumulative_logprob = (self.cumulative_logprob or 0.0) + (step.log_prob or 0.0)
            if token_ids and self.logprobs is not None:
                self.logprobs.append(step.top_logprobs or {})
            self._states = with_state(self._states, step)
            self.finish_reason, self.stop_reason = step.finish_reason, step.stop_reason
            self._reply_start = length + step.thinking if step.thinking else self._reply_start
            self._in_thinking, length = step.in_thinking, length + len(step.text)
            pieces.append(
                self._parsed(self._parser, step, token_ids) if self._parser else step.text
            )
        self.text = "".join(pieces)
        self._mailbox.raise_if_failed()

    def _parsed(self, parser: ReplyParser, step: GenerationStep, token_ids: list[int]) -> str:
        text = parser.feed(step.text, token_ids, final=step.is_final)
        self.reasoning += parser.new_reasoning
        self.tool_calls, self.reasoning_tokens = parser.tool_calls, parser.reasoning_tokens
        if self.finish_reason == "stop" and self.tool_calls:
            self.finish_reason = "tool_calls"
        return text

    async def _abort(self) -> None:
        self._mailbox.cancel()
        await self._mailbox.wait_async(math.inf)
        self._take(math.inf)

    def _take(self, limit: float) -> list[GenerationStep]:
        steps = self._mailbox.take(limit)
        self.totals["generated_tokens"] += sum(step.token_id is not None for step in steps)
        if steps and (cached := steps[0].cached_tokens) is not None:
            self._first_step, computed = steps[0], self._mailbox.request.prompt_tokens - cached
            self.totals |= {"prefill_tokens": computed, "cached_tokens": cached}
        return steps

    def _split(self) -> Split | None:
        # A chat's text is the reply alone, and an echoed prompt brings markers of its own.
        if self._parser or self._echoes:
            return None
        start = len(self.text) if self._in_thinking else self._reply_start
        return Split(self.text, start, self._in_thinking)

    def _fill(self, task: GenerationTask) -> None:
        super()._fill(task)
        request, first = self._mailbox.request, self._first_step
        task.output_str = None if task.skip_detokenizer else self.text
        task.was_greedy = request.is_greedy
        task.began_thinking = request.begins_in_thinking and not self._echoes
        task.context_logits = logits_for(task, first.context_logits)
        task.hidden_states, task.prompt_hidden_states = self._states, first.prompt_hidden_states
        if first.prompt_logprobs is not None:
            task.customized_result_fields["prompt_logprobs"] = first.prompt_logprobs


def _is_long(prompt: Prompt) -> bool:
    return isinstance(prompt, str) and len(prompt) >= _LONG_TEXT_CHARACTERS


def _only_separates_steps(stop: object) -> bool:
    """White space is how a search cuts the thinking into steps. Any other stop is for the reply."""
    return not "".join(
        map(str, stop) if isinstance(stop, list | tuple) else str(stop or "")
    ).strip()
