"""What a request asks for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from scaffold_cpu._native import Request, RequestError

from .guided_decoding import GuidedDecodingParams, plain_form


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to sample, when to stop and what to report. Values are checked on submission.

    Sampling is greedy when `temperature`, `top_k`, `top_p` and `min_p` are all unset.
    """

    max_tokens: int | None = None
    """None means the rest of the context; 0 only scores the prompt."""
    min_tokens: int | None = None
    max_thinking_tokens: int | None = None
    """Past this many, the thinking is closed and the model answers. `max_tokens` covers both."""
    n: int = 1
    seed: int | None = None

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    guided_decoding: GuidedDecodingParams | None = None

    stop: str | Sequence[str] | None = None
    stop_in_thinking: bool | None = None
    """Whether `stop` can end the thinking. By default it can in `generate`, and not in `chat`."""
    stop_line: str | None = None
    """A regular expression. The first line of the reply that has a match ends the sample."""
    stop_token_ids: Sequence[int] | None = None
    end_id: int | None = None
    """Replaces the model's own end tokens."""
    pad_id: int | None = None
    """Accepted for compatibility: nothing is ever padded."""
    ignore_eos: bool = False

    logprobs: int | None = None
    """How many alternatives to report for each token; 0 gives only the chosen one."""
    prompt_logprobs: int | None = None
    return_context_logits: bool = False
    hidden_layers: Sequence[int] | None = None
    """Report the residual stream after each of these numbers of layers. 0 is the embeddings."""
    logits_from: int | None = None
    """Those three report on the prompt from this position, and the cache may supply the rest."""
    exclude_input_from_output: bool = True
    skip_special_tokens: bool = True

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        # An older pickle lacks the newer fields, and a slot has no default to fall back on.
        defaults = {field.name: field.default for field in fields(SamplingParams)}
        for name, value in (defaults | (state[0] or {}) | state[1]).items():
            setattr(self, name, value)


_ENGINE_FIELDS = tuple(
    field.name
    for field in fields(SamplingParams)
    if field.name not in ("pad_id", "exclude_input_from_output")
)


class Overrides:
    """The one hook through which `scaffold-cpu run` changes what a program asks for."""

    active: ClassVar["Overrides"]

    def model(self, name: object) -> str | None:
        """The model to load in place of this one, if any."""
        return None

    def sampling(self, params: SamplingParams) -> SamplingParams:
        return params


Overrides.active = Overrides()


def checked_params(params: SamplingParams | None) -> SamplingParams:
    """Supply the default, and check what the engine never sees."""
    if params is None:
        return SamplingParams()
    if not isinstance(params, SamplingParams):
        raise RequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
    if not isinstance(params.exclude_input_from_output, bool):
        raise RequestError("exclude_input_from_output must be True or False")
    if not isinstance(params.guided_decoding, GuidedDecodingParams | None):
        kind = type(params.guided_decoding).__name__
        raise RequestError(f"guided_decoding must be a GuidedDecodingParams, not {kind}")
    return params


def check_ranges(settings: Mapping[str, Any]) -> None:
    """Have the engine check these ranges, which it can with no model."""
    names = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    Request([], on_demand=False, **{name: settings.get(name) for name in names})


def stop_line_ends(reply: str, stop_line: str | None) -> list[int]:
    """Where the whole lines that match it end, for a text that no one engine has seen."""
    lines = re.finditer("(?m)^.*(?=\n)", reply)
    return [line.end() for line in lines if stop_line and re.search(stop_line, line[0])]


def stop_strings(stop: str | Sequence[str] | None) -> Any:
    """As a list. Anything that is no string is left for the engine to check."""
    return [stop] if isinstance(stop, str) else [] if stop is None else stop


def engine_fields(params: SamplingParams) -> dict[str, Any]:
    """The fields that the engine acts on, in its spelling."""
    values = {name: getattr(params, name) for name in _ENGINE_FIELDS}
    values["stop"] = stop_strings(params.stop)
    if params.guided_decoding is not None:
        values["guided_decoding"] = plain_form(params.guided_decoding)
    return values
