"""The votes that make more of their samples: the adaptive one and the weighted one."""

import math

import numpy as np
import pytest
from scaffold_cpu import GuidedDecodingParams
from scaffold_cpu.scaffolding import (
    AdaptiveVoteController,
    CpuWorker,
    NativeGenerationController,
    Strategy,
    WeightedVoteController,
)
from scaffold_cpu.scaffolding.controllers.vote import chance_of_leading
from scaffolding.scripted import ScriptedScorer, ScriptedWorker, answer
from support.vocabularies import byte_ids


def adaptive(replies, samples, **options):
    controller = AdaptiveVoteController(NativeGenerationController(), samples, **options)
    result = answer(controller, ScriptedWorker(replies))
    return result.metadata, [each["data"]["samples"] for each in result.trace.to_dict()["notes"]]


def weighted(scores, **options):
    scorer = ScriptedScorer(scores.__getitem__)
    controller = WeightedVoteController(
        NativeGenerationController(), scorer, len(scores), **options
    )
    return answer(controller, ScriptedWorker(scores))


@pytest.mark.parametrize(("votes", "rival_votes"), [(1, 0), (4, 0), (3, 3), (9, 3), (2, 7)])
def test_the_chance_of_leading_is_the_tail_of_the_beta_posterior(votes, rival_votes):
    share = (np.arange(20_000) + 0.5) / 20_000
    density = share**votes * (1 - share) ** rival_votes

    expected = density[share > 0.5].sum() / density.sum()
    assert chance_of_leading(votes, rival_votes) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("replies", "options", "waves"),
    [
        ("1111", {}, [4]),
        ("1211111", {}, [4, 7]),
        ("1211111111", {"min_wave": 5}, [5, 10]),
        ("11", {"confidence": 0.8}, [2]),
        # Certainty comes only when the rest could not catch up.
        ("1" * 9, {"confidence": 1}, [9]),
        ("12" * 8, {}, [4, 10, 14, 16]),
    ],
)
def test_each_wave_is_the_fewest_samples_that_could_end_the_vote(replies, options, waves):
    metadata, drawn = adaptive(replies, 16, **options)

    assert drawn == waves
    assert (metadata["answer"], metadata["counted"], metadata["samples"]) == ("1", waves[-1], 16)


def test_abstainers_do_not_end_an_adaptive_vote():
    metadata, _ = adaptive(["", "", "", "", "", "7"], 6)

    assert metadata["votes"] == [("7", 1)]


def test_an_adaptive_vote_draws_the_first_samples_of_the_full_vote(tiny_llm):
    bias = dict(zip(byte_ids("78"), (51.0, 50.0), strict=True))
    digit = GuidedDecodingParams(regex="[78]")

    def samples(name, seed):
        sampling = {"guided_decoding": digit, "logit_bias": bias, "temperature": 1.0, "seed": seed}
        controller, _ = Strategy(name, samples=16, sampling_params=sampling).build(worker)
        tasks = answer(controller, worker).trace.to_dict()["tasks"]
        return [(task["seed"], task["output"]) for task in tasks]

    worker, counts = CpuWorker(tiny_llm), set()
    for seed in range(6):
        fewer = samples("adaptive-vote", seed)
        assert fewer == samples("vote", seed)[: len(fewer)]
        counts.add(len(fewer))
    assert min(counts) < 16
    assert len(counts) > 1


@pytest.mark.parametrize(("temperature", "winner"), [(0.1, "2"), (10, "1")])
def test_the_temperature_sets_how_far_scores_outweigh_numbers(temperature, winner):
    scores = {"it is 1": 0.5, "so 1": 0.4, "2": 0.9}

    metadata = weighted(scores, score_temperature=temperature).metadata

    weights = np.exp(np.array(list(scores.values())) / temperature)
    weights /= weights.mean()
    assert dict(metadata["votes"]) == pytest.approx({"1": weights[:2].sum(), "2": weights[2]})
    assert (metadata["answer"], metadata["scores"]) == (winner, [0.5, 0.4, 0.9])


@pytest.mark.parametrize(
    "scores",
    [
        {"1": -9e9, "so 1": -9e9, "2": -8e9},
        {"1": -math.inf, "so 1": 0, "2": math.inf},
        {"": 1e9, "1": 0, "2": 1},
    ],
)
def test_any_scores_make_weights(scores):
    assert weighted(scores).outputs[0].text == "2"


def test_samples_that_agree_are_not_scored():
    # A score of NaN is an error.
    metadata = weighted({"1": math.nan, "so 1": math.nan}).metadata

    assert metadata["votes"] == [("1", 2)]
    assert "scores" not in metadata
