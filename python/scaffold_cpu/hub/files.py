"""How a model is named on the Hub, and which of its files are needed. No others are fetched."""

import difflib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from enum import Flag, auto
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple
from urllib.parse import unquote

from scaffold_cpu._native import ModelLoadError, RequestError, gguf_parts, shard_files

from . import tokenizer_config

_TAG = r"(?::(?!//)(?P<tag>[^\\]+))?"
_ID = re.compile(rf"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*){_TAG}", re.ASCII)
_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*)"
    r"(?:/tree/(?P<branch>[^/?#]+)|/(?:blob|resolve)/(?P<commit>[^/]+)/(?P<file>[^?#]+\.gguf))?"
    rf"/?(?:[?#].*|{_TAG})",
    re.ASCII,
)
_FILE_SUFFIXES = (".gguf", ".json", ".safetensors")
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_NOT_LOADABLE = {
    "hf_quant_config.json": "quantised by ModelOpt: choose the original model, or a GGUF file",
    "adapter_config.json": "a LoRA adapter: merge it with peft's merge_and_unload(), and save that",
}


class HubName(NamedTuple):
    repo: str
    tag: str | None
    """Chooses a GGUF file."""
    revision: str | None

    def __str__(self) -> str:
        return self.repo if self.tag is None else f"{self.repo}:{self.tag}"


def hub_name(model: object, revision: str | None) -> HubName | None:
    """From an id, or from the address of a repository or of its GGUF file."""
    if not isinstance(model, str):
        return None
    if address := _ADDRESS.fullmatch(model):
        own = unquote(address["branch"] or address["commit"] or "") or revision
        if revision not in (None, own):
            raise RequestError(f"revision is {revision!r}, but {model} names {own!r}")
        return HubName(address["repo"], unquote(address["file"] or "") or address["tag"], own)
    name = _ID.fullmatch(model)
    if name is None or name["repo"].endswith(_FILE_SUFFIXES) or PureWindowsPath(model).drive:
        return None
    return HubName(name["repo"], name["tag"], revision)


def suggestion(path: Path) -> str:
    """For a name that may be a mistyped path."""
    with suppress(OSError, ValueError):
        for neighbour in difflib.get_close_matches(path.name, os.listdir(path.parent), 1, 0.75):
            return f"Did you mean {path.parent / neighbour}? "
    return ""


class Needed(Flag):
    """Which of a model's files a caller is going to read."""

    TOKENIZER = auto()
    WEIGHTS = auto()
    SETTINGS = auto()
    """The small files that come with the weights."""


class MissingFile(ModelLoadError):
    """A listing lacks `file`, which the model needs."""

    def __init__(self, message: str, file: str = "") -> None:
        super().__init__(message)
        self.file = file


def entry_of_weights(exists: Callable[[str], bool]) -> str:
    """As in transformers, a single file wins over an index, which an earlier save may have left."""
    return _SHARD_INDEX if exists(_SHARD_INDEX) and not exists(_SINGLE_FILE) else _SINGLE_FILE


def optional_files(parts: Needed) -> list[str]:
    optional = [GENERATION_CONFIG] if parts & (Needed.WEIGHTS | Needed.SETTINGS) else []
    if Needed.TOKENIZER in parts:
        optional += [
            tokenizer_config.CONFIG_FILE,
            tokenizer_config.SPECIAL_TOKENS_FILE,
            tokenizer_config.TEMPLATE_FILE,
        ]
    return optional


def required_files(repo: str, files: list[str], parts: Needed) -> list[str]:
    required = ["tokenizer.json"] if Needed.TOKENIZER in parts else []
    if parts & (Needed.WEIGHTS | Needed.SETTINGS):
        required.append(CONFIG)
    if Needed.WEIGHTS in parts:
        required.append(entry_of_weights(files.__contains__))
        for file in filter(files.__contains__, _NOT_LOADABLE):
            raise ModelLoadError(f"{repo} has {file}, so it is {_NOT_LOADABLE[file]}")
    if missing := [file for file in required if file not in files]:
        raise MissingFile(_explain_missing(repo, files, missing), missing[0])
    return required


def fetch_checkpoint(
    repo: str, files: list[str], parts: Needed, get: Callable[[str], Path]
) -> Path:
    """Call `get` on each file that is needed, and return their folder.

    Optional files come first, so that an interrupted download leaves a required one missing.
    """
    optional, required = optional_files(parts), required_files(repo, files, parts)
    if Needed.TOKENIZER in parts:
        optional += filter(_is_named_template, files)
    paths = {file: get(file) for file in optional + required if file in files}
    if _SHARD_INDEX in paths:
        for shard in shard_files(str(paths[_SHARD_INDEX])):
            if shard not in files:
                raise MissingFile(f"{repo} has no {shard}, which {_SHARD_INDEX} names", shard)
            get(shard)
    return paths[required[0]].parent


def pick_gguf(repo: str, files: list[str], tag: str) -> list[str]:
    """The parts of the one model whose name is `tag` or has it as a word: Q4_K is not Q4_K_M."""
    choices = _gguf_files(files)
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[-./]", re.IGNORECASE)
    matches = [tag] if tag in choices else [file for file in choices if word.search(file)]
    if not choices:
        raise ModelLoadError(f"{repo} has no GGUF files: leave out ':{tag}'")
    if not matches:
        raise ModelLoadError(f"{repo} has no GGUF file for {tag!r}. It has: {', '.join(choices)}")
    models = sorted({tuple(part.as_posix() for part in gguf_parts(file)) for file in matches})
    if len(models) > 1:
        raise ModelLoadError(
            f"{tag!r} matches several files of {repo}: {', '.join(m[0] for m in models)}. "
            f"Name one in full, as in {repo}:{models[0][0]}"
        )
    if missing := [part for part in models[0] if part not in files]:
        raise MissingFile(f"{repo} has no {missing[0]}", missing[0])
    return list(models[0])


def _gguf_files(files: list[str]) -> list[str]:
    # These files hold an image encoder, a head that drafts tokens, or a quantiser's statistics.
    is_extra = re.compile(r"mmproj|imatrix\.gguf|(^|/)(mtp|eagle3|dflash|dspark)-").search
    return sorted(file for file in files if file.endswith(".gguf") and not is_extra(file))


def _is_named_template(file: str) -> bool:
    path = PurePosixPath(file)
    return str(path.parent) == tokenizer_config.NAMED_TEMPLATES_FOLDER and path.suffix == ".jinja"


def _explain_missing(repo: str, files: list[str], missing: list[str]) -> str:
    if choices := _gguf_files(files):
        return f"{repo} holds GGUF files: choose one as {repo}:QUANT. It has: {', '.join(choices)}"
    message = f"{repo} has no {' and no '.join(missing)}"
    if missing == ["tokenizer.json"]:
        return f"{message}: pass tokenizer= with a model or file that has one"
    return f"{message}: choose a model that is stored as safetensors or GGUF"
