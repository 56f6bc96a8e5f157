"""Tasks: the plain data that controllers yield and workers fill in."""

import copy
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, fields
from enum import Enum
from itertools import takewhile
from typing import Any

from scaffold_cpu.llm import Prompt
from scaffold_cpu.text import Split, ends_in_thinking, split_thinking

from .messages import SystemMessage, UserMessage, as_dict
from .prompts import Conversation, conversation_of, with_conversation


class TaskStatus(Enum):
    SUCCESS = "success"
    WORKER_NOT_SUPPORTED = "worker_not_supported"
    # Upstream's spelling comes first, so that it is the member's name there and here.
    WORKER_EXECEPTION = "worker_exception"
    WORKER_EXCEPTION = "worker_exception"


class _UnsetPenalty(float):
    """Reads as upstream's default, but is told apart from a 0 that somebody has set."""


class _UnsetStops(list[str]):
    """Likewise, until a string is added."""


class _RemovedResult:
    """`task.result`, which upstream removed: an ordinary attribute, unless `compat` supplies it."""

    stand_in: property | None = None

    def __get__(self, task: Any, owner: type | None = None) -> Any:
        if self.stand_in is not None:
            return self.stand_in.__get__(task, owner)
        if task is None or "result" not in vars(task):
            raise AttributeError("a task has no result: use output_str, output_tokens and logprobs")
        return vars(task)["result"]

    def __set__(self, task: Any, value: Any) -> None:
        if self.stand_in is None:
            vars(task)["result"] = value
        else:
            self.stand_in.__set__(task, value)


removed_result = _RemovedResult()


@dataclass
class ScaffoldingOutput:
    text: str
    token_ids: list[int]
    metadata: dict[str, Any] | None = None
    finish_reason: str | None = None
    began_thinking: bool | None = field(default=None, kw_only=True, compare=False, repr=False)
    thinking_split: Split | None = field(default=None, kw_only=True, compare=False, repr=False)

    @property
    def reply(self) -> str:
        """The text without the thinking. Empty if it ends inside the thinking."""
        return split_output(self).reply

    @property
    def thinking(self) -> str:
        return split_output(self).thinking


@dataclass
class Task:
    # The key of the worker that runs this task, in the map given to `ScaffoldingLlm`.
    worker_tag: Hashable = None
    # If set, the worker appends the output so far to the list as it goes.
    streaming_output_flag: bool = False
    streaming_output_list: list[ScaffoldingOutput] = field(default_factory=list)
    custom_input_params: dict[str, Any] | None = None
    custom_output_params: dict[str, Any] | None = None
    # Running totals over every use of this object: prompt tokens computed, and found in the cache.
    prefill_tokens: int = field(default=0, kw_only=True, compare=False)
    cached_tokens: int = field(default=0, kw_only=True, compare=False)


@dataclass
class GenerationTask(Task):
    """A prompt to continue. A sampling field that nobody has set yields to the worker's."""

    input_str: str | None = None
    # Used if there is no `input_str`, or if `skip_tokenizer` is set.
    input_tokens: list[int] | None = None
    skip_tokenizer: bool = False
    skip_detokenizer: bool = False

    max_tokens: int | None = None
    min_tokens: int | None = None
    max_thinking_tokens: int | None = field(default=None, kw_only=True)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    frequency_penalty: float = _UnsetPenalty()
    presence_penalty: float = _UnsetPenalty()
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | list[str] = field(default_factory=_UnsetStops)
    ignore_eos: bool | None = None
    echo: bool | None = None
    num_logprobs: int | None = None
    return_context_logits: bool | None = None
    # The first prompt position whose logits are wanted. What is before it can come from the cache.
    logits_from: int | None = field(default=None, kw_only=True)
    hidden_layers: list[int] | None = field(default=None, kw_only=True)
    n: int = 1
    best_of: int | None = None
    suffix: str | None = None
    user: str | None = None
    # Any `SamplingParams` fields. They override the fields above and the worker's defaults.
    custom_sampling_params: dict[str, Any] | None = None

    output_str: str | None = None
    output_tokens: list[int] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    # For each output token, a dict from token id to an object with `logprob` and `rank`.
    logprobs: list[dict[Any, Any]] | None = None
    cumulative_logprob: float | None = None
    context_logits: Any = None
    # Arrays of (tokens, `hidden_layers`, hidden size), as in `CompletionOutput` and its result.
    hidden_states: Any = field(default=None, kw_only=True, compare=False, repr=False)
    prompt_hidden_states: Any = field(default=None, kw_only=True, compare=False, repr=False)
    customized_result_fields: dict[str, Any] = field(default_factory=dict)
    # A running total over every use of this object, with tokens that a cancel threw away.
    generated_tokens: int = 0
    # Whether the worker knows that another try would give the same output.
    was_greedy: bool = field(default=False, kw_only=True)
    # Whether the prompt left the model's thinking open, if the worker knows.
    began_thinking: bool | None = field(default=None, kw_only=True)
    # Where the engine saw the reply begin. It counts only while `output_str` is that same text.
    thinking_split: Split | None = field(default=None, kw_only=True, compare=False, repr=False)
    # The seed that the worker sampled with, wherever it came from.
    used_seed: int | None = field(default=None, kw_only=True)

    # Of the last request: seconds to its first token and to its end, its size, and its id.
    ttft_s: float | None = field(default=None, kw_only=True, compare=False)
    latency_s: float | None = field(default=None, kw_only=True, compare=False)
    usage_prompt_tokens: int | None = field(default=None, kw_only=True)
    usage_completion_tokens: int | None = field(default=None, kw_only=True)
    request_id: str | None = field(default=None, kw_only=True, compare=False)
    # What `OpenaiWorker` sent, without the prompt, the messages and the tools.
    llm_request_params: dict[str, Any] | None = field(default=None, kw_only=True)

    result = removed_result

    def __getstate__(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if not _is_unset(value)}
        return {"thinking_split": None} | given

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "thinking_split" not in state:  # Before 0.2, a falsy value in these meant unset.
            state = {name: value for name, value in state.items() if name not in _FALSY or value}
        vars(self).update({"stop": _UnsetStops()} | state)

    @staticmethod
    def create_from_prompt(prompt: Prompt) -> "GenerationTask":
        if isinstance(prompt, str):
            return GenerationTask(input_str=prompt)
        return GenerationTask(input_tokens=with_conversation(list(prompt), conversation_of(prompt)))

    @property
    def conversation(self) -> Conversation | None:
        """The question and the messages behind the prompt, if `chat_prompt` made it."""
        uses_ids = self.input_str is None or self.skip_tokenizer
        return conversation_of(self.input_tokens if uses_ids else self.input_str)

    def create_scaffolding_output(self) -> ScaffoldingOutput:
        return ScaffoldingOutput(
            self.output_str or "",
            list(self.output_tokens or ()),
            dict(self.customized_result_fields) or None,
            self.finish_reason,
            began_thinking=_began_thinking(self),
            thinking_split=self.thinking_split,
        )

    def create_scaffolding_output_stream(self) -> list[ScaffoldingOutput]:
        """What a worker streamed, if no runtime took it, and then the whole output."""
        return [*self.streaming_output_list, self.create_scaffolding_output()]


@dataclass
class StreamGenerationTask(GenerationTask):
    """A generation that runs in the background. Yield it again to see more of it."""

    # How many more tokens each yield shows. 0 shows whatever exists, without waiting.
    streaming_step: int = 1
    cancel_flag: bool = False
    request_handle: Any = None
    end_flag: bool = False

    @staticmethod
    def create_from_generation_task(
        task: GenerationTask, streaming_step: int
    ) -> "StreamGenerationTask":
        stream = StreamGenerationTask()
        vars(stream).update(vars(task))
        stream.streaming_step = streaming_step
        stream.cancel_flag = stream.end_flag = False
        stream.request_handle = None
        return stream


@dataclass
class ChatTask(StreamGenerationTask):
    """A conversation. Each yield appends one whole reply to `messages`."""

    # `RoleMessage` objects or dicts.
    messages: list[Any] = field(default_factory=list)
    # `OpenAIToolDescription` objects or dicts.
    tools: list[Any] | None = None
    # Workers here always count. The flag is for upstream's, which count only on request.
    enable_token_counting: bool = False
    prompt_tokens_num: int = 0
    completion_tokens_num: int = 0
    reasoning_tokens_num: int = 0
    sub_request_markers: list[Any] = field(default_factory=list)
    unique_id: Any = None
    # "auto", "none", "required" or one function, as OpenAI's chat route takes it.
    tool_choice: str | dict[str, Any] | None = None

    @staticmethod
    def create_from_prompt(  # type: ignore[override]
        user_prompt: str | None,
        system_prompts: Iterable[Any] | str | None = None,
        tools: list[Any] | None = None,
    ) -> "ChatTask":
        prompts = [system_prompts] if isinstance(system_prompts, str) else system_prompts or ()
        messages = [SystemMessage(item) if isinstance(item, str) else item for item in prompts]
        if user_prompt is not None:
            messages.append(UserMessage(user_prompt))
        return ChatTask(messages=messages, tools=tools)

    @staticmethod
    def create_from_messages(messages: Iterable[Any], tools: list[Any] | None = None) -> "ChatTask":
        return ChatTask(messages=list(messages), tools=tools)

    @property
    def conversation(self) -> Conversation:
        """The messages up to the user's last one."""
        messages = message_dicts(self.messages)
        while messages and messages[-1]["role"] != "user":
            messages.pop()
        return Conversation(messages)

    def add_message(self, message: Any) -> None:
        self.messages.append(message)

    def add_messages(self, messages: Iterable[Any]) -> None:
        self.messages.extend(messages)

    def messages_to_dict_content(self, start_index: int = 0) -> list[dict[str, Any]]:
        return message_dicts(self.messages[start_index:])

    def last_assistant_content(self) -> str:
        replies = [item for item in map(as_dict, self.messages) if item["role"] == "assistant"]
        return (replies[-1].get("content") or "") if replies else ""


@dataclass
class RewardTask(Task):
    """A text for a reward model, which gives one row of `context_logits` per token."""

    input_str: str | None = None
    input_tokens: list[int] | None = None
    context_logits: Any = None
    logits_from: int | None = field(default=None, kw_only=True)


@dataclass
class TokenizeTask(Task):
    """Asks how many tokens `content` has."""

    content: str | None = None
    event: Any = None
    token_count: int | None = None
    tokenize_error: str | None = None


@dataclass
class MCPCallTask(Task):
    """A tool call, for a worker that has the tool."""

    tool_call_id: str | None = None
    tool_name: str | None = None
    args: Any = None
    result_str: str | None = None
    result_stdout: str | None = None
    result_stderr: str | None = None

    @staticmethod
    def create_mcptask(
        tool_call_id: str, tool_name: str, args: Any, worker_tag: Hashable
    ) -> "MCPCallTask":
        return MCPCallTask(worker_tag, tool_call_id=tool_call_id, tool_name=tool_name, args=args)


class DropKVCacheTask(Task):
    """A hint that a conversation is over, but for its opening system messages."""

    def __init__(self, chat_task: ChatTask, worker_tag: Hashable) -> None:
        super().__init__(worker_tag=worker_tag)
        self.chat_task = chat_task
        self.messages_to_retain = list(
            takewhile(lambda item: as_dict(item)["role"] == "system", chat_task.messages)
        )


OUTPUT_FIELDS = (
    "output_str",
    "output_tokens",
    "finish_reason",
    "stop_reason",
    "logprobs",
    "cumulative_logprob",
    "context_logits",
    "hidden_states",
    "prompt_hidden_states",
    "was_greedy",
    "began_thinking",
    "thinking_split",
    "used_seed",
    "ttft_s",
    "latency_s",
    "usage_prompt_tokens",
    "usage_completion_tokens",
    "request_id",
    "llm_request_params",
)

_BLANK = GenerationTask()
SETTING_FIELDS = frozenset(
    {item.name for item in fields(GenerationTask)}
    - {
        *OUTPUT_FIELDS,
        "customized_result_fields",
        "generated_tokens",
        "prefill_tokens",
        "cached_tokens",
    }
)


# The settings whose default upstream is a value that a task may also ask for.
_FALSY = (
    "frequency_penalty",
    "presence_penalty",
    "stop",
    "ignore_eos",
    "echo",
    "return_context_logits",
)


def is_set(task: object, name: str) -> bool:
    """Whether somebody has given the task's field a value."""
    value = getattr(task, name, None)
    if value is None or _is_unset(value):
        return False
    if name in _FALSY:
        # Upstream's own classes cannot tell their default from a choice.
        return isinstance(task, GenerationTask) or bool(value)
    return bool(value != getattr(_BLANK, name))


def _is_unset(value: object) -> bool:
    return isinstance(value, _UnsetPenalty | _UnsetStops) and not value


def split_output(source: Any) -> Split:
    """The thinking and the reply of a task or of a `ScaffoldingOutput`, ours or upstream's."""
    texts = (getattr(source, name, None) for name in ("output_str", "text"))
    text = next((text for text in texts if isinstance(text, str)), "")
    known = getattr(source, "thinking_split", None)
    if known is not None and known[0] == text:
        return Split(*known)
    return split_thinking(text, _began_thinking(source))


def _began_thinking(source: Any) -> bool | None:
    """Whether the prompt left the thinking open. None if there is no telling."""
    known, prompt = getattr(source, "began_thinking", None), getattr(source, "input_str", None)
    return True if known is None and isinstance(prompt, str) and ends_in_thinking(prompt) else known


def calls_of(task: Any) -> list[Any]:
    """The tool calls in a chat's last message."""
    messages = getattr(task, "messages", None)
    return list(as_dict(messages[-1]).get("tool_calls") or ()) if messages else []


def has_reply(task: Any) -> bool:
    """Whether it said or called anything outside its thinking. Bare token ids may be a reply."""
    if task.output_str is None or calls_of(task):
        return True
    return bool(split_output(task).reply.strip())


def is_open_stream(task: Task) -> bool:
    """Whether a worker is still generating for this task in the background."""
    return getattr(task, "request_handle", None) is not None and not getattr(task, "end_flag", True)


def adopt_output(task: GenerationTask, source: GenerationTask) -> None:
    """Make the output of `source` the answer to `task`."""
    for name in OUTPUT_FIELDS:
        setattr(task, name, getattr(source, name, getattr(_BLANK, name)))
    task.customized_result_fields = task.customized_result_fields | source.customized_result_fields
    if isinstance(task, ChatTask) and isinstance(source, ChatTask):
        task.messages = copy.copy(source.messages)
        task.prompt_tokens_num = source.prompt_tokens_num
        task.completion_tokens_num = source.completion_tokens_num
        task.reasoning_tokens_num = source.reasoning_tokens_num


def message_dicts(messages: Iterable[Any]) -> list[dict[str, Any]]:
    """The messages that say something, as dicts."""
    dicts = map(as_dict, messages)
    return [item for item in dicts if item.get("content") is not None or item.get("tool_calls")]
