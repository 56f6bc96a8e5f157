"""Guesses save steps, and change no bit of any step that a caller sees."""

import shutil
from dataclasses import replace

import pytest
from goldens.families.cases import HERE
from scaffold_cpu import GuidedDecodingParams, Looper, ModelLoadError, RequestError, SamplingParams
from support.checkpoints import tiny_config
from support.sampling import exactly, random_prompt
from support.thinking import write_thinking_model

FAMILIES = ["llama", "mistral", "gpt2", "qwen3_moe", "lfm2", "qwen3_5", "gemma4", "gpt_oss"]
SCHEMA = {
    "type": "object",
    "properties": {"the_name_of_the_ferry": {"enum": ["Morning Star", "Evening Star"]}},
    "required": ["the_name_of_the_ferry"],
    "additionalProperties": False,
}


def prompt_of(length, seed=0):
    return [10 + token % 270 for token in random_prompt(length, seed)]


def steps_of(model, *waves, **options):
    """Every sample's steps, and the stats. Each wave's requests run together."""
    steps, submitted = {}, []
    with Looper(model, **options) as looper:
        for wave in waves:
            unfinished = sum(params.n for _, params in wave)
            for prompt, params in wave:
                submitted.append(looper.submit(prompt, params))
            while unfinished:
                for step in looper.pull_tokens(60):
                    own = steps.setdefault((submitted.index(step.request_id), step.index), [])
                    # What the cache supplied depends on who came first.
                    own.append(replace(step, request_id=0, cached_tokens=0))
                    unfinished -= step.finish_reason is not None
        return steps, looper.stats()


def assert_same_with_guesses(model, *waves, draft_model=None, **options):
    expected, plain = steps_of(model, *waves, enable_speculation=False, **options)
    actual, stats = steps_of(model, *waves, draft_model=draft_model, **options)

    assert actual == expected
    assert (plain.drafted_tokens, plain.accepted_tokens) == (0, 0)
    assert 0 < stats.accepted_tokens <= stats.drafted_tokens
    assert (stats.generated_tokens, stats.kv_pages_in_use) == (plain.generated_tokens, 0)
    return stats


def one_after_another(*requests):
    return [[request] for request in requests]


@pytest.mark.parametrize("has_draft", [False, True], ids=["n-grams", "draft model"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_layer_gives_the_same_steps(family, has_draft):
    sampled = exactly(70, temperature=0.4, top_k=3, seed=1, logprobs=2)
    requests = [(prompt_of(21), sampled), (prompt_of(40, 1), exactly(70))]
    vote = (prompt_of(21), replace(sampled, n=3, repetition_penalty=1.1))
    # A repeat is guessed from the first run, and reads the pages that that one's guesses wrote.
    waves = [*one_after_another(*requests, *requests), [vote, *requests]]

    assert_same_with_guesses(
        HERE / family, *waves, draft_model=HERE / "qwen3_5" if has_draft else None
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4"])
def test_preemption_gives_the_same_steps(family):
    with Looper(HERE / family) as looper:
        info = looper.model_info
    size = (10 if family == "gemma4" else 6) * info.kv_page_bytes + 4 * info.state_bytes
    wave = [(prompt_of(12, seed % 3), exactly(100)) for seed in range(9)]

    stats = assert_same_with_guesses(
        HERE / family, wave, wave[:1], kv_cache_bytes=size, draft_model=HERE / family
    )
    assert stats.preemptions > 0


def test_a_sample_ends_inside_a_run_of_right_guesses(load, tiny_dir):
    prompt, first = random_prompt(9), exactly(60, temperature=1.0, seed=3)
    output = load(tiny_dir).generate(prompt, first).outputs[0]
    ends = [
        *(replace(first, max_tokens=count) for count in range(30, 40)),
        *(replace(first, stop_token_ids=[token]) for token in output.token_ids[40:45]),
        *(replace(first, stop=[letter]) for letter in output.text[20:] if letter.isalnum()),
    ]

    waves = one_after_another(*((prompt, params) for params in [first, *ends]))
    assert_same_with_guesses(tiny_dir, *waves)


def test_the_context_ends_inside_a_run_of_right_guesses(tiny_dir):
    waves = one_after_another(*[(random_prompt(9), exactly(None))] * 3)
    assert_same_with_guesses(tiny_dir, *waves, max_seq_len=64, draft_model=tiny_dir)


def test_what_a_grammar_forces_is_guessed_the_first_time(tiny_dir):
    guide = GuidedDecodingParams(json=SCHEMA)
    params = SamplingParams(guided_decoding=guide, temperature=1.0, seed=0, logprobs=1)

    assert assert_same_with_guesses(tiny_dir, [([5], params)]).accepted_tokens >= 10


def test_a_thinking_budget_gives_the_same_answer(load, tmp_path):
    folder = write_thinking_model(tmp_path)
    params = [SamplingParams(max_thinking_tokens=budget, logprobs=0) for budget in (3, 3, 2, 0)]
    plain, guessing = load(folder, enable_speculation=False), load(folder)

    for own in params:
        assert guessing.generate("Q:", own).outputs == plain.generate("Q:", own).outputs
    assert guessing.stats().accepted_tokens > 0


def test_a_real_model_copies_a_passage_in_few_steps(llm, load, model_dir):
    passage = "The ferry leaves the island at seven, and the baker is always the first on board."
    prompt, params = f"{passage}\n{passage}\n{passage}\n", exactly(34)
    before = llm.stats().accepted_tokens
    outputs = llm.generate(prompt, params).outputs

    assert llm.stats().accepted_tokens - before >= 17
    assert outputs == load(model_dir, enable_speculation=False).generate(prompt, params).outputs


def test_a_draft_model_guesses_text_that_was_never_seen(tiny_dir):
    params = exactly(12, repetition_penalty=1.01)
    assert_same_with_guesses(tiny_dir, [(random_prompt(5), params)], draft_model=tiny_dir)


def test_a_draft_model_with_a_short_context_drops_out(tiny_dir, checkpoint):
    draft = checkpoint(config=tiny_config(max_position_embeddings=32))
    waves = one_after_another(*[(random_prompt(9), exactly(80))] * 2)
    assert_same_with_guesses(tiny_dir, *waves, draft_model=draft)


@pytest.mark.parametrize(
    ("draft", "cause"),
    [
        ("llama", "vocabulary is not the model's"),
        ("llama_classifier", "reward model"),
        ("nowhere", "nowhere"),
    ],
)
def test_an_unsuitable_draft_model_is_refused_with_the_cause(tiny_dir, draft, cause):
    with pytest.raises(ModelLoadError, match=f"draft_model: .*{cause}"):
        Looper(tiny_dir, draft_model=HERE / draft)


def test_a_vocabulary_of_the_same_size_with_other_tokens_is_refused(tmp_path):
    draft = shutil.copytree(HERE / "llama", tmp_path / "draft")
    file = draft / "tokenizer.json"
    text = file.read_text("utf-8").replace('"!":', '"@@":').replace('"?":', '"!":')
    file.write_text(text.replace('"@@":', '"?":'), "utf-8")

    with pytest.raises(ModelLoadError, match=r'its token \d+ is "\?" and the model\'s "!"'):
        Looper(HERE / "llama", draft_model=draft)


def test_a_draft_model_is_not_ignored_when_speculation_is_off(tiny_dir):
    with pytest.raises(RequestError, match="draft_model needs speculation"):
        Looper(tiny_dir, draft_model=tiny_dir, enable_speculation=False)
