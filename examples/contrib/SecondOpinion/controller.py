"""A controller that imports only TensorRT-LLM, so that it can go upstream as it is."""

import copy
import re

from tensorrt_llm.scaffolding import Controller


class SecondOpinionController(Controller):
    """Samples two at a time until some answer has been given twice.

    An easy question costs two samples, and only a hard one costs as much as a vote.
    """

    def __init__(self, generation_controller, max_rounds=4):
        super().__init__()
        self.generation_controller = generation_controller
        self.max_rounds = max_rounds

    def process(self, tasks, **kwargs):
        (task,) = tasks
        samples = []
        winner = None
        while winner is None and len(samples) < 2 * self.max_rounds:
            pair = [copy.deepcopy(task), copy.deepcopy(task)]
            for sample in pair:
                # Copies with one seed would always agree.
                sample.seed = len(samples)
                samples.append(sample)
            # The pair runs as one batch. This line returns once both have their output.
            yield from self.generation_controller.process(pair, **kwargs)
            winner = first_confirmed(samples)

        # The caller reads the answer from the task that it passed in.
        winner = winner or samples[0]
        task.output_str, task.output_tokens = winner.output_str, winner.output_tokens
        task.finish_reason = winner.finish_reason


def first_confirmed(samples):
    """The earliest sample whose answer another one repeats, or None."""
    answers = [last_number(sample.output_str) for sample in samples]
    for sample, answer in zip(samples, answers, strict=True):
        if answer is not None and answers.count(answer) > 1:
            return sample
    return None


def last_number(text):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None
