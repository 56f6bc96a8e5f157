"""Text in, results out: the front that most programs use."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, overload

import numpy as np

from scaffold_cpu._native import MAX_UNFINISHED_SAMPLES, RequestError
from scaffold_cpu.engine import EngineOptions, LoadedModel, ModelName, start_engine
from scaffold_cpu.records import EngineStats, ModelInfo, SamplingParams, checked_params
from scaffold_cpu.text import Tokenizer, prepare_chat

from .result import GenerationResult
from .router import Router

Prompt = str | Sequence[int]


class LLM:
    """A loaded model that serves any number of threads and event loops at once.

    It takes the same arguments as `Looper`.
    """

    result_class: ClassVar[type[GenerationResult]] = GenerationResult

    def __init__(self, model: ModelName | EngineOptions | LoadedModel, **options: Any) -> None:
        self.router = Router(start_engine(model, options))
        """For the package's own readers of steps: the workers and the server."""

    @property
    def tokenizer(self) -> Tokenizer:
        return self.router.tokenizer

    @property
    def model_info(self) -> ModelInfo:
        return self.router.info

    # A string is also a sequence of strings, so the order of these overloads matters.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompts: Prompt, sampling_params: SamplingParams | None = None
    ) -> GenerationResult: ...

    @overload
    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[GenerationResult]: ...

    def generate(
        self, prompts: Any, sampling_params: Any = None
    ) -> GenerationResult | list[GenerationResult]:
        """Finish one prompt, or a list of them in order. A list is accepted or refused whole.

        With a list, `sampling_params` may be a list of the same length.
        """
        if not is_batch(prompts):
            return self.generate_async(prompts, sampling_params).result()
        if len(prompts) > MAX_UNFINISHED_SAMPLES:
            # The engine would refuse them too, but only after each had been encoded and copied.
            raise RequestError(
                f"got {len(prompts)} prompts, but the queue holds {MAX_UNFINISHED_SAMPLES} at most"
            )
        if not isinstance(sampling_params, list | tuple):
            sampling_params = [sampling_params] * len(prompts)
        elif len(sampling_params) != len(prompts):
            raise RequestError(
                f"got {len(sampling_params)} sampling_params for {len(prompts)} prompts"
            )
        results = self._start(prompts, sampling_params, streaming=False)
        try:
            return [result.result() for result in results]
        except BaseException:
            for result in results:
                result.abort()
            raise

    def generate_async(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
    ) -> GenerationResult:
        """Start one prompt and return its result at once. No event loop is needed."""
        return self._start([prompt], [sampling_params], streaming=streaming)[0]

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        allow_special_tokens: bool = False,
    ) -> GenerationResult:
        """Answer a conversation, through the model's chat template.

        Messages and the tool options are written as for OpenAI's chat route. Each output has
        the reply's `reasoning_content` and `tool_calls` apart from its `text`. What users and
        tools wrote stays text, unless `allow_special_tokens` lets it spell control tokens.
        """
        return self.chat_async(
            messages,
            sampling_params,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
            allow_special_tokens=allow_special_tokens,
        ).result()

    def chat_async(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        allow_special_tokens: bool = False,
        streaming: bool = False,
    ) -> GenerationResult:
        """Start answering a conversation and return the result at once."""
        chat = prepare_chat(
            self.tokenizer,
            messages,
            sampling_params,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
            allow_special_tokens=allow_special_tokens,
        )
        token_ids = chat.prompt.encode(self.tokenizer, self.model_info.max_seq_len)
        result = self.generate_async(token_ids, chat.params, streaming)
        result._read_as_chat(chat.new_parser)
        return result

    def stats(self) -> EngineStats:
        return self.router.engine.stats()

    def shutdown(self) -> None:
        """Fail the requests in flight and free the model. Repeated calls do nothing."""
        self.router.shutdown()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __deepcopy__(self, memo: dict[int, Any]) -> "LLM":
        return self  # So that the clones of a controller share it.

    def _start(
        self, prompts: Sequence[Prompt], given: Sequence[SamplingParams | None], *, streaming: bool
    ) -> list[GenerationResult]:
        all_params = list(map(checked_params, given))
        mailboxes = self.router.submit(zip(prompts, all_params, strict=True), streaming=streaming)
        return [
            self.result_class(
                self.router,
                mailbox,
                mailbox.request.prompt,
                params,
                echoed_text=self.router.echo(mailbox, params),
                streaming=streaming,
            )
            for mailbox, params in zip(mailboxes, all_params, strict=True)
        ]


def is_batch(prompts: object) -> bool:
    if isinstance(prompts, np.ndarray):
        return prompts.ndim > 1 or prompts.dtype.kind in "UO"
    if not isinstance(prompts, list | tuple):
        return False
    return not (prompts and isinstance(prompts[0], numbers.Number))
