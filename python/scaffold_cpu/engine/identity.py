"""What, besides a request, decides the bits of its answer, and the loading that vouches for it."""

import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from scaffold_cpu import _native, records
from scaffold_cpu._native import ModelLoadError
from scaffold_cpu.hub import entry_of_weights
from scaffold_cpu.text import Tokenizer, loaded_tokenizer

from .options import EngineOptions, ModelFiles
from .protocol import Engine

Identity = dict[str, Any]

CACHE_VARIABLE = "SCAFFOLD_CPU_CACHE"
_CHUNK_BYTES = 1 << 20
# A file this young could be written again within one tick of its file system's clock.
_SETTLING_SECONDS = 2.0

_known: dict[str, str] = {}


class LoadedModel(NamedTuple):
    """An engine that runs already."""

    engine: Engine
    tokenizer: Tokenizer
    options: EngineOptions
    identities: Sequence[Identity | None] = ()
    """If there is to be a store, one for each replica. None if its files changed as it loaded."""


def load_model(files: ModelFiles, options: EngineOptions, communicator: Any = None) -> LoadedModel:
    """Start an engine in this process."""
    before = _stamps(files)
    tokenizer = None if files.vocabulary is files.weights else files.vocabulary.path
    native = options.for_native(
        tokenizer=tokenizer, draft_model=files.draft, communicator=communicator
    )
    engine, identity = _native.Engine(str(files.weights.path), native, records), None
    if options.sample_store is not None:
        with suppress(ModelLoadError):
            info = engine.model_info()
            # The engine has read these from files that the digests do not cover.
            loaded = {
                name: getattr(info, name) for name in ("max_seq_len", "end_ids", "suppressed_ids")
            }
            identity = engine_identity(options, files) | loaded
    identity = identity if before == _stamps(files) else None
    return LoadedModel(
        engine, loaded_tokenizer(engine.tokenizer, files.vocabulary), options, [identity]
    )


def engine_identity(options: EngineOptions, files: ModelFiles | None = None) -> Identity:
    """As much as can be known without loading the model, which is downloaded if need be.

    `weights` and `tokenizer` are digests of contents, wherever the files lie.
    """
    files = files or options.locate()
    try:
        weights, tokenizer = _digest(_weight_files(files)), _digest([_tokenizer_file(files)])
    except OSError as error:
        raise ModelLoadError(f"{error.filename}: {error.strerror}") from error
    machine = {"build": _build(), "isa": _native.machine_info()[0]}
    return {"weights": weights, "tokenizer": tokenizer} | machine | options.that_change_bits()


def brief_identity(options: EngineOptions) -> dict[str, str]:
    """What the options themselves do not say, short enough for a message to quote."""
    if options.ray_address is None:
        identity, names = (
            engine_identity(options),
            ["weights", "tokenizer", "build", "isa", "ranks"],
        )
        identity["ranks"] = identity["tensor_parallel_size"]
    else:
        # A cluster's machines have builds of their own, and this one need not have the weights.
        identity, names = {}, ["weights", "tokenizer"]
        with suppress(ModelLoadError):
            identity = engine_identity(options) if os.path.exists(options.model) else {}
    return {name: str(identity[name])[:16] for name in names if name in identity}


def cache_folder() -> Path:
    """Where the package keeps what it could compute again. It need not exist."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "scaffold_cpu")


def _build() -> str:
    try:
        if _stamp(_MODULE) == _MODULE_AT_IMPORT:
            return _file_digest(_MODULE)
    except OSError:
        pass
    # The package was upgraded under this process, which still runs the old code.
    return f"replaced {_MODULE_AT_IMPORT}"


def _stamps(files: ModelFiles) -> list[str] | None:
    try:
        return [_stamp(file) for file in (*_weight_files(files), _tokenizer_file(files))]
    except (OSError, ModelLoadError):
        return None  # Loading explains it better.


def _weight_files(files: ModelFiles) -> list[Path]:
    path = files.weights.path
    if not path.is_dir():
        return _native.gguf_parts(path)
    index = path / entry_of_weights(lambda name: (path / name).exists())
    if index.suffix != ".json":
        return [path / "config.json", index]
    return [path / "config.json", index, *(path / name for name in _native.shard_files(str(index)))]


def _tokenizer_file(files: ModelFiles) -> Path:
    path = files.vocabulary.path
    return path / "tokenizer.json" if path.is_dir() else _native.gguf_parts(path)[0]


def _digest(files: list[Path]) -> str:
    return hashlib.sha256(" ".join(map(_file_digest, files)).encode()).hexdigest()


def _stamp(file: Path) -> str:
    """Differs once the file is written or replaced. Unlike mtime, ctime cannot be set back."""
    status = file.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _file_digest(file: Path) -> str:
    """The SHA-256 of its contents, noted so that gigabytes are not read at every start."""
    status = file.stat()
    if status.st_size <= _CHUNK_BYTES or abs(time.time() - status.st_ctime) < _SETTLING_SECONDS:
        return _read_digest(file)
    name = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()
    version = f"{name} {_stamp(file)}"
    if version not in _known:
        _known[version] = _noted_digest(file, cache_folder() / "digests" / name, version)
    return _known[version]


def _noted_digest(file: Path, note: Path, version: str) -> str:
    with suppress(OSError, ValueError):
        digest, seal = note.read_text("ascii").split()
        if seal == _seal(version, digest):
            return digest
    digest = _read_digest(file)
    with suppress(OSError):  # Without the note, the next start is only slower.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{digest} {_seal(version, digest)}\n", "ascii")
    return digest


def _seal(version: str, digest: str) -> str:
    """One comparison rejects a note that is out of date, half written or damaged."""
    return hashlib.sha256(f"{version} {digest}".encode()).hexdigest()


def _read_digest(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


_MODULE = Path(_native.__file__)
_MODULE_AT_IMPORT = _stamp(_MODULE)
