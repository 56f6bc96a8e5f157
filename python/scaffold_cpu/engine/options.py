"""Which model to load, how to run it, and where its files are."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from scaffold_cpu import _native
from scaffold_cpu._native import ModelLoadError, RequestError
from scaffold_cpu.hub import Location, Needed, absolute_name, is_gguf_on_hub, locate, preview
from scaffold_cpu.records import Overrides
from scaffold_cpu.text import Tokenizer

ModelName = str | os.PathLike[str]


def _option(*, changes_bits: bool, native: bool = True, default: Any = None) -> Any:
    """`native` options go to the Rust engine as they are. Python deals with the others."""
    return field(
        default=None, metadata={"bits": changes_bits, "native": native, "default": default}
    )


@dataclass(frozen=True)
class EngineOptions:
    """A model, and the keywords of `LLM`. None means the default.

    Each option says whether it changes the bits of an answer, and an engine's identity follows
    from that. The first three only name files, which count by their contents.
    """

    model: ModelName
    _: KW_ONLY
    revision: str | None = None
    tokenizer: ModelName | None = None
    quantization: str | None = _option(changes_bits=True, default="auto")
    kv_cache_bits: int | None = _option(changes_bits=True)
    max_seq_len: int | None = _option(changes_bits=True)
    tensor_parallel_size: int | None = _option(changes_bits=True, native=False, default=1)
    num_threads: int | None = _option(changes_bits=False)
    max_batch_size: int | None = _option(changes_bits=False)
    max_num_tokens: int | None = _option(changes_bits=False)
    kv_cache_bytes: int | None = _option(changes_bits=False)
    enable_prefix_caching: bool | None = _option(changes_bits=False)
    enable_speculation: bool | None = _option(changes_bits=False)
    draft_model: ModelName | None = _option(changes_bits=False, native=False)
    sample_store: ModelName | None = _option(changes_bits=False, native=False)
    # These two are no keywords of `LLM`: `RayWorker` and `evaluate` set them.
    replicas: int | None = _option(changes_bits=False, native=False)
    ray_address: str | None = _option(changes_bits=False, native=False)

    @classmethod
    def of(cls, model: ModelName, keywords: Mapping[str, Any]) -> "EngineOptions":
        known = {each.name for each in fields(cls)} - {"model", "replicas", "ray_address"}
        given = {name: value for name, value in keywords.items() if value is not None}
        if unknown := [name for name in given if name not in known]:
            raise RequestError(f'there is no engine option "{unknown[0]}"')
        if (substitute := Overrides.active.model(model)) is not None:
            # A revision and a tokenizer describe the model that was named, so they go with it.
            model, given = substitute, given | {"revision": None, "tokenizer": None}
        return cls(model, **given)

    def that_change_bits(self) -> dict[str, Any]:
        """With their defaults spelt out."""
        chosen = (each for each in fields(self) if each.metadata.get("bits"))
        return {each.name: getattr(self, each.name) or each.metadata["default"] for each in chosen}

    def absolute(self) -> "EngineOptions":
        """The same options, for a process that has another working directory."""
        names = ("model", "tokenizer", "draft_model")
        return replace(self, **{name: absolute_name(getattr(self, name)) for name in names})

    def for_native(self, **more: Any) -> dict[str, Any]:
        native = (each.name for each in fields(self) if each.metadata.get("native"))
        return {name: getattr(self, name) for name in native} | more

    def check(self) -> None:
        """Refuse what the engine is bound to refuse, before anything large is downloaded."""
        tokenizer = self.tokenizer and str(self.tokenizer)
        options = self.for_native(tokenizer=tokenizer, draft_model=self.draft_model)
        _native.check_before_loading(None, options)
        with preview(self.model, self.revision) as files:
            for settings in files:
                _native.check_before_loading(settings, options)

    def locate(self) -> "ModelFiles":
        """Find the files on this machine. If they may load with these options, download them."""
        self.check()
        try:
            draft = None if self.draft_model is None else EngineOptions(self.draft_model).locate()
        except ModelLoadError as error:
            raise ModelLoadError(f"draft_model: {error}") from error
        if self.tokenizer is None:
            weights = vocabulary = locate(
                self.model, self.revision, Needed.WEIGHTS | Needed.TOKENIZER
            )
        else:
            vocabulary = locate(self.tokenizer, None, Needed.TOKENIZER)
            weights = locate(self.model, self.revision, Needed.WEIGHTS)
        return ModelFiles(weights, vocabulary, draft.weights.path if draft else None)

    def load_tokenizer(self) -> Tokenizer:
        """Without the weights, unless they are in the same file."""
        if self.tokenizer is not None:
            return Tokenizer(self.tokenizer)
        if is_gguf_on_hub(self.model):
            self.check()
        return Tokenizer(self.model, revision=self.revision)


class ModelFiles(NamedTuple):
    weights: Location
    vocabulary: Location
    draft: Path | None
