"""Run a model and compare what it gives with stored values from transformers."""

import numpy as np
from goldens.families.cases import GREEDY_TOKENS, HERE, kept_logits
from scaffold_cpu import LLM, SamplingParams

# f32 sums in another order. Any two configurations in the goldens differ by over 0.05.
F32_TOLERANCE = 3e-4
# Random layers lack a trained model's redundancy, so rounding adds up. llama.cpp's Q8_0 has a
# relative error of 0.05 on the tiny Mistral.
EIGHT_BIT_ERROR = 0.07
# In these a few positions make most of the error: deeper random layers amplify it, and rounding
# may send a token to another expert. They are held to the bound at their median position.
UNEVEN_ERRORS = ["smollm3", "qwen3_moe", "lfm2_moe", "qwen3_5", "qwen3_5_moe", "gpt_oss"]
UNEVEN_ERRORS += ["gemma4_experts"]
# These exceed the bounds on llama.cpp too, so they get a tenth more than its Q8_0 and Q4_0 have.
LLAMA_CPP_ERRORS = {"qwen3_5": {"q8": 0.068}, "qwen3_5_moe": {"q8": 0.084, "q4": 0.73}}
ERROR_BOUNDS = {"q8": EIGHT_BIT_ERROR, "q4": 0.6}


def read_expected(file, case):
    with np.load(file) as arrays:
        prefix = f"{case}."
        values = {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
    assert values, f"{file} has nothing for {case}"
    return values


def logits_of(llm, token_ids):
    params = SamplingParams(max_tokens=1, return_context_logits=True)
    return llm.generate([int(token) for token in token_ids], params).context_logits


def assert_prefill_matches(llm, expected, tolerance=F32_TOLERANCE):
    logits = kept_logits(logits_of(llm, expected["ids"]))
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=tolerance)


def assert_decode_matches(llm, expected, tolerance=F32_TOLERANCE):
    tokens = expected["greedy_ids"].tolist()
    params = SamplingParams(max_tokens=GREEDY_TOKENS, ignore_eos=True, logprobs=0)
    output = llm.generate(tokens[:-GREEDY_TOKENS], params).outputs[0]
    assert output.token_ids == tokens[-GREEDY_TOKENS:]
    log_probs = chosen_log_probs(output.token_ids, output.logprobs)
    np.testing.assert_allclose(log_probs, expected["greedy_log_probs"], rtol=0, atol=tolerance)


def chosen_log_probs(token_ids, logprobs):
    return [entry[token].logprob for token, entry in zip(token_ids, logprobs, strict=True)]


def relative_error(llm, expected):
    """The error's size over the logits' size: about 1.4 if the two are unrelated."""
    error = kept_logits(logits_of(llm, expected["ids"])) - expected["logits"]
    return np.linalg.norm(error) / np.linalg.norm(expected["logits"])


def median_error(llm, expected):
    error = kept_logits(logits_of(llm, expected["ids"])) - expected["logits"]
    return np.median(np.linalg.norm(error, axis=1) / np.linalg.norm(expected["logits"], axis=1))


def typical_error(llm, token_ids, case):
    """The median over many orders of the tokens, from our own f32. One order's is half luck."""
    orders = np.random.default_rng(0).permuted([token_ids] * 16, axis=1)
    with LLM(HERE / case, quantization="none") as exact:
        a, b = (np.concatenate([logits_of(it, ids) for ids in orders]) for it in (exact, llm))
    return np.median(np.linalg.norm(a - b, axis=1) / np.linalg.norm(a, axis=1))


def assert_only_rounded(llm, expected, case, quantization):
    if case in UNEVEN_ERRORS:
        error = typical_error(llm, expected["ids"], case)
    else:
        error = relative_error(llm, expected)
    peer = LLAMA_CPP_ERRORS.get(case, {}).get(quantization)
    assert 0 < error < (1.1 * peer if peer else ERROR_BOUNDS[quantization])
