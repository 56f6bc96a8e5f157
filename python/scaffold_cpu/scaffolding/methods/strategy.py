"""Controllers by name, for every command that takes `--strategy`."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from scaffold_cpu.answers import ExtractAnswer, SameAnswer
from scaffold_cpu.engine import ModelName
from scaffold_cpu.hub import absolute_name
from scaffold_cpu.records import require_positive

from ..controllers.native import NativeGenerationController
from ..controllers.native_reward import NativeRewardController
from ..controllers.probe import ProbeController
from ..controllers.reward import ConfidenceController
from ..controllers.vote import MajorityVoteController
from ..runtime.branches import StrategySeed, check_seed, set_default_seed
from ..runtime.controller import Controller
from ..runtime.worker import Worker
from ..tasks.settings import TOKEN_LIMITS, known_settings
from ..workers.model import ModelWorker
from .built_in import BUILT_IN, DEFAULT_SAMPLES, Ingredients
from .functions import load_function
from .scorers import SCORER_NAMES, RewardModel, named_scorer, scorer_for

SettingValues = dict[str, Any]

STRATEGY_NAMES = tuple(BUILT_IN)
SAMPLES_HELP = f"default: {DEFAULT_SAMPLES}" + "".join(
    f"; for {name}, {method.default_samples}"
    for name, method in BUILT_IN.items()
    if method.samples_randomly and method.default_samples != DEFAULT_SAMPLES
)
# What every strategy but greedy samples with, unless it is told otherwise.
DEFAULT_SAMPLING = {"temperature": 0.7, "top_p": 0.95}
_RANDOMNESS = ("temperature", "top_k", "top_p", "min_p")
# A worker's settings that are about a whole text, where a search sends it steps.
_WHOLE_TEXT = (*TOKEN_LIMITS, "stop_line")
_USE_A_SCORED = "use --strategy best-of-n, weighted-vote or a search"
# The keywords of a factory that no option may set.
_SUPPLIED = ("sampling_params", "samples", "scorer", "extract_answer", "same_answer")


class Strategy:
    """A built-in method, or `module:factory` or `file.py:factory`, with its `options`.

    Everything is checked here, before any model has been loaded. `build` loads the
    `reward_model`, with those of the generator's `engine_options` that suit any model, and
    `shutdown` stops it. A factory is called as `factory(worker, **keywords)`, and gives a
    controller or (controller, workers). docs/methods.md lists the keywords.
    """

    def __init__(
        self,
        name: str,
        *,
        sampling_params: Mapping[str, Any] | None = None,
        samples: int | None = None,
        extract_answer: ExtractAnswer | None = None,
        same_answer: SameAnswer | None = None,
        options: Mapping[str, Any] | None = None,
        reward_model: ModelName | RewardModel | None = None,
        engine_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self._method, self._source_digest = name, BUILT_IN.get(name), None
        self._sampling = known_settings(sampling_params or {}, "sampling_params")
        check_seed(self._sampling.get("seed"))
        self._hooks = _given(extract_answer=extract_answer, same_answer=same_answer)
        self._options = dict(options or {})
        if not isinstance(reward_model, RewardModel | None):
            reward_model = RewardModel(reward_model, engine_options or {})
        self._reward_model = reward_model
        if self._method is None:
            choices = [*STRATEGY_NAMES, "module:factory"]
            self._factory, self._source_digest = load_function(name, "strategy", choices)
        self._check_options()
        self._scorer, self._scorer_settings = named_scorer(
            self._options.get("scorer", SCORER_NAMES[0])
        )
        self._size(samples)
        if self._reward_model:
            self._reward_model.check()

    def varied(
        self,
        name: str | None = None,
        samples: int | None = None,
        *,
        extract_answer: ExtractAnswer | None = None,
        same_answer: SameAnswer | None = None,
    ) -> "Strategy":
        """This strategy with what is given in place of its own. The two share a reward model.

        `name` must be that of a built-in method. Another method keeps the sampling settings and
        the scorer, as far as it has a use for them, and starts from its own samples and options.
        """
        hooks = self._hooks | _given(extract_answer=extract_answer, same_answer=same_answer)
        if name is not None and name != self.name:
            sampling = (
                without_randomness(self._sampling) if self.name == "greedy" else self._sampling
            )
            return built_in_strategy(
                name, samples, sampling, self._reward_model, self._options, **hooks
            )
        other = copy.copy(self)
        other._hooks = hooks
        other._size(self._given_samples if samples is None else samples)
        return other

    def build(
        self, worker: ModelWorker, advice: Mapping[str, Any] | None = None
    ) -> tuple[Controller, Mapping[Hashable, Worker]]:
        """The two arguments of `ScaffoldingLlm`.

        `advice` is how the model's makers say to sample. It comes before a built-in default.
        """
        judge = self._reward_model.worker(worker) if self._reward_model else worker
        renders_chats = self._scorer is None and not worker.reads_conversations
        if ("tokenizer" in self.needs or renders_chats) and worker.tokenizer is None:
            raise ValueError(f"the strategy {self.name} needs a worker that was given a tokenizer=")
        if self._reward_model:
            scorer = self._reward_model.scorer(worker, self._step_separator())
        else:
            scorer = self._scorer or scorer_for(worker, step_separator=self._step_separator())
        if self._method:
            made: Any = self._method.make(self._ingredients(worker, scorer, advice))
        else:
            made = self._factory(worker, **self._keywords(scorer))

        tag = NativeGenerationController.WorkerTag.GENERATION
        # A controller may have tags of its own, and they all mean this worker.
        every_tag = defaultdict(lambda: worker, {tag: worker})
        controller, workers = made if isinstance(made, tuple) else (made, every_tag)
        if not isinstance(controller, Controller):
            raise ValueError(f"{self.name} gave a {type(controller).__name__}, not a Controller")
        if not isinstance(scorer, ConfidenceController):
            workers = copy.copy(workers) if isinstance(workers, dict) else dict(workers)
            workers[NativeRewardController.WorkerTag.REWARD] = judge
        set_default_seed(controller, self._sampling.get("seed"))
        return controller, workers

    def settings(self, advice: Mapping[str, Any] | None = None) -> SettingValues:
        """What decides its answers. Defaults are spelt out, but for those of the options."""
        own: SettingValues = {"strategy": self.name, "strategy_source": self._source_digest}
        if options := self._changed_options():
            own["options"] = options
        if "scorer_source" in (named := self._scorer_settings):
            options["scorer"], own["scorer_source"] = named["scorer"], named["scorer_source"]
        if self._reward_model:
            own["reward_model"] = absolute_name(self._reward_model.name)
        return own | {"samples": self.samples} | self._default_sampling(advice) | self._sampling

    @property
    def counts_votes(self) -> bool:
        if self._method is None:
            return self._takes("extract_answer")
        made = self._method.make(Ingredients(self.samples or 1, self._method_options()))
        return isinstance(made, MajorityVoteController)

    @property
    def needs(self) -> tuple[str, ...]:
        """As `Method.needs`, with its scorer's."""
        if self._method is None:
            return ()
        reads_logprobs = self._scorer is None or isinstance(self._scorer, ConfidenceController)
        by_logprobs = self._method.has_scorer and reads_logprobs and not self._reward_model
        return (*self._method.needs, *["logprobs"] * by_logprobs)

    @property
    def runs_tests(self) -> bool:
        return self._options.get("scorer") == "tests"

    def shutdown(self) -> None:
        """Stop the reward model, if one was loaded. May be called more than once."""
        if self._reward_model:
            self._reward_model.shutdown()

    def __enter__(self) -> "Strategy":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def _size(self, samples: int | None) -> None:
        """Set the number of samples, which is the last thing that the checks need."""
        if samples is not None:
            require_positive(samples=samples)
            if not self._takes("samples"):
                raise ValueError(f"the strategy {self.name} cannot use samples")
        self._given_samples = samples
        # None if that is up to the user's factory.
        self.samples = samples or (self._method.default_samples if self._method else None)
        self._check_sampling()
        if self._method:
            self._method.make(Ingredients(self.samples or 1, self._method_options()))
            return
        try:
            inspect.signature(self._factory).bind(None, **self._keywords(ConfidenceController()))
        except TypeError as error:
            raise ValueError(f"cannot call {self.name} as factory(worker, ...): {error}") from None

    def _check_sampling(self) -> None:
        if self.name == "greedy":
            _refuse_randomness(self._sampling)
        # The request gets the seed, so even a factory that takes no sampling_params is seeded.
        unusable = [key for key in self._sampling if key != "seed"]
        if unusable and not self._takes("sampling_params"):
            raise ValueError(
                f"the strategy {self.name} cannot use {', '.join(unusable)}: "
                "it takes no sampling_params"
            )

    def _check_options(self) -> None:
        known = self._default_options()
        for key in self._options:
            if key not in known and (self._method or key in _SUPPLIED or not self._takes(key)):
                listed = f"its options are {', '.join(known)}" if known else "it has none"
                listed = _USE_A_SCORED if key == "scorer" else listed
                raise ValueError(f"the strategy {self.name} has no option {key!r}: {listed}")
        if self._reward_model and not self._takes("scorer"):
            raise ValueError(
                f"the strategy {self.name} has no scorer to use a reward model for: {_USE_A_SCORED}"
            )
        if self._reward_model and "scorer" in self._options:
            raise ValueError("a reward model is the scorer, so the option scorer cannot apply")

    def _default_options(self) -> SettingValues:
        scorer = {"scorer": SCORER_NAMES[0]} if self._takes("scorer") else {}
        if self._method:
            return {**scorer, **self._method.options}
        after_worker = list(inspect.signature(self._factory).parameters.values())[1:]
        named = (p for p in after_worker if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD))
        return scorer | {p.name: p.default for p in named if p.name not in _SUPPLIED}

    def _changed_options(self) -> SettingValues:
        defaults = self._default_options()
        return {k: v for k, v in self._options.items() if k not in defaults or v != defaults[k]}

    def _method_options(self) -> SettingValues:
        return {key: value for key, value in self._options.items() if key != "scorer"}

    def _step_separator(self) -> str | None:
        """A search's steps are its reward model's too."""
        separator = (self._default_options() | self._options).get("step_separator")
        return separator if isinstance(separator, str) else None

    def _ingredients(
        self, worker: ModelWorker, scorer: Controller, advice: Mapping[str, Any] | None
    ) -> Ingredients:
        # A command's stop strings are for the reply, even if they are only white space.
        stops = {"stop_in_thinking": False} if self._sampling.get("stop") else {}
        is_by_confidence = self._takes("scorer") and isinstance(scorer, ConfidenceController)
        scores: SettingValues = (
            {"logprobs": 0} if is_by_confidence and not worker.sums_logprobs else {}
        )
        if isinstance(scorer, ProbeController):
            scores = scorer.sampling_params
        return Ingredients(
            self.samples or 1,
            self._method_options(),
            sampling=self._default_sampling(advice) | stops | scores | self._seeded_sampling(),
            limits=_given(**{name: getattr(worker.sampling_params, name) for name in _WHOLE_TEXT}),
            answer_hooks=self._hooks,
            tokenizer=worker.tokenizer,
            scorer=scorer,
        )

    def _keywords(self, scorer: Controller) -> SettingValues:
        offered: SettingValues = {"sampling_params": self._seeded_sampling(), **self._hooks}
        if self.samples is not None:
            offered["samples"] = self.samples
        # A factory that passes its `**kwargs` on expects no scorer unless one was chosen.
        is_chosen = self._reward_model or "scorer" in self._options
        if is_chosen or "scorer" in inspect.signature(self._factory).parameters:
            offered["scorer"] = scorer
        return {k: v for k, v in offered.items() if self._takes(k)} | self._method_options()

    def _seeded_sampling(self) -> SettingValues:
        seed = self._sampling.get("seed")
        return self._sampling | ({} if seed is None else {"seed": StrategySeed(seed)})

    def _default_sampling(self, advice: Mapping[str, Any] | None) -> SettingValues:
        return (
            DEFAULT_SAMPLING | dict(advice or {})
            if self._method and self._method.samples_randomly
            else {}
        )

    def _takes(self, keyword: str) -> bool:
        if self._method:
            own = {"samples": self._method.samples_randomly, "scorer": self._method.has_scorer}
            return own.get(keyword, True)
        parameters = inspect.signature(self._factory).parameters.values()
        return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in parameters)


def built_in_strategy(
    name: str,
    samples: int | None,
    sampling_params: Mapping[str, Any],
    reward_model: RewardModel | None,
    options: Mapping[str, Any] | None = None,
    **hooks: Any,
) -> Strategy:
    """With as much of these settings, which are a command's or another method's, as it can use."""
    if name not in BUILT_IN:
        raise ValueError(f"unknown strategy {name!r}: use {', '.join(STRATEGY_NAMES)}")
    has_scorer = BUILT_IN[name].has_scorer
    return Strategy(
        name,
        samples=samples,
        sampling_params=without_randomness(sampling_params)
        if name == "greedy"
        else sampling_params,
        options={
            key: value for key, value in (options or {}).items() if key == "scorer" and has_scorer
        },
        reward_model=reward_model if has_scorer else None,
        **hooks,
    )


def without_randomness(settings: Mapping[str, Any]) -> SettingValues:
    return {name: value for name, value in settings.items() if name not in _RANDOMNESS}


def _given(**values: Any) -> SettingValues:
    return {name: value for name, value in values.items() if value is not None}


def _refuse_randomness(settings: SettingValues) -> None:
    for name in _RANDOMNESS:
        if settings.get(name) is not None and (name, settings[name]) != ("temperature", 0):
            raise ValueError(f"the strategy greedy does not sample, so it cannot use {name}")
