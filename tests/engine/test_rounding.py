"""What rounding may cost: balanced channels, the 8-bit cache and the screened head."""

import numpy as np
import pytest
from scaffold_cpu import GuidedDecodingParams, RequestError, SamplingParams
from support.checkpoints import random_weights, tiny_config
from support.reference_llama import log_softmax
from support.sampling import random_prompt

CONFIG = tiny_config(num_attention_heads=2, num_key_value_heads=2, head_dim=64)
ROWS, COLUMNS = np.s_[[3, 35]], np.s_[:, [3, 35]]
# What grows, and what shrinks to make up for it. RoPE pairs channel 3 with 35.
SPLITS = {
    "gain": ({"input_layernorm": ROWS}, dict.fromkeys(["q_proj", "k_proj", "v_proj"], COLUMNS)),
    "head": ({"model.norm": ROWS}, {"lm_head": COLUMNS}),
    "up": ({"up_proj": ROWS}, {"down_proj": COLUMNS}),
    "keys": ({"k_proj": ROWS}, {"q_proj": ROWS}),
    "values": ({"v_proj": ROWS}, {"o_proj": COLUMNS}),
}


def all_logprobs(llm, prompt):
    params = SamplingParams(max_tokens=1, return_context_logits=True)
    return log_softmax(llm.generate(prompt, params).context_logits.astype(np.float64))


@pytest.mark.parametrize("factor", [512, 1 / 512])
@pytest.mark.parametrize("split", SPLITS)
def test_it_does_not_matter_how_a_channels_scale_is_split(checkpoint, load, split, factor):
    weights, prompt = random_weights(CONFIG), random_prompt(100)
    plain = checkpoint(config=CONFIG, weights=weights)
    for parts, by in zip(SPLITS[split], [factor, 1 / factor], strict=True):
        for name, tensor in weights.items():
            for part in (part for part in parts if part in name):
                tensor[parts[part]] *= by
    uneven = checkpoint(config=CONFIG, weights=weights)
    exact = all_logprobs(load(plain, quantization="none"), prompt)

    def divergence(model):
        return (np.exp(exact) * (exact - all_logprobs(load(model), prompt))).sum(-1).mean()

    assert divergence(uneven) < 2 * divergence(plain)


def test_the_cache_has_eight_bits_by_default_and_takes_half_the_room(checkpoint, load):
    model = checkpoint(config=CONFIG)

    def bytes_of_a_vector(**options):
        info = load(model, **options).model_info
        return info.kv_page_bytes / info.kv_page_tokens / (2 * 2 * 2)

    # Each has a scale beside its 64 entries.
    assert bytes_of_a_vector() == bytes_of_a_vector(kv_cache_bits=8) == 64 + 4
    assert bytes_of_a_vector(kv_cache_bits=16) == 128 + 4
    assert bytes_of_a_vector(quantization="none") == 256 + 4
    assert bytes_of_a_vector(quantization="none", kv_cache_bits=8) == 64 + 4


@pytest.mark.parametrize(
    ("family", "quantization", "key_and_value"),
    [("qwen2", "q4", 3), ("granite", "q8", 3), ("granite", "q4", 2), ("smollm3", "auto", 4)],
)
def test_some_families_keep_more_bits_by_default(
    checkpoint, load, family, quantization, key_and_value
):
    weights = random_weights(CONFIG)
    if family == "qwen2":
        biased = [name for name in weights if name[:-7].endswith(("q_proj", "k_proj", "v_proj"))]
        weights |= {name.replace("weight", "bias"): np.ones(128) for name in biased}
    config = {**CONFIG, "model_type": family, "architectures": ["AnyForCausalLM"]}
    info = load(checkpoint(config=config, weights=weights), quantization=quantization).model_info
    assert info.kv_page_bytes == info.kv_page_tokens * 2 * 2 * (64 * key_and_value + 8)


@pytest.mark.parametrize("bits", [0, 4, 32, "8", True])
def test_other_widths_of_cache_are_refused(load, tiny_dir, bits):
    with pytest.raises(RequestError, match="kv_cache_bits"):
        load(tiny_dir, kv_cache_bits=bits)


@pytest.mark.parametrize("quantization", ["q4", "q5"])
def test_tokens_outside_the_screened_set_get_exact_logits(load, model_dir, quantization):
    llm = load(model_dir, quantization=quantization)
    prompt = llm.tokenizer.encode("The capital of France is")
    exact = all_logprobs(llm, prompt)[-1]
    ranked = np.argsort(-exact).tolist()

    def first(**fields):
        output = llm.generate(prompt, SamplingParams(max_tokens=1, **fields)).outputs[0]
        return output.token_ids[0], output.logprobs and output.logprobs[0]

    # Only the sum of the tail is estimated, which moves all logprobs alike.
    _, scores = first(logprobs=1000)
    errors = [score.logprob - exact[token] for token, score in scores.items()]
    assert np.ptp(errors) < 1e-4 and abs(errors[0]) < 0.004
    by_rank = sorted(scores.values(), key=lambda score: score.rank)
    assert (np.diff([score.logprob for score in by_rank]) <= 0).all()

    for start in range(2000, 20000, 3000):
        # They differ by far less than an estimate's error.
        close = ranked[start : start + 50]
        token, scores = first(logit_bias=dict.fromkeys(close, 100), logprobs=0)
        assert token == close[0]
        assert scores[token].logprob == pytest.approx(exact[token] + errors[0], abs=1e-4)
        given = llm.generate([*prompt, token], SamplingParams(max_tokens=1, prompt_logprobs=0))
        assert given.outputs[0].prompt_logprobs[-1][token].logprob == scores[token].logprob

    # Nothing is likely after random tokens, so the tail is most of the sum.
    noise = [200 + 997 * token % 40_000 for token in random_prompt(12)]
    scored = llm.generate(noise, SamplingParams(max_tokens=1, prompt_logprobs=0)).outputs[0]
    pairs = list(zip(noise[1:], scored.prompt_logprobs[1:], all_logprobs(llm, noise), strict=False))
    assert max(abs(scores[token].logprob - row[token]) for token, scores, row in pairs) < 0.004

    texts = {token: llm.tokenizer.decode([token]) for token in ranked[5000:9000]}
    words = [text for text in texts.values() if text.isascii() and text.isalpha()][:40]
    starts = {word[:end] for word in words for end in range(1, len(word) + 1)}
    best = next(token for token in ranked if llm.tokenizer.decode([token]) in starts)
    assert first(guided_decoding=GuidedDecodingParams(regex="|".join(words)))[0] == best
