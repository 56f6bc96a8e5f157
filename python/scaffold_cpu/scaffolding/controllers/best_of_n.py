"""Best-of-N: sample several times and keep the sample that scores highest."""

import copy
from collections.abc import Sequence
from typing import Any

from scaffold_cpu.records import require_positive

from ..runtime.branches import fork
from ..runtime.controller import Controller, Steps, only_task
from ..runtime.tracing.notes import mark_samples
from ..tasks.task import GenerationTask, adopt_output, has_reply
from .native_reward import scored
from .vote import warn_if_copies


class BestOfNController(Controller):
    """`reward_controller` is a scorer. The result's metadata has `scores` and `best_index`."""

    _inner = ("generation_controller", "reward_controller")

    def __init__(
        self,
        generation_controller: Controller,
        reward_controller: Controller,
        default_sample_num: int = 4,
    ) -> None:
        super().__init__()
        require_positive(default_sample_num=default_sample_num)
        self.generation_controller = generation_controller
        self.reward_controller = reward_controller
        self.default_sample_num = default_sample_num

    def process(
        self,
        tasks: Sequence[GenerationTask],
        sample_num: int | None = None,
        generation_kwargs: dict[str, Any] | None = None,
        reward_kwargs: dict[str, Any] | None = None,
        select_best_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Steps:
        task = only_task(tasks)
        sample_num = self.default_sample_num if sample_num is None else sample_num
        require_positive(sample_num=sample_num)
        samples = [copy.deepcopy(task) for _ in range(sample_num)]
        kwargs |= generation_kwargs or {}
        yield fork(self.generation_controller, [[sample] for sample in samples], kwargs=kwargs)
        warn_if_copies(samples)

        scores = yield from scored(self.reward_controller, samples, **reward_kwargs or {})
        best, index = self.select_best(samples, scores, **select_best_kwargs or {})
        adopt_output(task, best)
        mark_samples(self, task, best, samples, scores=scores)
        task.customized_result_fields.update(scores=scores, best_index=index)

    def select_best(
        self, tasks: Sequence[GenerationTask], reward_values: Sequence[float], **kwargs: Any
    ) -> tuple[GenerationTask, int]:
        # A sample that is empty, or was cut off in thought, has no answer, whatever its score.
        index = max(range(len(tasks)), key=lambda i: (has_reply(tasks[i]), reward_values[i]))
        return tasks[index], index
