"""A worker that follows a script, for testing the runtime and the methods' decisions."""

import asyncio
import copy

from scaffold_cpu import Logprob
from scaffold_cpu.scaffolding import (
    Controller,
    NativeGenerationController,
    ScaffoldingLlm,
    TaskStatus,
)
from scaffold_cpu.scaffolding.workers.model import Generation, ModelWorker
from support.waiting import HANG_SECONDS

GENERATION = NativeGenerationController.WorkerTag.GENERATION


class Characters:
    """A tokenizer in which a token is a character."""

    def encode(self, text, add_special_tokens=True):
        return list(map(ord, text))

    def decode(self, token_ids, skip_special_tokens=False):
        return "".join(map(chr, token_ids))


class ScriptedWorker(ModelWorker):
    """Gives each new task the next reply: a text, an exception, or None to wait for ever.

    The script may also be a function of the task. A token is a character. The model is unsure
    of a "?" and sure of anything else.
    """

    def __init__(self, script):
        super().__init__(None)
        replies = None if callable(script) else iter(script)
        self.reply_to = script if callable(script) else lambda task: next(replies)
        self.seen = []
        self.cancelled = []

    async def _start(self, task):
        self.seen.append(copy.copy(task))
        reply = self.reply_to(task)
        if isinstance(reply, BaseException):
            raise reply
        return _Recital(reply, self.cancelled)

    _start_chat = identity = stats = None


class _Recital(Generation):
    def __init__(self, whole, cancelled):
        super().__init__()
        self.whole, self.cancelled = whole, cancelled

    @property
    def finished(self):
        return self.finish_reason is not None

    async def advance(self, task, num_tokens):
        """In one go, so that a test decides the order in which samples end."""
        await self._receive(num_tokens)
        self._count(task)
        self._fill(task)

    async def _receive(self, num_tokens):
        await asyncio.sleep(3600 if self.whole is None else 0)
        self.text = self.whole[: len(self.text) + num_tokens]
        self.token_ids = Characters().encode(self.text)
        self.logprobs = [_scores(character) for character in self.text]
        self.cumulative_logprob = sum(scores[0].logprob for scores in self.logprobs)
        self.finish_reason = "stop" if self.text == self.whole else None
        self.totals["generated_tokens"] = len(self.text)

    async def _abort(self):
        if not self.finished:
            self.cancelled.append(self.whole)


def _scores(character):
    best, second = (-0.7, -0.7) if character == "?" else (-0.01, -9.0)
    return {0: Logprob(best, 1), 1: Logprob(second, 2)}


class Following(Controller):
    """A controller made of a generator function of the request's task."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def process(self, tasks, **kwargs):
        tasks[0].worker_tag = GENERATION
        return self.function(tasks[0], **kwargs)


def answer(controller, worker, prompt="question", *, workers=None, **kwargs):
    with ScaffoldingLlm(controller, {GENERATION: worker, **(workers or {})}) as llm:
        return llm.generate_async(prompt, **kwargs).result(timeout=HANG_SECONDS)


def run(worker, *tasks):
    """Run tasks together, as upstream's tests do: on a loop of their own, with no runtime."""

    async def together():
        return await asyncio.gather(*map(worker.run_task, tasks))

    assert asyncio.run(together()) == [TaskStatus.SUCCESS] * len(tasks)
    return tasks[0]


class ScriptedScorer(Controller):
    """Scores each task by a function of its text."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def process(self, tasks, **kwargs):
        self.scores = [self.function(task.output_str) for task in tasks]
        yield from ()
