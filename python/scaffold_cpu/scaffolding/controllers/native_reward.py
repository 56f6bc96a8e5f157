"""The base of scorers, which leave one number for each task in `scores`, and their use."""

import math
from collections.abc import Generator, Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scaffold_cpu import RequestError

from ..runtime.controller import Controller, Step, Steps
from ..tasks.task import GenerationTask

SCORE_TEMPERATURE = 0.2


class NativeRewardController(Controller):
    """Sends the tasks themselves to the `REWARD` worker.

    A sequence classifier reads each one's input and output as one text, and scores its last
    token. With any other kind of worker, a subclass sets `scores`.
    """

    class WorkerTag(Enum):
        REWARD = "reward"

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[float] | None = None

    def process(self, tasks: Sequence[Any], *, only_scores: bool = False, **kwargs: Any) -> Steps:
        """With `only_scores` a task gets just its last row, so the rest can come from the cache."""
        self.scores = None
        for task in tasks:
            task.worker_tag = self.WorkerTag.REWARD
            task.context_logits = None
            if only_scores:
                task.return_context_logits, task.logits_from = True, -1
        yield tasks
        if all(task.context_logits is not None for task in tasks):
            self.scores = [token_score(label_logits(task)[-1]) for task in tasks]


def label_logits(task: GenerationTask) -> NDArray[np.float64]:
    if task.context_logits is None:
        raise ValueError("the REWARD worker gave no context_logits")
    logits = np.asarray(task.context_logits)
    if logits.ndim != 2 or logits.shape[1] not in (1, 2):
        raise ValueError(
            f"the REWARD worker gave logits of shape {logits.shape}: it must run a reward model "
            "with 1 or 2 labels, not a generator"
        )
    return logits.astype(np.float64)


def token_score(logits: NDArray[np.float64]) -> float:
    """Of one token. One label is the reward itself. Of two, the second means "right"."""
    if len(logits) == 1:
        return float(logits[0])
    return float(np.exp(log_probability_right(logits[np.newaxis])[0]))


def log_probability_right(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    margin = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
    log_sigmoid: NDArray[np.float64] = -np.logaddexp(0, -margin)
    return log_sigmoid


def scored(
    scorer: Controller, tasks: Sequence[GenerationTask], /, **kwargs: Any
) -> Generator[Step, None, list[float]]:
    """Run `scorer`, and give what it made of `tasks`."""
    # A subclass with a `process` of its own may read every row of logits.
    if type(scorer).process is NativeRewardController.process:
        kwargs["only_scores"] = True
    try:
        yield from scorer.process(tasks, **kwargs)
    except RequestError as error:
        # The error would speak of "the prompt", which here is a question and a whole sample.
        raise type(error)(f"{type(scorer).__name__} cannot score a sample: {error}") from error
    scores = getattr(scorer, "scores", None)
    if scores is None or len(scores) != len(tasks):
        raise ValueError(
            f"{type(scorer).__name__} did not leave one score for each task: "
            "is its worker a reward model?"
        )
    if any(math.isnan(score) for score in scores):
        raise ValueError(f"{type(scorer).__name__} gave a score that is NaN")
    return [float(score) for score in scores]


def weights_of(scores: Sequence[float], temperature: float) -> list[float]:
    """A softmax, scaled to a mean of 1. So scores may be negative, or even infinite."""
    best = max(scores)
    weights = [1.0 if score == best else math.exp((score - best) / temperature) for score in scores]
    mean = sum(weights) / len(weights)
    return [weight / mean for weight in weights]
