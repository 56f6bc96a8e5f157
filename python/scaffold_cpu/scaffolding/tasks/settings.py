"""Reads a task's sampling settings, in the terms of `SamplingParams`."""

import copy
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from scaffold_cpu import RequestError, SamplingParams

from .task import SETTING_FIELDS, GenerationTask, is_set

SAMPLING_FIELDS = frozenset(field.name for field in fields(SamplingParams))
TOKEN_LIMITS = ("max_tokens", "max_thinking_tokens")
_FLAGS = ("ignore_eos", "return_context_logits")
_SAME_NAME = sorted(SAMPLING_FIELDS & SETTING_FIELDS)


def sampling_settings(task: Any) -> dict[str, Any]:
    """The `SamplingParams` fields that the task sets. One that cannot be honoured is an error."""
    if is_set(task, "suffix"):
        raise RequestError("suffix is not supported: text is only continued, never filled in")
    if is_set(task, "best_of") and task.best_of != 1:
        raise RequestError("best_of is not supported: use BestOfNController")

    settings = {name: getattr(task, name) for name in _SAME_NAME if is_set(task, name)}
    # A task's fields are not typed as strictly as those of `SamplingParams`.
    settings |= {name: False for name in _FLAGS if settings.get(name) == 0}
    if is_set(task, "num_logprobs"):
        settings["logprobs"] = task.num_logprobs
    if is_set(task, "echo"):
        settings["exclude_input_from_output"] = not task.echo
    custom = getattr(task, "custom_sampling_params", None) or {}
    settings |= known_settings(custom, "custom_sampling_params")

    if isinstance(bias := settings.get("logit_bias"), Mapping):
        # Tasks follow OpenAI's JSON, where a token id is written as a string.
        settings["logit_bias"] = {
            int(key) if isinstance(key, str) and key.isdecimal() else key: value
            for key, value in bias.items()
        }
    return settings


def known_settings(settings: Mapping[str, Any], where: str) -> dict[str, Any]:
    """A copy of `settings`, which must be fields of `SamplingParams`."""
    if unknown := [name for name in settings if name not in SAMPLING_FIELDS]:
        raise RequestError(f"{where} has {unknown[0]!r}, which is no field of SamplingParams")
    return dict(settings)


def apply_settings(task: GenerationTask, settings: Mapping[str, Any]) -> None:
    """Give a task fields of its own class or of `SamplingParams`, where it has none set."""
    custom = dict(settings.get("custom_sampling_params") or {})
    for name, value in settings.items():
        if name not in SETTING_FIELDS:
            custom.setdefault(name, value)
        elif name != "custom_sampling_params" and not is_set(task, name):
            setattr(task, name, copy.copy(value))
    if custom:
        task.custom_sampling_params = custom | (task.custom_sampling_params or {})


def require_one_sample(n: int | None) -> None:
    if n not in (1, None):
        raise RequestError(f"n must be 1, not {n!r}: a task holds one sample, so fork for more")


def has_guide(task: Any) -> bool:
    return sampling_settings(task).get("guided_decoding") is not None


def refuse_guide(task: Any, method: str) -> None:
    """For a method that joins the outputs of several requests, each of which starts afresh."""
    if has_guide(task):
        raise RequestError(
            f"{method} joins pieces of text, so it cannot keep to a response_format, "
            "guided_decoding or an enforced tool call"
        )
