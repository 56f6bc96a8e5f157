"""The scorers that a command can name: by the option `scorer`, or as its reward model."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scaffold_cpu.engine import EngineOptions, brief_identity
from scaffold_cpu.records import opening

from ..controllers.checks import ExamplesController, FunctionController
from ..controllers.native_reward import NativeRewardController
from ..controllers.probe import Probe, ProbeController
from ..controllers.reward import (
    ConfidenceController,
    JudgeController,
    PlainStepsController,
    PRMController,
)
from ..workers.cpu import CpuWorker
from ..workers.model import ModelWorker
from .functions import UsersFunction, source_digest, users_function

# The first is the default.
SCORER_NAMES = ("confidence", "judge", "tests")
# The engine options that a reward model takes over. The rest describe the generator.
_SHARED_OPTIONS = ("num_threads", "enable_prefix_caching", "sample_store")


def named_scorer(name: UsersFunction) -> tuple[NativeRewardController | None, dict[str, Any]]:
    """The scorer, unless it is the judge, which needs a model. And the settings that name it."""
    if name in SCORER_NAMES:
        known = {"confidence": ConfidenceController, "tests": ExamplesController}.get(str(name))
        return known() if known else None, {"scorer": name}
    function, settings = users_function(name, "scorer", ("row", "text"), SCORER_NAMES)
    return FunctionController(function), settings


def scorer_for(worker: ModelWorker, *, step_separator: str | None = None) -> NativeRewardController:
    """The scorer that suits the worker's model, by its head. Give the worker the tag `REWARD`.

    `step_separator` is where the generator's steps end, if not where the model's own do.
    """
    head, tokenizer = worker.head, worker.tokenizer
    if head == "vocabulary":
        return JudgeController(tokenizer)
    if head == "sequence":
        if tokenizer.chat_template is None:
            return NativeRewardController()
        return PRMController(tokenizer, split_steps=False, separate_token="")
    if head == "process":
        return PRMController(tokenizer, step_token=step_separator or "\n\n")
    # Skywork's models have a value head. Those that TRL trains are token classifiers.
    is_value = head == "value"
    own = "\n" if is_value else "\n\n"
    return PlainStepsController(
        tokenizer, separator=own, step_token=step_separator or own, averages=is_value
    )


class RewardModel:
    """A model or a probe. A model loads when it is first needed, however many share it."""

    def __init__(self, name: str | os.PathLike[str], engine_options: Mapping[str, Any]) -> None:
        self.name = name
        self.options = EngineOptions.of(
            name, {key: engine_options.get(key) for key in _SHARED_OPTIONS}
        )
        self.probe = Probe.load(name) if _is_probe(Path(name)) else None
        self._worker: CpuWorker | None = None
        self._lock = threading.Lock()

    def check(self) -> None:
        """Refuse now what would fail to load. A model that has loaded needs no second look."""
        if self._worker is None and self.probe is None:
            self.options.check()

    def digest(self, *, by_sha256: bool) -> str:
        if self.probe:
            return source_digest(self.probe.weights.tobytes())
        return brief_identity(self.options, by_sha256=by_sha256)["weights"]

    def scorer(self, generator: ModelWorker, step_separator: str | None) -> NativeRewardController:
        if self.probe:
            return ProbeController(self.probe, generator)
        return scorer_for(self.worker(generator), step_separator=step_separator)

    def worker(self, generator: ModelWorker) -> ModelWorker:
        """The one that its scorer's tasks go to."""
        if self.probe:
            return generator
        with self._lock:
            if self._worker is None:
                self._worker = CpuWorker(self.options)
            return self._worker

    def shutdown(self) -> None:
        with self._lock:
            worker, self._worker = self._worker, None
        if worker is not None:
            worker.shutdown()


def _is_probe(path: Path) -> bool:
    """A model is a folder, a GGUF file or a name on the Hub."""
    if not os.path.isfile(path) or path.suffix.lower() == ".gguf":
        return False
    with opening(path), path.open("rb") as file:
        return file.read(4) != b"GGUF"
