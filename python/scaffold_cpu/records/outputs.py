"""What an engine gives back: steps, the samples that they add up to, and its own figures."""

import json
import random
import string
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "cancelled", "error"]
States = NDArray[np.float32]


def _new_id() -> str:
    # Mistral's templates refuse any id but nine letters and digits.
    return "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=9))


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: str
    """A JSON object, as the model wrote it."""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str = field(default_factory=_new_id, compare=False)
    """Random, so it is left out of comparisons: a repeated run gives equal calls."""
    type: str = "function"
    function: FunctionCall


def parsed_arguments(arguments: Any) -> Any:
    """A tool call's arguments, which are usually JSON text. Other values stay as they are."""
    try:
        return json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


class Logprob(NamedTuple):
    """A token's score under the model itself, before temperature, penalties and filters."""

    logprob: float
    rank: int
    """1 for the likeliest token."""


@dataclass(frozen=True, kw_only=True)
class GenerationStep:
    """One token of one sample, or the end of that sample."""

    request_id: int
    index: int
    """Which of the request's `n` samples this belongs to."""
    token_id: int | None = None
    """None if the step only ends the sample."""
    log_prob: float | None = None
    top_logprobs: dict[int, Logprob] | None = None
    hidden_state: States | None = field(default=None, compare=False)
    """That which predicted the token, with a row for each of `hidden_layers`."""
    text: str = ""
    """Empty while a character or a possible stop string is incomplete."""
    thinking: int = 0
    """How many characters at the start of `text` precede the reply. If any do, so does all the
    text of earlier steps."""
    in_thinking: bool = False
    """Whether the sample is still thinking after this step, and so has no reply yet."""
    is_final: bool = False
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: str | None = None
    error_kind: Literal["request", "engine"] | None = None
    """Whose fault the error is."""
    error_code: str | None = None
    """The `code` of a `RequestError`."""

    # Set on a request's first step only.
    cached_tokens: int | None = None
    prompt_logprobs: list[dict[int, Logprob]] | None = None
    """One entry per prompt token. The first is empty, because nothing predicts that token."""
    context_logits: NDArray[np.float32] | None = field(default=None, compare=False)
    prompt_hidden_states: States | None = field(default=None, compare=False)


class PromptReport(NamedTuple):
    """The fields in which a request's first step tells of its prompt."""

    cached_tokens: int | None = None
    prompt_logprobs: list[dict[int, Logprob]] | None = None
    context_logits: NDArray[np.float32] | None = None
    prompt_hidden_states: States | None = None

    @classmethod
    def of(cls, step: GenerationStep) -> "PromptReport":
        return cls(
            step.cached_tokens, step.prompt_logprobs, step.context_logits, step.prompt_hidden_states
        )


def no_states(layers: Sequence[int], info: "ModelInfo") -> States | None:
    """A sample's hidden states before its first token."""
    return np.empty((0, len(layers), info.hidden_size), np.float32) if layers else None


def with_state(states: States | None, step: GenerationStep) -> States | None:
    """`states` and the step's. They are the start of a buffer that doubles, so this is cheap."""
    if states is None or step.hidden_state is None:
        return states
    count, room = len(states), states.base
    if room is None or len(room) == count:
        room = np.concatenate([states, np.empty((count + 1, *states.shape[1:]), np.float32)])
    room[count] = step.hidden_state
    return room[: count + 1]


@dataclass
class CompletionOutput:
    """One sample of a request."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    logprobs: list[dict[int, Logprob]] | None = None
    """One entry per generated token, if `SamplingParams.logprobs` was set."""
    prompt_logprobs: list[dict[int, Logprob]] | None = None
    """One entry per prompt token. The first is empty, because nothing predicts that token."""
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_reason: str | int | None = None
    text_diff: str = field(default="", compare=False, repr=False)
    """The text that is new since the last iteration."""
    hidden_states: States | None = field(default=None, compare=False, repr=False, kw_only=True)
    """(generated tokens, `hidden_layers`, hidden size): the state that predicted each token."""

    # From chat only, where `text` is what remains of the reply without these.
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_content: str | None = None
    reasoning_tokens: int = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_buffer" in state:  # Where the first release kept the text.
            self.text = vars(self).pop("_buffer").getvalue()

    def to_message(self) -> dict[str, Any]:
        """This reply as the assistant's turn, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning_content is not None:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [asdict(call) for call in self.tool_calls]
        return message


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """What the engine is doing now, and its totals since it started."""

    running: int
    waiting: int
    prefill_tokens: int
    """Prompt tokens that were computed."""
    cached_tokens: int
    """Prompt tokens that were reused."""
    generated_tokens: int
    replayed_tokens: int = 0
    """Tokens that came from the sample store. They are not among `generated_tokens`."""
    drafted_tokens: int = 0
    """Guesses at later tokens that were computed."""
    accepted_tokens: int = 0
    """Those of them that were right, and so saved a step."""
    preemptions: int
    kv_pages_in_use: int
    """Pages held by live requests."""
    kv_pages_total: int
    isa: str
    num_threads: int


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The sizes and end tokens of a loaded model."""

    vocab_size: int
    hidden_size: int = 0
    num_layers: int = 0
    max_seq_len: int
    end_ids: list[int]
    suppressed_ids: tuple[int, ...] = ()
    """The tokens that the model's makers bar from every output."""
    num_labels: int | None
    """The width of a reward model's output; None for a generator."""
    head: str = "vocabulary"
    """Of a reward model: `sequence`, `token`, `value` or `process`."""
    weight_bytes: int
    kv_page_tokens: int
    kv_page_bytes: int
    kv_tokens: int = 0
    """The longest sequence that the cache can hold."""
    state_bytes: int = 0
    """What a recurrent model takes of the cache for each running sample, and for each snapshot."""
