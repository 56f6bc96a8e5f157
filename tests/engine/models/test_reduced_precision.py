"""Rounded weights, activations and cache stay close to f32, on extreme values too."""

import numpy as np
import pytest
from engine.models.comparison import (
    ERROR_BOUNDS,
    assert_only_rounded,
    assert_prefill_matches,
    logits_of,
    read_expected,
    relative_error,
)
from goldens.families.cases import EXPECTED, FAMILIES, HERE, REAL_GPT2, kept_logits
from goldens.gguf.cases import OUTLIER, model_file
from scaffold_cpu import LLM, SamplingParams

# llama.cpp's mean KL divergence on `CHAT`, with its Q8_0 and Q4_0 files of each model.
LLAMA_CPP_DIVERGENCE = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"q8": 0.0054, "q4": 0.28},
    REAL_GPT2: {"q8": 0.070, "q4": 0.56},
}
# A few positions decide the mean of so short a text. The benchmarks compare on a long one.
SHORT_TEXT_MARGIN = 1.5

CHAT = [
    {"role": "system", "content": "You are a careful tutor. Show each step."},
    {"role": "user", "content": "A baker sells 24 loaves at 3 coins each. What does she earn?"},
    {"role": "assistant", "content": "Each loaf brings 3 coins, so she earns 24 * 3 = 72 coins."},
]
MORE_TEXT = """The next morning the miller raised the price of flour, so the baker went through her
accounts. Each loaf took half a kilogram, and a sack of twenty kilograms now cost 16 coins instead
of 12. She could charge more, bake smaller loaves or accept a lower profit. Her neighbours, who had
bought from her for years, would surely notice a smaller loaf, and the school across the river had
a fixed budget until spring. In the end she kept the price, sold the crumbs to a farmer who raised
geese, and began to offer honey cakes on market days. By winter those earned more than the bread."""


@pytest.mark.parametrize("quantization", ERROR_BOUNDS)
@pytest.mark.parametrize("name", [*FAMILIES, "llama_biases", "llama_head_dim", "llama_odd_sizes"])
def test_quantised_logits_stay_near_the_reference(name, quantization):
    with LLM(HERE / name, quantization=quantization) as llm:
        assert_only_rounded(llm, read_expected(EXPECTED, name), name, quantization)


def test_an_outlier_costs_f32_nothing():
    with LLM(HERE / OUTLIER, quantization="none") as llm:
        assert_prefill_matches(llm, read_expected(EXPECTED, OUTLIER))


def test_an_outlier_does_not_wipe_out_the_small_activations_in_its_row():
    token_ids = read_expected(EXPECTED, OUTLIER)["ids"]
    with LLM(model_file(OUTLIER), quantization="none") as llm:
        same_weights_in_f32 = {"ids": token_ids, "logits": kept_logits(logits_of(llm, token_ids))}
    with LLM(model_file(OUTLIER)) as llm:
        # A scale for each 32 activations loses an eighth of the row, which costs llama.cpp 0.28.
        # One scale for the row would lose all of it.
        assert relative_error(llm, same_weights_in_f32) < 0.35


@pytest.mark.parametrize("quantization", ["none", "q8", "q4"])
def test_scores_and_values_beyond_the_range_of_f16_stay_finite(quantization):
    with LLM(HERE / "llama_overflow", quantization=quantization) as llm:
        assert np.isfinite(logits_of(llm, range(100))).all()
        params = SamplingParams(max_tokens=60, temperature=1.0, seed=0, ignore_eos=True)
        output = llm.generate(list(range(20)), params).outputs[0]
    assert output.finish_reason == "length"
    assert len(set(output.token_ids)) > 20


def divergences(reference_logits, logits):
    """KL divergence in nats, for each position."""
    reference, ours = (
        x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (reference_logits, logits)
    )
    return (np.exp(reference) * (reference - ours)).sum(axis=1)


@pytest.mark.parametrize("model", LLAMA_CPP_DIVERGENCE)
def test_a_real_model_stays_near_f32_from_the_first_token_on(model):
    # Trained models put their largest activations, by far, on the first token.
    with LLM(model, quantization="none") as llm:
        if llm.tokenizer.chat_template:
            token_ids = llm.tokenizer.apply_chat_template(CHAT)
        else:
            token_ids = llm.tokenizer.encode("\n".join(turn["content"] for turn in CHAT))
        in_chat = len(token_ids)
        token_ids += llm.tokenizer.encode(MORE_TEXT)
        reference = logits_of(llm, token_ids)
    by_position = {}
    for quantization in ("q8", "q5", "q4"):
        with LLM(model, quantization=quantization) as llm:
            by_position[quantization] = divergences(reference, logits_of(llm, token_ids))

    for quantization, peer in LLAMA_CPP_DIVERGENCE[model].items():
        bound = SHORT_TEXT_MARGIN * peer
        assert by_position[quantization][:in_chat].mean() < bound, quantization
        assert by_position[quantization][0] < 3 * bound, quantization
    # All three share the errors of the 8-bit matrices, which in GPT-2 are most of `q5`'s.
    q8, q5, q4 = (values.mean() for values in by_position.values())
    assert q8 < q4 and q5 - q8 < (q4 - q8) / 3
