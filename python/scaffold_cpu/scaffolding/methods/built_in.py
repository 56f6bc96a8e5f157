"""The built-in methods and scorers: how each is made, and which options it has."""

import inspect
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from scaffold_cpu.engine import EngineOptions

from ..controllers.adaptive_vote import AdaptiveVoteController
from ..controllers.beam import BeamSearchController
from ..controllers.best_of_n import BestOfNController
from ..controllers.deepconf import DeepConfController
from ..controllers.dynasor import DynasorController
from ..controllers.mcts import TreeSearchController
from ..controllers.native import NativeGenerationController
from ..controllers.native_reward import NativeRewardController
from ..controllers.particles import ParticleFilterController
from ..controllers.reward import (
    ConfidenceController,
    JudgeController,
    PlainStepsController,
    PRMController,
)
from ..controllers.vote import EarlyVoteController, MajorityVoteController, WeightedVoteController
from ..runtime.controller import Controller
from ..workers.cpu import CpuWorker
from ..workers.model import ModelWorker

DEFAULT_SAMPLES = 8
# The engine options that a reward model takes over. The rest describe the generator.
_SHARED_OPTIONS = ("num_threads", "enable_prefix_caching", "sample_store")


@dataclass(frozen=True)
class Ingredients:
    """What a method is made of. The defaults do for checking its options before a model loads."""

    samples: int
    options: Mapping[str, Any]
    sampling: Mapping[str, Any] = field(default_factory=dict)
    # The worker's limits on a whole text.
    limits: Mapping[str, Any] = field(default_factory=dict)
    answer_hooks: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: Any = None
    scorer: Controller = field(default_factory=ConfidenceController)

    def sampler(self) -> Controller:
        return NativeGenerationController(self.sampling)


@dataclass(frozen=True)
class Method:
    make: Callable[[Ingredients], Controller]
    # With their defaults.
    options: Mapping[str, Any] = field(default_factory=dict)
    default_samples: int = DEFAULT_SAMPLES
    samples_randomly: bool = True
    has_scorer: bool = False
    needs_tokenizer: bool = False


def _options_of(controller_cls: type, *supplied: str) -> dict[str, Any]:
    """A controller's keyword-only arguments, but for those that the method supplies."""
    supplied += ("sampling_params", "extract_answer", "same_answer")
    parameters = inspect.signature(controller_cls).parameters.values()
    keywords = (each for each in parameters if each.kind is each.KEYWORD_ONLY)
    return {each.name: each.default for each in keywords if each.name not in supplied}


def _greedy(given: Ingredients) -> Controller:
    return NativeGenerationController({**given.sampling, "temperature": 0.0})


def _vote(controller_cls: type[MajorityVoteController]) -> Method:
    def make(given: Ingredients) -> Controller:
        return controller_cls(given.sampler(), given.samples, **given.answer_hooks, **given.options)

    return Method(make, _options_of(controller_cls))


def _weighted_vote(given: Ingredients) -> Controller:
    return WeightedVoteController(
        given.sampler(), given.scorer, given.samples, **given.answer_hooks, **given.options
    )


def _best_of_n(given: Ingredients) -> Controller:
    return BestOfNController(given.sampler(), given.scorer, given.samples)


def _dynasor(given: Ingredients) -> Controller:
    hooks = {name: hook for name, hook in given.answer_hooks.items() if name == "same_answer"}
    chain = DynasorController(given.sampler(), given.tokenizer, **hooks, **given.options)
    if given.samples == 1:
        return chain
    return MajorityVoteController(chain, given.samples, **given.answer_hooks)


def _search(controller_cls: Any, **sized: Callable[[int], int]) -> Method:
    """`sized` makes arguments of the number of samples. All but the first are also options."""

    def make(given: Ingredients) -> Controller:
        options = {name: size(given.samples) for name, size in sized.items()} | {**given.options}
        # To the worker each step is a request, so it cannot hold a whole text to its limits.
        sampling = {**given.limits, **given.sampling}
        search: Controller = controller_cls(
            given.scorer, given.tokenizer, sampling_params=sampling, **options
        )
        return search

    options = dict.fromkeys(list(sized)[1:]) | _options_of(controller_cls, *sized)
    return Method(make, options, has_scorer=True, needs_tokenizer=True)


BUILT_IN = {
    "greedy": Method(_greedy, default_samples=1, samples_randomly=False),
    "vote": _vote(MajorityVoteController),
    "early-vote": _vote(EarlyVoteController),
    "adaptive-vote": _vote(AdaptiveVoteController),
    "weighted-vote": Method(_weighted_vote, _options_of(WeightedVoteController), has_scorer=True),
    "best-of-n": Method(_best_of_n, has_scorer=True),
    "deepconf": _vote(DeepConfController),
    "dynasor": Method(
        _dynasor, _options_of(DynasorController), default_samples=1, needs_tokenizer=True
    ),
    "beam": _search(BeamSearchController, samples_per_step=int, beam_width=lambda n: n // 4 or 1),
    "particles": _search(ParticleFilterController, particles=int),
    "mcts": _search(TreeSearchController, rollouts=int),
}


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
    """Loaded once, when it is first needed, however many strategies share it."""

    def __init__(self, name: str | os.PathLike[str], engine_options: Mapping[str, Any]) -> None:
        self.name = name
        self.options = EngineOptions.of(
            name, {key: engine_options.get(key) for key in _SHARED_OPTIONS}
        )
        self._worker: CpuWorker | None = None
        self._lock = threading.Lock()

    def check(self) -> None:
        """Refuse now what would fail to load. A model that has loaded needs no second look."""
        if self._worker is None:
            self.options.check()

    def worker(self) -> CpuWorker:
        with self._lock:
            if self._worker is None:
                self._worker = CpuWorker(self.options)
            return self._worker

    def shutdown(self) -> None:
        with self._lock:
            worker, self._worker = self._worker, None
        if worker is not None:
            worker.shutdown()
