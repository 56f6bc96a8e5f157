"""The built-in methods: how each is made, and which options it has."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..controllers.beam import BeamSearchController
from ..controllers.best_of_n import BestOfNController
from ..controllers.deepconf import DeepConfController
from ..controllers.dynasor import DynasorController
from ..controllers.mcts import TreeSearchController
from ..controllers.native import NativeGenerationController
from ..controllers.particles import ParticleFilterController
from ..controllers.reward import ConfidenceController
from ..controllers.vote import (
    AdaptiveVoteController,
    EarlyVoteController,
    MajorityVoteController,
    WeightedVoteController,
)
from ..runtime.controller import Controller

DEFAULT_SAMPLES = 8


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
    # What a server must give: "logprobs", a "tokenizer" to continue text with, or "token ids" too.
    needs: tuple[str, ...] = ()


def _options_of(controller_cls: type, *supplied: str) -> dict[str, Any]:
    """A controller's keyword-only arguments, but for those that the method supplies."""
    supplied += ("sampling_params", "extract_answer", "same_answer")
    parameters = inspect.signature(controller_cls).parameters.values()
    keywords = (each for each in parameters if each.kind is each.KEYWORD_ONLY)
    return {each.name: each.default for each in keywords if each.name not in supplied}


def _greedy(given: Ingredients) -> Controller:
    return NativeGenerationController({**given.sampling, "temperature": 0.0})


def _vote(controller_cls: type[MajorityVoteController], *needs: str) -> Method:
    def make(given: Ingredients) -> Controller:
        return controller_cls(given.sampler(), given.samples, **given.answer_hooks, **given.options)

    return Method(make, _options_of(controller_cls), needs=needs)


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
    return Method(make, options, has_scorer=True, needs=("tokenizer", "token ids"))


BUILT_IN = {
    "greedy": Method(_greedy, default_samples=1, samples_randomly=False),
    "vote": _vote(MajorityVoteController),
    "early-vote": _vote(EarlyVoteController),
    "adaptive-vote": _vote(AdaptiveVoteController),
    "weighted-vote": Method(_weighted_vote, _options_of(WeightedVoteController), has_scorer=True),
    "best-of-n": Method(_best_of_n, has_scorer=True),
    "deepconf": _vote(DeepConfController, "logprobs"),
    "dynasor": Method(
        _dynasor, _options_of(DynasorController), default_samples=1, needs=("tokenizer",)
    ),
    "beam": _search(BeamSearchController, samples_per_step=int, beam_width=lambda n: n // 4 or 1),
    "particles": _search(ParticleFilterController, particles=int),
    "mcts": _search(TreeSearchController, rollouts=int),
}
