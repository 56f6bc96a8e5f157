"""Whether new results may join those in a file."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scaffold_cpu.records import FileError
from scaffold_cpu.scaffolding import ModelWorker, Setup

from .figures import POOLED
from .problems import Problem
from .records import Run, differences
from .runner import Experiment, length_of

_log = logging.getLogger(__name__)


def resumed(path: Path, stored: Run, wanted: Run, problems: Sequence[Problem], setup: Setup) -> Run:
    """The `wanted` run with the results that its file holds, or a refusal. No model is loaded."""
    _check_same_run(path, stored, wanted, problems)
    _check_same_engine(path, stored.engine, engine := setup.identity())
    return replace(wanted, results=stored.results, engine=engine | stored.engine)


def _check_same_run(path: Path, stored: Run, wanted: Run, problems: Sequence[Problem]) -> None:
    changes = differences(stored.settings, wanted.settings)
    # A pooled method derives its smaller counts. Any other ran each, so they must match.
    if stored.settings.get("strategy") not in POOLED and stored.counts[:-1] != wanted.counts[:-1]:
        changes["samples"] = (stored.counts or stored.settings.get("samples"), wanted.counts)
    if changes:
        raise _refusal(path, f"other settings ({_described(changes)})")
    read_otherwise = 0
    for result in stored.results:
        problem = problems[result.index] if 0 <= result.index < len(problems) else None
        if problem and result.fingerprint == problem.fingerprint:
            continue
        is_version_1 = result.released_fingerprint is None
        if not (problem and is_version_1 and result.fingerprint == problem.released_fingerprint):
            raise _refusal(path, f"other problems (number {result.index + 1} differs)")
        read_otherwise += 1
    if read_otherwise:
        _log.warning(
            "%s: %d of its results are from a release that read less of the problem, or another "
            "reference; they stay as they are, so choose another --output to run them again",
            path,
            read_otherwise,
        )


def _check_same_engine(path: Path, stored: dict[str, Any], now: dict[str, Any]) -> None:
    """Other weights are another model. Another build or CPU only rounds differently."""
    known = stored.keys() & now.keys()
    changes = {name: pair for name, pair in differences(stored, now).items() if name in known}
    if other_model := [name for name in ("weights", "tokenizer") if name in changes]:
        raise _refusal(path, f"a model of this name whose {' and '.join(other_model)} differed")
    if "reward_weights" in changes:
        raise _refusal(path, "a reward model of this name whose weights differed")
    if changes:
        _log.warning(
            "%s was begun on another engine (%s), so its samples may differ from an unbroken run's",
            path,
            _described(changes),
        )


def check_same_cache(
    path: Path, stored: Run, experiment: Experiment, worker: ModelWorker, todo: Iterable[Problem]
) -> None:
    """A KV cache that holds less than the context cuts samples short. None holds all of it."""
    sizes = stored.engine.get("kv_tokens"), worker.identity().get("kv_tokens")
    if sizes[0] == sizes[1]:
        return
    lengths = [
        length_of(experiment.prompt(each, worker.tokenizer), worker.tokenizer) for each in todo
    ]
    longest = max(lengths + [result.prompt_tokens for result in stored.results])
    if min(filter(None, sizes)) < longest + (experiment.setup.limits["max_tokens"] or 0):
        before, after = (f"{size} tokens" if size else "the whole context" for size in sizes)
        raise FileError(
            path,
            f"it was made with a KV cache that held {before}, and this one holds {after}, so they "
            "would cut samples at different lengths; set --kv-cache-bytes as before, or choose "
            "another --output",
        )


def _described(changes: dict[str, tuple[Any, Any]]) -> str:
    return "; ".join(
        f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changes.items()
    )


def _refusal(path: Path, cause: str) -> FileError:
    return FileError(path, f"it was made with {cause}; choose another --output")
