"""The tokens that an evaluation charges to a problem."""

import pytest
from scaffold_cpu.evaluation.attempt import Attempt, AttemptController
from scaffold_cpu.scaffolding import (
    BestOfNController,
    MajorityVoteController,
    NativeGenerationController,
    NativeRewardController,
    Worker,
)
from scaffolding.scripted import ScriptedWorker, answer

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
    attempt, workers = Attempt(0), {NativeRewardController.WorkerTag.REWARD: Judge()}
    result = answer(AttemptController(controller), worker, workers=workers, attempt=attempt)
    return attempt.tokens, result.generated_tokens


@pytest.mark.parametrize("sampler", [SAMPLE, MajorityVoteController(SAMPLE, 1)])
def test_a_sample_is_not_counted_again_when_it_is_scored(sampler):
    controller = BestOfNController(sampler, NativeRewardController(), 2)

    assert tokens_spent(controller, ScriptedWorker(["abc", "de"])) == (5, 5)


def test_a_worker_that_reports_no_token_ids_is_not_free():
    assert tokens_spent(SAMPLE, TextOnly(["abc"])) == (3, 3)
