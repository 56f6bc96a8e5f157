"""What `scaffold-cpu run --model` and `--max-tokens` put in place of a program's own choices."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any

from scaffold_cpu import SamplingParams, Tokenizer
from scaffold_cpu.engine import ModelName
from scaffold_cpu.hub import Needed, absolute_name, locate
from scaffold_cpu.records import Overrides

from .hooks import when_imported


class Substitutes(Overrides):
    def __init__(self) -> None:
        self.max_tokens: int | None = None
        # The key None stands for every model that no other key names.
        self._models: dict[str | None, str] = {}
        # The models that have fallen to that key, in order, as they were named.
        self._unnamed: dict[str, object] = {}

    def set_models(self, model: ModelName | Mapping[Any, str]) -> None:
        pairs = model.items() if isinstance(model, Mapping) else [(None, model)]
        # Absolute, since a script may change its working directory before it loads anything.
        self._models = {
            old and os.path.normpath(old): os.fspath(absolute_name(new)) for old, new in pairs
        }
        self._unnamed = {}
        _follow_in_transformers()

    def model(self, name: object) -> str | None:
        old = os.path.normpath(str(name))
        new = self._models.get(old, self._models.get(None))
        if new is None or new in (old, os.path.abspath(old)):
            return None
        _say_once(f"using the model {new} instead of {name}")
        if old not in self._models:
            own = self._unnamed.setdefault(old, name)
            if (first := next(iter(self._unnamed.values()))) is not own:
                _say_once(
                    f"one model stands in for both {first} and {own}. If either is a reward model, "
                    "its scores will be meaningless: give each its own with --model OLD=NEW"
                )
        return new

    def sampling(self, params: SamplingParams) -> SamplingParams:
        asked, least, limit = params.max_tokens, params.min_tokens, self.max_tokens
        # A value of the wrong type is left for the engine to refuse.
        if limit is None or not (asked is None or (isinstance(asked, int) and asked > limit)):
            return params
        _say_once(f"using max_tokens={limit} instead of {asked}")
        return replace(params, max_tokens=limit, min_tokens=least and min(least, limit))


@cache
def _say_once(message: str) -> None:
    logging.getLogger("scaffold_cpu.compat").warning("%s", message)


@cache
def _follow_in_transformers() -> None:
    when_imported("transformers.models.auto.tokenization_auto", _patch_auto_tokenizer)


def _patch_auto_tokenizer(module: ModuleType) -> None:
    """Upstream loads a tokenizer by the model's name, and it must be the replacement's."""
    load = module.AutoTokenizer.from_pretrained

    def load_replacement(pretrained_model_name_or_path: object, *args: Any, **options: Any) -> Any:
        if (new := Overrides.active.model(pretrained_model_name_or_path)) is None:
            return load(pretrained_model_name_or_path, *args, **options)
        path = locate(new, None, Needed.TOKENIZER).path
        options.pop("revision", None)
        # transformers cannot read a GGUF file by itself. Ours has the methods that upstream uses.
        return Tokenizer(new) if path.is_file() else load(path, *args, **options)

    module.AutoTokenizer.from_pretrained = staticmethod(load_replacement)
