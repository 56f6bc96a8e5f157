"""Turns the name of a model into a path on this machine, downloading it if need be."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from scaffold_cpu._native import ModelLoadError, RequestError, Tokenizer

from .files import GENERATION_CONFIG, HubName, Needed, hub_name, suggestion
from .repository import Repository
from .tokenizer_config import read_json_object

_ADVICE_TYPES = {
    "temperature": (int, float),
    "top_p": (int, float),
    "top_k": (int,),
    "min_p": (int, float),
    "repetition_penalty": (int, float),
}


@dataclass(frozen=True)
class Location:
    path: Path
    name: str
    """With `revision`, finds the same model from another process or working directory."""
    revision: str | None


def locate(model: str | os.PathLike[str], revision: str | None, parts: Needed) -> Location:
    source = _source(model, revision)
    if isinstance(source, Path):
        return Location(source, str(source), None)
    return Location(Repository(source, parts).fetch(), str(source), source.revision)


@contextmanager
def preview(model: str | os.PathLike[str], revision: str | None) -> Iterator[list[Path]]:
    """If the weights have to be downloaded, the `config.json` or the start of each GGUF file."""
    source = _source(model, revision)
    if isinstance(source, Path) or (repository := Repository(source, Needed.WEIGHTS)).cached():
        yield []
        return
    with TemporaryDirectory() as scratch:
        settings = repository.fetch_settings(Path(scratch))
        try:
            yield settings
        except ModelLoadError as error:
            raise ModelLoadError(f"{source}: {error}") from None


def is_gguf_on_hub(model: str | os.PathLike[str]) -> bool:
    source = _source(model, None)
    return isinstance(source, HubName) and source.tag is not None


def absolute_name(name: Any) -> Any:
    """A local path made absolute. Anything else, such as a Hub id, stays as it is."""
    is_path = isinstance(name, str | os.PathLike) and os.path.exists(name)
    return os.path.abspath(name) if is_path else name


def _source(model: str | os.PathLike[str], revision: str | None) -> Path | HubName:
    """A path that exists is taken as it is. Anything else must name a Hub repository."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise RequestError(f"expected a Hub id, a folder or a file, not {model!r}")
    if not isinstance(revision, str | None):
        raise RequestError(f"revision must be a branch, tag or commit, not {revision!r}")
    # Not resolve(): in the Hub's cache, a file's link has its name and its neighbours.
    path = Path(os.path.expanduser(model)).absolute()
    if os.path.exists(path):
        if revision is not None:
            raise RequestError(f"revision applies to Hub models, but {path} is a local path")
        return path
    if (name := hub_name(model, revision)) is None:
        raise ModelLoadError(
            f"no such file or folder: {path}. {suggestion(path)}"
            "A model is a folder, a GGUF file, or a Hub id such as owner/repo or owner/repo:Q4_K_M"
        )
    return name


def generation_config(model: str | os.PathLike[str], revision: str | None) -> dict[str, Any]:
    """No weights are fetched, unless they are in a GGUF file, whose header has the same facts."""
    path = locate(model, revision, Needed.SETTINGS).path
    if path.is_dir():
        return read_json_object(path / GENERATION_CONFIG)
    try:
        embedded = Tokenizer(str(path)).embedded_config
    except ModelLoadError:
        return {}  # The user may have named another tokenizer. If not, loading will say this.
    numbers = {name: json.loads(embedded[name]) for name in _ADVICE_TYPES if name in embedded}
    # The file holds 0.95 as the nearest float of 32 bits.
    return {name: round(it, 6) if type(it) is float else it for name, it in numbers.items()}


def advised_sampling(model: str | os.PathLike[str], revision: str | None) -> dict[str, Any]:
    """Fields of `SamplingParams`."""
    config = generation_config(model, revision)
    if config.get("do_sample") is False:
        return {}
    advice = {name: config[name] for name in _ADVICE_TYPES if config.get(name) is not None}
    for name, value in advice.items():
        if type(value) not in _ADVICE_TYPES[name]:
            raise ModelLoadError(f"{model}/{GENERATION_CONFIG}: {name} cannot be {value!r}")
    return advice
