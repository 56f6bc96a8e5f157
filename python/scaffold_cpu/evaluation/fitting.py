"""`fit`: a probe from graded results, and what it would gain on problems that it has not seen."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from scaffold_cpu import LLM, SamplingParams
from scaffold_cpu.answers import same_value, tally
from scaffold_cpu.engine import EngineOptions, brief_identity
from scaffold_cpu.scaffolding import Probe, probe_features, prompt_in

from .figures import mean_and_interval
from .records import Result, Run
from .results_file import read_runs

Floats = NDArray[Any]

FOLDS = 5
# With fewer problems that have both right and wrong samples, an interval is itself unsure.
ENOUGH_PROBLEMS = 30
# Inverse strengths of the L2 penalty, as scikit-learn's C.
_STRENGTHS = (0.0003, 0.001, 0.003, 0.01)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """Every figure is of samples that were scored by a probe fitted to other problems."""

    probe: Probe
    problems: int
    mixed_problems: int
    """Those with both right and wrong samples. Only they can teach or gain anything."""
    auc: float
    auc_interval: tuple[float, float]
    vote_accuracy: float
    gain: float
    gain_interval: tuple[float, float]

    @property
    def verdict(self) -> str:
        if self.mixed_problems < ENOUGH_PROBLEMS:
            return "too few problems"
        if self.gain_interval[0] > 0:
            return "helps"
        # Ranking that is better than chance should gain something, given more problems.
        return (
            "too few problems" if self.gain > 0 and self.auc_interval[0] > 0.5 else "does not help"
        )

    def to_dict(self) -> dict[str, Any]:
        """As `fit --json` prints it."""
        figures = {name: value for name, value in vars(self).items() if name != "probe"}
        return figures | {"verdict": self.verdict}


class Pool(NamedTuple):
    """The samples that one run drew for one problem."""

    problem: str
    correct: NDArray[np.bool_]
    groups: list[int | None]
    """Equal for samples that agree. None abstains."""
    features: Floats | None
    """None if all are right or all wrong."""


def fit(
    results: Iterable[Run | str | PathLike[str]] | str | PathLike[str],
    *,
    model: str | PathLike[str] | None = None,
    progress: bool = False,
    **engine_options: Any,
) -> Fit:
    """Do what `scaffold-cpu fit` does. `model` is needed only if the results' one has moved."""
    runs = read_runs(results)
    options = _engine_of(runs, model, engine_options)
    digest = brief_identity(options)["weights"]
    for name, run in runs.items():
        if run.engine.get("weights") != digest:
            raise ValueError(f"{name} was not made with these weights of {options.model}")
    # Two methods may have drawn the very same samples.
    distinct = {
        (result.fingerprint, *(each.text for each in result.samples)): (run, result)
        for run in runs.values()
        for result in run.results
        if len(result.samples) > 1 and result.trace
    }
    mixed = {key: result for key, (_, result) in distinct.items() if _is_mixed(result)}
    if (count := len({key[0] for key in mixed})) < FOLDS:
        raise ValueError(
            f"too few problems to fit a probe: {count} have both right and wrong samples; "
            "run eval --strategy vote on some hundreds"
        )
    with LLM(options) as llm:
        layers = [round(2 * llm.model_info.num_layers / 3)]
        bar = tqdm(mixed.items(), unit="problem", disable=None if progress else True)
        features = {key: _features(llm, result, layers) for key, result in bar}
    pools = [
        Pool(
            key[0],
            np.array([s.correct for s in result.samples]),
            _groups(run, result),
            features.get(key),
        )
        for key, (run, result) in sorted(distinct.items())
    ]
    weights, bias, figures = cross_validated(pools)
    return Fit(probe=Probe(str(options.model), digest, layers, weights, bias), **figures)


def _engine_of(runs: Mapping[str, Run], model: Any, given: Mapping[str, Any]) -> EngineOptions:
    settings = next(iter(runs.values())).settings
    names = ("revision", "tokenizer", "quantization", "kv_cache_bits", "max_seq_len")
    return EngineOptions.of(
        model or settings["model"], {n: settings.get(n) for n in names} | {**given}
    )


def _is_mixed(result: Result) -> bool:
    return len({sample.correct for sample in result.samples}) > 1


def _groups(run: Run, result: Result) -> list[int | None]:
    groups = [sample.group for sample in result.samples]
    if any(group is not None for group in groups):
        return groups
    # A program's `answer` is its verdict, which no vote may see.
    answers = [each.text if run.is_code else each.answer or None for each in result.samples]
    for number, group in enumerate(tally(answers) if run.is_code else tally(answers, same_value)):
        for at in group.samples:
            groups[at] = number
    return groups


def _features(llm: LLM, result: Result, layers: list[int]) -> Floats:
    trace, requests = result.trace or {}, []
    for sample, traced in zip(result.samples, trace["samples"], strict=True):
        prompt = llm.tokenizer.encode(prompt_in(trace, traced.get("task", 0)))
        reply = llm.tokenizer.encode(sample.text, add_special_tokens=False)
        # A sample's last state is that which predicted its end token, or its last one.
        tokens = prompt + reply[: -1 if sample.truncated else None]
        params = SamplingParams(max_tokens=0, hidden_layers=layers, logits_from=len(prompt) - 1)
        requests.append(llm.generate_async(tokens, params))
    states: list[Any] = [request.result().hidden_states for request in requests]
    return np.stack(list(map(probe_features, states)))


def cross_validated(pools: Sequence[Pool]) -> tuple[Floats, float, dict[str, Any]]:
    """The weights and the bias from all pools, and the figures of a `Fit`."""
    mixed = [(pool, pool.features) for pool in pools if pool.features is not None]
    problems = sorted({pool.problem for pool, _ in mixed})
    fold_of = {problem: at % FOLDS for at, problem in enumerate(problems)}
    # Centring removes a problem's difficulty, which cannot change its vote.
    centred = np.concatenate([features - features.mean(axis=0) for _, features in mixed])
    correct = np.concatenate([pool.correct for pool, _ in mixed])
    folds = np.concatenate([[fold_of[pool.problem]] * len(pool.correct) for pool, _ in mixed])

    @cache
    def fitted(without: frozenset[int], strength: float) -> Floats:
        used = ~np.isin(folds, list(without))
        return logistic_weights(centred[used], correct[used], strength)

    def tuned(without: frozenset[int]) -> Floats:
        def held_out_auc(strength: float) -> float:
            held = ((p, x, fold_of[p.problem]) for p, x in mixed)
            return sum(
                _auc(x @ fitted(without | {fold}, strength), pool.correct)
                for pool, x, fold in held
                if fold not in without
            )

        return fitted(without, max(_STRENGTHS, key=held_out_auc))

    by_fold = [tuned(frozenset({fold})) for fold in range(FOLDS)]
    aucs, votes, gains = defaultdict(list), defaultdict(list), defaultdict(list)
    for pool in pools:
        weighted = plain = _vote(pool, np.zeros(len(pool.correct)))
        if pool.features is not None:
            odds = pool.features @ by_fold[fold_of[pool.problem]]
            weighted = _vote(pool, odds)
            aucs[pool.problem].append(_auc(odds, pool.correct))
        votes[pool.problem].append(plain)
        gains[pool.problem].append(weighted - plain)
    figures: dict[str, Any] = {"problems": len(votes), "mixed_problems": len(problems)}
    figures["auc"], figures["auc_interval"] = mean_and_interval(aucs.values(), within=(0, 1))
    figures["gain"], figures["gain_interval"] = mean_and_interval(gains.values(), within=(-1, 1))
    figures["vote_accuracy"], _ = mean_and_interval(votes.values(), within=(0, 1))
    weights = tuned(frozenset())
    return weights, -float(np.mean([(x @ weights).mean() for _, x in mixed])), figures


def logistic_weights(features: Floats, labels: NDArray[np.bool_], strength: float) -> Floats:
    """Logistic regression on standardised features, by Nesterov's method. Gives raw weights."""
    scale = features.std(axis=0) + 1e-6
    x = np.hstack([features / scale, np.ones((len(features), 1), features.dtype)])
    direction = np.ones(x.shape[1], x.dtype)
    for _ in range(20):  # The largest curvature, by power iteration, bounds the step.
        direction = x.T @ (x @ (direction / np.linalg.norm(direction)))
    curvature = 1 + strength * float(np.linalg.norm(direction)) / 3
    momentum = (curvature**0.5 - 1) / (curvature**0.5 + 1)
    weights = ahead = np.zeros_like(direction)
    for _ in range(int(8 * curvature**0.5)):
        errors = (1 + np.tanh(x @ ahead / 2)) / 2 - labels
        before, weights = weights, ahead - (ahead + strength * (x.T @ errors)) / curvature
        ahead = weights + momentum * (weights - before)
    return np.asarray(weights[:-1] / scale, np.float32)


def _auc(scores: Floats, correct: NDArray[np.bool_]) -> float:
    """How often a right sample scores above a wrong one."""
    return float(np.sign(scores[correct, None] - scores[~correct]).mean() + 1) / 2


def _vote(pool: Pool, log_weights: Floats) -> int:
    """Whether the winner is right."""
    weights = np.exp(log_weights - log_weights.max()).tolist()
    groups = tally((None if each is None else str(each) for each in pool.groups), weights=weights)
    return int(pool.correct[groups[0].samples[0] if groups else 0])
