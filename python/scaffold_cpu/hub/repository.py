"""One model's files on the Hub, and in the cache that all its clients share."""

import logging
import os
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from types import ModuleType

from scaffold_cpu._native import ModelLoadError
from scaffold_cpu.records import replacing

from .files import (
    CONFIG,
    HubName,
    MissingFile,
    Needed,
    fetch_checkpoint,
    optional_files,
    pick_gguf,
    required_files,
    suggestion,
)

_TIMEOUT_SECONDS = 60
# With a copy in the cache that is probably whole, a dead network is not worth a long wait.
_CHECK_TIMEOUT_SECONDS = 5
_PAUSES_SECONDS = (1, 2, 4, 8)
_BUSY = (429, 500, 502, 503, 504)
# Twice the largest header of a model that runs here.
_GGUF_START_BYTES = 32 << 20
_LATER_PART_START_BYTES = 1 << 20

_log = logging.getLogger("scaffold_cpu.hub")


def _import_hub() -> ModuleType:
    """Imported late, because a local model should not pay for it."""
    # The variable reaches the Hub's native downloader; the constant, a client imported earlier.
    telemetry_off = os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1") == "1"
    import huggingface_hub.constants
    import huggingface_hub.errors

    if telemetry_off:
        huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    return huggingface_hub


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


class Repository:
    def __init__(self, name: HubName, parts: Needed) -> None:
        self._hub = _import_hub()
        self._name = name
        self._parts = parts
        self._uncached_file: str | None = None
        folder = f"models--{name.repo.replace('/', '--')}"
        self._cache = Path(self._hub.constants.HF_HUB_CACHE) / folder

    def fetch(self) -> Path:
        """The model's folder or GGUF file. All that is downloaded comes from one commit."""
        if (path := self.cached()) is None:
            with self._explaining():
                return self._download(*self._listing())
        if unknown := self._unaccounted_for(path):
            try:
                return self._download(*self._list(path.name, _CHECK_TIMEOUT_SECONDS))
            except Exception:
                files = ", ".join(unknown)
                _log.warning(
                    "using %s as cached: the Hub cannot be asked for %s", self._name, files
                )
        return path

    def cached(self) -> Path | None:
        """The model's path if the cache has what it needs, found without touching the network."""
        repo, _, revision = self._name
        with suppress(OSError, ValueError, ModelLoadError):
            folder = Path(
                self._hub.snapshot_download(
                    repo, revision=revision, local_files_only=True, allow_patterns=[]
                )
            )

            def require(file: str) -> Path:
                if not (folder / file).exists():
                    raise MissingFile(f"{folder} has no {file}", file)
                return folder / file

            present = (file.relative_to(folder).as_posix() for file in folder.rglob("*"))
            try:
                return self._get_all(self._remembered_listing() or list(present), require)
            except MissingFile as error:
                self._uncached_file = error.file
        return None

    def fetch_settings(self, scratch: Path) -> list[Path]:
        """The `config.json`, or the start of each GGUF file for which the server gives it."""
        repo, tag, _ = self._name
        with self._explaining():
            commit, files = self._listing()
            if tag is None:
                required_files(repo, files, self._parts)
                return [Path(self._hub.hf_hub_download(repo, CONFIG, revision=commit))]
        starts = []
        for number, part in enumerate(pick_gguf(repo, files, tag)):
            size = _LATER_PART_START_BYTES if number else _GGUF_START_BYTES
            # If this fails, the download explains it better.
            with suppress(OSError, HTTPException):
                (start := scratch / f"{number}.gguf").write_bytes(
                    self._start_of(part, commit, size)
                )
                starts.append(start)
        return starts

    def _start_of(self, file: str, commit: str, size: int) -> bytes:
        # The Hub's client cannot fetch part of a file.
        url = self._hub.hf_hub_url(self._name.repo, file, revision=commit)
        request = urllib.request.Request(url, headers={"Range": f"bytes=0-{size - 1}"})
        for header, value in self._hub.utils.build_hf_headers().items():
            request.add_unredirected_header(header, value)  # The token is for the Hub alone.
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            return bytes(response.read(size))

    def _listing(self) -> tuple[str, list[str]]:
        for pause in _PAUSES_SECONDS:
            try:
                return self._list(self._name.revision, _TIMEOUT_SECONDS)
            except Exception as error:
                if _status(error) not in _BUSY:
                    raise
            time.sleep(pause)
        return self._list(self._name.revision, _TIMEOUT_SECONDS)

    def _list(self, revision: str | None, timeout: float) -> tuple[str, list[str]]:
        """A commit, and its files."""
        info = self._hub.HfApi().model_info(self._name.repo, revision=revision, timeout=timeout)
        return info.sha, [sibling.rfilename for sibling in info.siblings or []]

    def _download(self, commit: str, files: list[str]) -> Path:
        def get(file: str) -> Path:
            return Path(self._hub.hf_hub_download(self._name.repo, file, revision=commit))

        path = self._get_all(files, get)
        # The client keeps these records only when asked for an absent file, or by branch.
        for file in set(optional_files(self._parts)) - set(files):
            self._record(f".no_exist/{commit}/{file}", "")
        if self._name.revision != commit:
            self._record(f"refs/{self._name.revision or 'main'}", commit)
        return path

    def _record(self, name: str, text: str) -> None:
        file = self._cache / name
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft:
            draft.write_bytes(text.encode())

    def _unaccounted_for(self, snapshot: Path) -> list[str]:
        """Optional files that are neither cached nor known to be absent."""
        if self._name.tag is not None or self._remembered_listing():
            return []
        places = (snapshot, self._cache / ".no_exist" / snapshot.name)
        optional = optional_files(self._parts)
        return [file for file in optional if not any((place / file).exists() for place in places)]

    def _remembered_listing(self) -> list[str]:
        """Newer clients remember what a repository holds."""
        if hasattr(self._hub, "get_cached_repo_tree"):
            with suppress(self._hub.errors.CachedRepoTreeNotFoundError):
                tree = self._hub.get_cached_repo_tree(self._name.repo, revision=self._name.revision)
                return [file.path for file in tree]
        return []

    def _get_all(self, files: list[str], get: Callable[[str], Path]) -> Path:
        repo, tag, _ = self._name
        if tag is None:
            return fetch_checkpoint(repo, files, self._parts, get)
        first, *others = pick_gguf(repo, files, tag)
        for part in others if Needed.WEIGHTS in self._parts else ():
            get(part)
        return get(first)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ModelLoadError:
            raise
        except Exception as error:  # Each version of the client has its own transport errors.
            raise ModelLoadError(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        errors, repo = self._hub.errors, self._name.repo
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, "
                "then set HF_TOKEN or run `hf auth login`"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            revision = self._name.revision
            return f"{repo} has no revision {revision!r}: name a branch, tag or commit of it"
        if isinstance(error, errors.HFValidationError) or _status(error) in (401, 403, 404):
            return (
                f"{repo} is neither a local path nor a model that the Hub will serve. "
                f"{suggestion(Path(repo).absolute())}Check the spelling; "
                "for a private model, set HF_TOKEN or run `hf auth login`"
            )
        if self._hub.constants.HF_HUB_OFFLINE:
            lack = f" ({self._uncached_file} is missing)" if self._uncached_file else ""
            return (
                f"{self._name} is not a local path, is not completely in the cache{lack}, and "
                "HF_HUB_OFFLINE is set: unset it to download the model"
            )
        cause = " ".join(str(error).split()) or type(error).__name__
        return (
            f"could not download {repo} ({cause}). Check the connection and the free disk space, "
            "then try again: the files that are complete are kept"
        )
