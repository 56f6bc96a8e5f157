"""The bodies of requests. Types are checked here, and ranges by the engine."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from scaffold_cpu import GuidedDecodingParams, SamplingParams
from scaffold_cpu.records import lenient
from scaffold_cpu.scaffolding import STRATEGY_NAMES, Setup
from scaffold_cpu.text import EFFORTS, thinking_variables

from .wire import ApiError

Alternatives = Annotated[int, Field(ge=0, le=20)]
_TokenIdText = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Verbosity = Literal["low", "medium", "high"]
T = TypeVar("T")
# An error for each of a million wrong items would take gigabytes.
Items = Annotated[list[T], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True, max_length=10_000)]
_MOST_FIELDS, _MOST_BIASES, _MOST_SCORES = 256, 65_536, 500_000
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Strict(BaseModel):
    # An unknown field is refused, or a misspelt option would be ignored in silence.
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if len(body) > _MOST_FIELDS:
            raise ApiError(400, f"an object has {len(body)} fields; the limit is {_MOST_FIELDS}")
        if isinstance(bias := body.get("logit_bias"), dict) and len(bias) > _MOST_BIASES:
            raise refusal("logit_bias", f"may have at most {_MOST_BIASES} entries")
        return {k: v for k, v in body.items() if v is not None or k in cls._meaningful_nulls()}

    @classmethod
    def _meaningful_nulls(cls) -> tuple[str, ...]:
        return ()


class Body(Strict):
    model: str | None = None


BodyT = TypeVar("BodyT", bound=Body)


def parse_body(kind: type[BodyT], data: bytes | dict[str, Any]) -> BodyT:
    try:
        return kind.model_validate_json(data) if isinstance(data, bytes) else kind(**data)
    except ValidationError as invalid:
        first = invalid.errors(include_url=False, include_input=False)[0]
        if not first["loc"]:
            raise ApiError(400, f"the body must be a JSON object: {first['msg']}") from None
        problem = "is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        raise refusal(".".join(map(str, first["loc"])), problem) from None


def refusal(where: str, problem: str) -> ApiError:
    """`where` is a field, or a path into one such as `input.0.content`."""
    return ApiError(400, f"{where}: {problem}", param=where.partition(".")[0])


class StreamOptions(Strict):
    include_obfuscation: Literal[False] = False


class _UsageOptions(StreamOptions):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Strict):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = False
    # A schema is enforced, and never shown to the model.
    name: str = ""
    description: str = ""


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class _Guide(Strict):
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class _Sampling(Strict):
    """The fields that `SamplingParams` has under the same name."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    max_thinking_tokens: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[_TokenIdText, float] | None = None
    stop: str | Items[str] | None = None
    stop_in_thinking: bool | None = None
    stop_token_ids: Items[int] | None = None
    end_id: int | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None


class SharedFields(Body, _Sampling):
    """Those of all three generating routes."""

    stream: bool = False
    guided_decoding: _Guide | None = None
    structured_outputs: _Guide | None = None
    """vLLM's name for the same."""

    # Labels and hints that clients send, none of which bears on the output.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    # From TensorRT-LLM's worker. With `detokenize` off it wants token ids, which it always gets.
    agent_hierarchy: Any = None
    detokenize: Any = None


class GenerationBody(SharedFields):
    """A request for `n` choices."""

    n: Annotated[int, Field(ge=1)] = 1
    stream_options: _UsageOptions = _UsageOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    def sampling_settings(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that the request gives, apart from `n` and logprobs."""
        settings = self.model_dump(include=set(_Sampling.model_fields), exclude_none=True)
        if self.logit_bias is not None:
            settings["logit_bias"] = {int(id): bias for id, bias in self.logit_bias.items()}
        if self.top_k == -1:
            settings["top_k"] = 0  # Other servers' way to say "off".
        if (guide := self._guide()) is not None:
            settings["guided_decoding"] = guide
        return settings

    def sampling_params(self, setup: Setup, **more: Any) -> SamplingParams:
        # OpenAI samples unless told otherwise, where `SamplingParams` is greedy.
        settings = {
            "temperature": 1.0,
            **setup.defaults["sampling"],
            **self.sampling_settings(),
            **more,
        }
        return SamplingParams(n=self.n, **settings)

    def _guide(self) -> GuidedDecodingParams | None:
        format = self.response_format
        if (guide := self.guided_decoding or self.structured_outputs) is not None:
            if self.structured_outputs not in (None, guide):
                raise refusal("structured_outputs", "differs from guided_decoding")
            if format.type != "text":
                raise refusal("guided_decoding", "cannot be combined with a response_format")
            return GuidedDecodingParams(**guide.model_dump(by_alias=True))
        if (format.type == "json_schema") != (format.json_schema is not None):
            raise refusal("response_format", 'json_schema goes with the type "json_schema"')
        if (given := format.json_schema) is not None:
            schema = given.schema_ if given.strict else lenient(given.schema_)
            return GuidedDecodingParams(json=schema)
        return GuidedDecodingParams(json_object=True) if format.type == "json_object" else None


class CompletionBody(GenerationBody):
    prompt: str | list[Any]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None
    suffix: str = ""

    @classmethod
    def _meaningful_nulls(cls) -> tuple[str, ...]:
        return ("max_tokens",)

    @model_validator(mode="after")
    def _check(self) -> "CompletionBody":
        if self.best_of not in (None, self.n):
            raise refusal("best_of", "is not supported: a chat can choose the strategy best-of-n")
        if self.suffix:
            raise refusal("suffix", "is not supported: text is only continued, never filled in")
        return self

    def check_scores(self, prompt_tokens: int) -> None:
        """Each choice repeats its prompt's scores, so a small request could have a huge reply."""
        if self.echo and self.logprobs is not None:
            count = prompt_tokens * (self.logprobs + 1) * self.n
            if count > _MOST_SCORES:
                raise refusal("echo", f"would give {count} scores; the limit is {_MOST_SCORES}")

    def prompts(self) -> list[str | list[int]]:
        prompt = self.prompt
        if isinstance(prompt, str) or _is_token_ids(prompt):
            return [prompt]
        if all(isinstance(item, str) or _is_token_ids(item) for item in prompt):
            return prompt
        raise refusal("prompt", "must be a string or a list of token ids, or a list of those")


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


class ConversationFields(SharedFields):
    """Those that the chat route shares with the Responses route."""

    top_logprobs: Alternatives = 0
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    strategy: str | None = None
    samples: Annotated[int, Field(ge=1)] | None = None


class ChatBody(GenerationBody, ConversationFields):
    messages: Objects
    max_completion_tokens: int | None = None
    logprobs: bool = False
    tools: Objects | None = None
    tool_choice: str | dict[str, Any] | None = None
    # OpenAI's older names for `tools` and `tool_choice`.
    functions: Objects | None = None
    function_call: str | dict[str, Any] | None = None
    reasoning_effort: str | None = None
    modalities: Items[Literal["text"]] = ["text"]
    # Hints.
    verbosity: Verbosity | None = None
    prediction: Any = None

    @model_validator(mode="after")
    def _check(self) -> "ChatBody":
        self._read_functions_as_tools()
        for message in self.messages:
            # Many templates leave out a turn whose role they do not know.
            if (role := message.get("role")) not in _ROLES:
                raise refusal("messages", f"a role is one of {', '.join(_ROLES)}, not {role!r}")
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "needs logprobs to be true")
        if self.reasoning_effort not in (None, *EFFORTS):
            raise refusal("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
        # A template is a program, and so is a factory. A client must not get to run one here.
        if "chat_template" in self.chat_template_kwargs:
            raise refusal("chat_template_kwargs", "cannot set chat_template")
        if self.strategy not in (None, *STRATEGY_NAMES):
            raise refusal("strategy", f"must be one of {', '.join(STRATEGY_NAMES)}")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def chat_options(self, setup: Setup) -> dict[str, Any]:
        """The keywords of `prepare_chat`, apart from the sampling parameters."""
        variables = {**setup.template_options, **thinking_variables(self.reasoning_effort)}
        # Thinking has several switches, and ours must not contradict the one that a request sets.
        if (switches := thinking_variables("none").keys()) & self.chat_template_kwargs.keys():
            variables = {name: value for name, value in variables.items() if name not in switches}
        return {
            "messages": setup.with_system(self.messages),
            "chat_template_kwargs": variables | self.chat_template_kwargs,
            **{n: getattr(self, n) for n in ("tools", "tool_choice", "parallel_tool_calls")},
        }

    def _read_functions_as_tools(self) -> None:
        call_id = None
        for position, message in enumerate(self.messages):
            if (call := message.pop("function_call", None)) is not None:
                call_id = f"call{position:05}"
                message.setdefault("tool_calls", [{"id": call_id, "function": call}])
            elif message.get("role") == "function":
                message |= {"role": "tool", "tool_call_id": call_id}
        if self.functions is None:
            if self.function_call is not None:
                raise refusal("function_call", "needs functions")
            return
        if self.tools is not None or self.tool_choice is not None:
            raise refusal("functions", "cannot be combined with tools or tool_choice")
        self.tools = [{"type": "function", "function": function} for function in self.functions]
        choice = self.function_call
        self.tool_choice = {"function": choice} if isinstance(choice, dict) else choice
        # The older form of a reply holds only one call.
        self.parallel_tool_calls = False


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool | None = None
    """The default depends on the route."""


class DetokenizeBody(Body):
    tokens: Items[Annotated[int, Field(ge=0, lt=2**32)]]


class CacheHintBody(Body):
    """TensorRT-LLM's word that a prefix is no longer needed. Its fields vary between versions."""

    model_config = ConfigDict(extra="ignore")
