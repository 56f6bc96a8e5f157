"""Two and four ranks answer as one does."""

import numpy as np
import pytest
from engine.models.comparison import F32_TOLERANCE, chosen_log_probs
from engine.mpi.observations import PROMPT, observe, observe_on_ranks
from goldens.families.cases import CASES, FAMILIES, ONE_RANK_ONLY, REWARD_MODELS
from goldens.gguf.cases import BLOCK_32_TYPES, BLOCK_256_TYPES, CONVERTED, model_file
from scaffold_cpu import ModelLoadError, RequestError
from support.checkpoints import tiny_config, write_checkpoint

# SmolLM2-135M's heads, and an MLP of five units. Neither divides by 2 or 4, and of 4 ranks one
# gets no head at all.
UNEVEN = tiny_config(
    hidden_size=96,
    head_dim=32,
    num_attention_heads=9,
    num_key_value_heads=3,
    intermediate_size=320,
)
DENSE = [name for name in FAMILIES if name not in ONE_RANK_ONLY]
CHECKPOINTS = [
    *DENSE,
    *REWARD_MODELS,
    "llama_biases",
    "llama_head_dim",
    "llama_odd_sizes",
    "gemma4_multimodal",
]
DENSE_FILES = [name for name in CONVERTED if name not in ONE_RANK_ONLY]
GGUF_FILES = [*DENSE_FILES, *BLOCK_32_TYPES, *BLOCK_256_TYPES, "mixed"]
EXACT = ["uneven", *CHECKPOINTS, *(f"{name}.gguf" for name in GGUF_FILES)]
QUANTISED = ["uneven", "gpt2", "gemma3", "llama_odd_sizes", "Q4_K.gguf", "Q6_K.gguf", "mixed.gguf"]
CACHE_BYTES = 1 << 20


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    models = {name: CASES[name].write(tmp_path_factory.mktemp(name)) for name in CHECKPOINTS}
    models |= {f"{name}.gguf": model_file(name) for name in GGUF_FILES}
    uneven = models["uneven"] = write_checkpoint(tmp_path_factory.mktemp("uneven"), config=UNEVEN)
    return {
        # Failures come first, to show that they leave the ranks in step.
        "missing": (uneven / "nowhere", {}),
        "bad option": (uneven, {"quantization": "q3"}),
        "unknown option": (uneven, {"thread_count": 1}),
        "tiny cache": (uneven, {"kv_cache_bytes": 1}),
        "narrow heads": (models["Q4_0.gguf"], {}),
        "experts": (model_file("granitemoe"), {}),
        **{name: (model_file(name), {}) for name in ("lfm2", "qwen3_5", "gemma4")},
        **{(name, "none"): (models[name], {"quantization": "none"}) for name in EXACT},
        **{
            (name, kind): (models[name], {"quantization": kind})
            for name in QUANTISED
            for kind in ("auto", "q4")
        },
        "small steps": (uneven, {"max_num_tokens": 7, "enable_prefix_caching": False}),
        "no guesses": (uneven, {"enable_speculation": False}),
        "draft model": (uneven, {"draft_model": uneven}),
        "two threads": (uneven, {"num_threads": 2}),
        "sized cache": (uneven, {"kv_cache_bytes": CACHE_BYTES}),
    }


@pytest.fixture(
    scope="module", params=[2, pytest.param(4, marks=pytest.mark.heavy)], ids="{} ranks".format
)
def split(request, cases, tmp_path_factory):
    return observe_on_ranks(request.param, cases, tmp_path_factory.mktemp("job"))


def on_one_rank(case):
    model, options = case
    return observe(model, **options)


def states(result):
    return np.concatenate([result.hidden_states, result.outputs[0].hidden_states])


def log_probs(result):
    return chosen_log_probs(result.outputs[0].token_ids, result.outputs[0].logprobs)


def distance(seen, reference):
    return np.linalg.norm(seen.logits - reference.logits) / np.linalg.norm(reference.logits)


@pytest.mark.parametrize("name", EXACT)
def test_unquantised_answers_match_one_rank_within_rounding(name, cases, split):
    seen, expected = split[name, "none"], on_one_rank(cases[name, "none"])
    assert not isinstance(seen, Exception), seen

    np.testing.assert_allclose(seen.logits, expected.logits, rtol=0, atol=F32_TOLERANCE)
    if name not in REWARD_MODELS:
        assert seen.alone.outputs[0].token_ids == expected.alone.outputs[0].token_ids
        np.testing.assert_allclose(
            log_probs(seen.alone), log_probs(expected.alone), rtol=0, atol=F32_TOLERANCE
        )
        np.testing.assert_allclose(states(seen.alone), states(expected.alone), atol=F32_TOLERANCE)


@pytest.mark.parametrize("kind", ["auto", "q4"])
@pytest.mark.parametrize("name", QUANTISED)
def test_splitting_adds_little_to_the_quantisation_error(name, kind, cases, split):
    exact, whole = on_one_rank(cases[name, "none"]), on_one_rank(cases[name, kind])
    assert not isinstance(split[name, kind], Exception), split[name, kind]

    assert distance(split[name, kind], exact) < 1.5 * distance(whole, exact)


@pytest.mark.parametrize("kind", ["none", "auto", "q4"])
def test_the_batch_and_the_cache_change_no_bit_of_an_answer(kind, split):
    seen = split["uneven", kind]

    assert seen.in_batch.cached_tokens > 0
    assert seen.in_batch.outputs == seen.alone.outputs
    np.testing.assert_array_equal(states(seen.in_batch), states(seen.alone))


@pytest.mark.parametrize("variant", ["small steps", "two threads", "no guesses", "draft model"])
def test_step_size_threads_and_guesses_change_no_bit_of_an_answer(variant, split):
    seen, expected = split[variant], split["uneven", "auto"]

    assert (seen.accepted_tokens == 0) == (variant == "no guesses")
    assert seen.echoed.outputs == expected.echoed.outputs
    assert seen.samples.outputs == expected.samples.outputs
    np.testing.assert_array_equal(seen.logits, expected.logits)


def test_the_input_can_be_left_out_of_the_output_or_kept(cases, split):
    for seen in (split["uneven", "none"], on_one_rank(cases["uneven", "none"])):
        plain, echoed = seen.alone.outputs[0], seen.echoed.outputs[0]

        assert len(plain.token_ids) == 12
        assert echoed.token_ids == PROMPT + plain.token_ids
        assert echoed.text.endswith(plain.text) and len(echoed.text) > len(plain.text)


def test_a_rank_keeps_only_its_share_of_the_weights_and_the_cache(cases, split):
    seen, whole = split["sized cache"], on_one_rank(cases["sized cache"])

    assert seen.info.weight_bytes < 0.6 * whole.info.weight_bytes
    assert seen.info.kv_page_bytes <= whole.info.kv_page_bytes / 3
    assert seen.stats.kv_pages_total >= whole.stats.kv_pages_total * 3 // 2


def test_a_stated_thread_count_is_each_ranks_own(split):
    assert split["two threads"].stats.num_threads == 2


@pytest.mark.parametrize(
    ("case", "kind", "cause"),
    [
        ("missing", ModelLoadError, "nowhere"),
        ("bad option", RequestError, "q3"),
        ("unknown option", RequestError, "thread_count"),
        # Of 4 ranks the first has no cache, so this cause has to come from another.
        ("tiny cache", RequestError, "kv_cache_bytes is 1"),
        ("experts", ModelLoadError, "experts cannot be split over ranks"),
        ("lfm2", ModelLoadError, "short convolution cannot be split over ranks"),
        ("qwen3_5", ModelLoadError, "delta net (linear attention) cannot be split over ranks"),
        ("gemma4", ModelLoadError, "per-layer embeddings cannot be split over ranks"),
        ("narrow heads", ModelLoadError, 'inside its blocks; set quantization="q8"'),
    ],
)
def test_a_failed_load_gives_rank_0_the_cause(case, kind, cause, split):
    assert isinstance(split[case], kind)
    assert cause in str(split[case])


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_real_model_with_three_kv_heads_matches_one_rank(ranks, model_dir, tmp_path):
    cases = {kind: (model_dir, {"quantization": kind}) for kind in ("none", "q8")}
    split = observe_on_ranks(ranks, cases, tmp_path)
    exact, quantised = on_one_rank(cases["none"]), on_one_rank(cases["q8"])

    assert split["none"].alone.outputs[0].token_ids == exact.alone.outputs[0].token_ids
    np.testing.assert_allclose(
        log_probs(split["none"].alone), log_probs(exact.alone), rtol=0, atol=F32_TOLERANCE
    )
    assert distance(split["q8"], exact) < 1.5 * distance(quantised, exact)
    assert split["q8"].in_batch.outputs == split["q8"].alone.outputs
