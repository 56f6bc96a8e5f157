"""Every combination of some seeds and settings, and the models that their runs share."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any

from scaffold_cpu import LLM
from scaffold_cpu.engine import EngineOptions
from scaffold_cpu.scaffolding import SAMPLING_FIELDS, RewardModel, source_digest, without_randomness

_ENGINE_KEYS = {each.name for each in fields(EngineOptions)}


def combinations(
    given: Mapping[str, Any], defaults: Mapping[str, Any], sweep: Mapping[str, Iterable[Any]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name of each, and the keywords of `evaluate` that it has in place of those `given`."""
    values = {key.replace("-", "_"): _listed(key, each) for key, each in sweep.items()}
    # What picks the model changes least often, so that each is loaded once. Seeds change most.
    keys = sorted(values, key=lambda key: (key not in _ENGINE_KEYS, key == "seed", key))
    if given["output"] is not None and Path(given["output"]).is_file():
        raise ValueError(f"{given['output']} is a file, but many runs need a folder")
    for chosen in product(*(values[key] for key in keys)):
        keywords = dict(given)
        for key, value in zip(keys, chosen, strict=True):
            group = "engine" if key in _ENGINE_KEYS else "options"
            group = "sampling_params" if key in SAMPLING_FIELDS else group
            before = given[key] if key in given else (given[group] or {}).get(key)
            if before != defaults.get(key) and key != "model":
                raise ValueError(f"{key} is both given and swept")
            keywords |= (
                {key: value} if key in given else {group: {**(keywords[group] or {}), key: value}}
            )
        if "strategy" in values and keywords["strategy"] == "greedy":
            # The rest of the command is for the methods that sample.
            keywords |= {"samples": None, "options": None, "reward_model": None}
            keywords["sampling_params"] = without_randomness(keywords["sampling_params"] or {})
        if keywords["output"] is not None:
            name = ",".join(f"{k}={_in_a_name(v)}" for k, v in zip(keys, chosen, strict=True))
            keywords["output"] = Path(keywords["output"], f"{name}.jsonl")
        yield ", ".join(f"{k}={v}" for k, v in zip(keys, chosen, strict=True)), keywords


def _listed(key: str, values: Any) -> list[Any]:
    if key in ("problems", "output", "limit", "sample_store", "concurrency"):
        raise ValueError(f"{key} is no setting of a run, so it cannot be swept")
    listed = [] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
    if not listed or len(set(map(_in_a_name, listed))) < len(listed):
        raise ValueError(f"{key} needs a list of different values, not {values!r}")
    return listed


def _in_a_name(value: Any) -> str:
    """Safe on any file system, and different for different values even where case is not."""
    text = str(getattr(value, "__qualname__", value))
    safe = re.sub(r"[^a-z0-9._-]+", "_", text.lower())[-40:]
    is_plain = safe == text or isinstance(value, bool | None)
    return safe if is_plain else f"{safe}-{source_digest(ascii(text).encode())[:6]}"


class Models:
    """Keeps one generator loaded, and each reward model, from one run to the next."""

    def __init__(self) -> None:
        self._loaded: tuple[EngineOptions, LLM] | None = None
        self._reward_models: dict[EngineOptions, RewardModel] = {}

    def generator(self, options: EngineOptions) -> LLM:
        if self._loaded is None or self._loaded[0] != options:
            self._unload()
            self._loaded = options, LLM(options)
        return self._loaded[1]

    def reward_model(self, name: Any, engine: EngineOptions) -> RewardModel | None:
        made = None if name is None else RewardModel(name, vars(engine))
        return made and self._reward_models.setdefault(made.options, made)

    def close(self) -> None:
        self._unload()
        for each in self._reward_models.values():
            each.shutdown()

    def _unload(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            loaded[1].shutdown()
