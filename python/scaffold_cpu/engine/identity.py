"""What, besides a request, decides the bits of its answer, and the loading that vouches for it."""

import hashlib
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from scaffold_cpu import _native, records
from scaffold_cpu._native import ModelLoadError
from scaffold_cpu.hub import Location, entry_of_weights
from scaffold_cpu.text import Tokenizer, loaded_tokenizer

from .options import EngineOptions, ModelFiles
from .protocol import Engine

Identity = dict[str, Any]

# Raise it with any change of arithmetic or sampling. The tests tie it to their golden bits.
ARITHMETIC_VERSION = 2
# Small enough to stay in a core's own cache.
_CHUNK_BYTES = 256 << 10
# The parts of a file are hashed side by side.
_PART_BYTES = 32 << 20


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


def engine_identity(
    options: EngineOptions, files: ModelFiles | None = None, *, by_sha256: bool = False
) -> Identity:
    """As much as can be known without loading the model, which is downloaded if need be.

    `weights` and `tokenizer` are digests of contents. The results files of 0.1 have them all
    `by_sha256`, which is too slow to run at each load.
    """
    files = files or options.locate()

    def digest(paths: list[Path], location: Location) -> str:
        is_on_hub = not os.path.exists(location.name)
        parts = (_file_digest(path, is_on_hub, by_sha256) for path in paths)
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    try:
        weights = digest(_weight_files(files), files.weights)
        tokenizer = digest([_tokenizer_file(files)], files.vocabulary)
    except OSError as error:
        raise ModelLoadError(f"{error.filename}: {error.strerror}") from error
    machine = {"arithmetic": ARITHMETIC_VERSION, "isa": arithmetic_isa()}
    return {"weights": weights, "tokenizer": tokenizer} | machine | options.that_change_bits()


def brief_identity(options: EngineOptions, *, by_sha256: bool = False) -> dict[str, str]:
    """What the options themselves do not say, short enough for a message to quote."""
    if options.ray_address is None:
        identity = engine_identity(options, by_sha256=by_sha256)
        names = ["weights", "tokenizer", "arithmetic", "isa", "ranks"]
        identity["ranks"] = identity["tensor_parallel_size"]
    else:
        # A cluster's machines have builds of their own, and this one need not have the weights.
        identity, names = {}, ["weights", "tokenizer"]
        with suppress(ModelLoadError):
            if os.path.exists(options.model):
                identity = engine_identity(options, by_sha256=by_sha256)
    return {name: str(identity[name])[:16] for name in names if name in identity}


def arithmetic_isa() -> str:
    """The instruction set whose bits this machine gives. i8mm only makes the same sums sooner."""
    return _native.machine_info()[0].removesuffix("-i8mm")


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


def _stamp(file: Path) -> str:
    """Tells whether the file was written or replaced while it was being loaded."""
    status = file.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _file_digest(file: Path, is_on_hub: bool, by_sha256: bool) -> str:
    """No timestamp is trusted: a write through a memory map may leave them all as they were."""
    # The Hub's cache names a large file by its SHA-256.
    if is_on_hub and re.fullmatch("[0-9a-f]{64}", blob := file.resolve().name):
        return blob
    size = file.stat().st_size
    if is_on_hub or by_sha256:
        return _hashed(file, hashlib.sha256(), 0, size)
    starts = range(0, size, _PART_BYTES)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(
            pool.map(lambda at: _hashed(file, xxhash.xxh3_128(), at, _PART_BYTES), starts)
        )


def _hashed(file: Path, digest: Any, start: int, size: int) -> str:
    with file.open("rb", buffering=0) as stream:
        stream.seek(start)
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        while count := stream.readinto(chunk[:size]):
            digest.update(chunk[:count])
            size -= count
    return str(digest.hexdigest())
