"""lm-evaluation-harness scores a served model as the Python API does."""

import pytest
from scaffold_cpu import SamplingParams
from support.serving import MODEL

pytestmark = pytest.mark.heavy

PAIRS = [
    ("The capital of France is", " Paris"),
    ("The capital of France is", " a small fish"),
    ("1, 2, 3, 4,", " 5, 6"),
    ("Question: What does a café sell?\nAnswer:", " crème brûlée 🍮"),
    ("Hi", " there"),
]


@pytest.fixture(params=[1, 3], ids=["one by one", "batched"])
def harness(request, server):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    return LocalCompletionsAPI(
        model=MODEL,
        base_url=f"{server.url}/completions",
        tokenizer_backend="remote",
        batch_size=request.param,
    )


def instances(kind, arguments):
    from lm_eval.api.instance import Instance

    return [Instance(kind, {}, own, index) for index, own in enumerate(arguments)]


def score(llm, context, continuation):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    result = llm.generate(context + continuation, params)
    pairs = zip(result.prompt_token_ids, result.outputs[0].prompt_logprobs, strict=True)
    scores = [options[id] for id, options in list(pairs)[len(llm.tokenizer.encode(context)) :]]
    return sum(score.logprob for score in scores), all(score.rank == 1 for score in scores)


def test_log_likelihoods_are_those_of_the_python_api(harness, llm):
    expected = [score(llm, *pair) for pair in PAIRS]

    assert harness.loglikelihood(instances("loglikelihood", PAIRS)) == expected
    assert {is_greedy for _, is_greedy in expected} == {True, False}


def test_generations_are_those_of_the_python_api(harness, llm):
    settings = {"until": ["."], "max_gen_toks": 8}
    prompts = [context for context, _ in PAIRS[1:]]

    texts = harness.generate_until(instances("generate_until", [(p, settings) for p in prompts]))

    results = llm.generate(prompts, SamplingParams(max_tokens=8, stop="."))
    assert texts == [result.outputs[0].text for result in results]
