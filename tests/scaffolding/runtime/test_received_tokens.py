"""The tokens that an evaluation charges to a problem."""

import pytest
from scaffold_cpu.scaffolding import (
    BestOfNController,
    MajorityVoteController,
    NativeGenerationController,
    NativeRewardController,
    ScaffoldingLlm,
    Worker,
)
from scaffold_cpu.scaffolding.runtime.tracing.trace import total_in
from scaffolding.scripted import GENERATION, ScriptedWorker

SAMPLE = NativeGenerationController()


class Judge(Worker):
    async def run_task(self, task):
        task.context_logits = [[1.0]]


class TextOnly(ScriptedWorker):
    """Like an OpenAI-style server, which counts its tokens and does not list them."""

    async def run_task(self, task):
        await super().run_task(task)
        task.output_tokens = None


def tokens_spent(controller, worker):
    workers = {GENERATION: worker, NativeRewardController.WorkerTag.REWARD: Judge()}
    with ScaffoldingLlm(controller, workers) as llm:
        result = llm.generate("question")
    discarded = total_in(result.trace.to_dict(), "discarded_tokens")
    return result.generated_tokens - discarded, result.generated_tokens


@pytest.mark.parametrize("sampler", [SAMPLE, MajorityVoteController(SAMPLE, 1)])
def test_a_sample_is_not_counted_again_when_it_is_scored(sampler):
    controller = BestOfNController(sampler, NativeRewardController(), 2)

    assert tokens_spent(controller, ScriptedWorker(["abc", "de"])) == (5, 5)


def test_a_worker_that_reports_no_token_ids_is_not_free():
    assert tokens_spent(SAMPLE, TextOnly(["abc"])) == (3, 3)
