"""The scorers: a reward model in the format that it was trained on, a judge, or confidence."""

import hashlib
import math
import warnings
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np

from scaffold_cpu.text import markers_of, open_markers, thinking_variables

from ..runtime.controller import Steps
from ..tasks.prompts import chat_prompt, conversation_behind, rendered
from ..tasks.task import GenerationTask, split_output
from .native_reward import NativeRewardController, label_logits, log_probability_right, token_score

# The system prompt that Qwen2.5-Math-PRM was trained with.
_QWEN_SYSTEM_PROMPT = "Please reason step by step, and put your final answer within \\boxed{}."
# The most that OpenAI-style servers report.
_TOP_LOGPROBS = 20
_NEW_TURN = {"add_generation_prompt": True, "continue_final_message": False}


@dataclass(frozen=True)
class _Input:
    text: str
    token_ids: list[int]
    # The positions whose logits make up the score.
    marks: list[int]

    def prefixes(self) -> list[bytes]:
        """For each mark, a digest of all the tokens that decide its logits."""
        digest, digests, start = hashlib.blake2b(digest_size=16), [], 0
        for mark in self.marks:
            digest.update(array("I", self.token_ids[start : mark + 1]).tobytes())
            digests.append(digest.digest())
            start = mark + 1
        return digests


class _MarkedTextController(NativeRewardController):
    """Asks only for the logits of marks that it has not met, so the rest comes from the cache."""

    _shared = ("tokenizer",)

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self._logits: dict[bytes, Any] = {}

    def process(self, tasks: Sequence[Any], **kwargs: Any) -> Steps:
        self.scores = None
        inputs = [
            self._input(conversation_behind(task, type(self).__name__).question, task.output_str)
            for task in tasks
        ]
        prefixes = [each.prefixes() for each in inputs]
        asked = []
        # Equal texts are asked about once.
        for keys, each in dict(zip(map(tuple, prefixes), inputs, strict=True)).items():
            marks = zip(keys, each.marks, strict=True)
            if new := {key: mark for key, mark in marks if key not in self._logits}:
                asked.append((self._request(each, min(new.values())), new))
        yield [request for request, _ in asked]
        for request, new in asked:
            self._learn(request, new)
        self.scores = [
            self._score(np.array([self._logits[key] for key in keys])) for keys in prefixes
        ]

    def _input(self, question: str, output: str | None) -> _Input:
        raise NotImplementedError

    def _score(self, logits: Any) -> float:
        """The probability that every step is right. `logits` has a row for each mark."""
        return float(np.exp(log_probability_right(logits).sum()))

    def _request(self, marked: _Input, first_mark: int) -> GenerationTask:
        return GenerationTask(
            worker_tag=self.WorkerTag.REWARD,
            input_str=marked.text,
            input_tokens=marked.token_ids,
            skip_tokenizer=True,
            max_tokens=1,
            return_context_logits=True,
            logits_from=first_mark,
        )

    def _learn(self, request: GenerationTask, marks: dict[bytes, int]) -> None:
        logits, length = label_logits(request), len(request.input_tokens or ())
        # A worker that knows nothing of `logits_from` gives every row.
        if len(logits) not in (length, length - min(marks.values())):
            raise ValueError(f"got {len(logits)} rows of logits for {length} tokens")
        self._logits |= {key: logits[mark - length].copy() for key, mark in marks.items()}

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))


class PRMController(_MarkedTextController):
    """Scores with a process reward model that has a chat template, and whose `tokenizer` this is.

    The output is split at `step_token`, and `separate_token` follows each step. The score is the
    product of the steps' probabilities of being right. Without `split_steps` it is the score of
    the last token, which also suits a sequence classifier. A model that lacks `separate_token`
    then gets the question and the output alone.
    """

    def __init__(
        self,
        tokenizer: Any,
        split_steps: bool = True,
        step_token: str = "\n\n",
        separate_token: str = "<extra_0>",
    ) -> None:
        super().__init__(tokenizer)
        self.split_steps = split_steps
        self.step_token = step_token
        self.separate_token = separate_token
        self._has_separator = len(self._encode(separate_token)) == 1
        if split_steps and not self._has_separator:
            raise ValueError(f"separate_token {separate_token!r} is not one token of this model")

    def _input(self, question: str, output: str | None) -> _Input:
        turns, steps = {"user": question, "assistant": output or ""}, []
        if self._has_separator:
            steps = self._steps(output or "")
            marked = "".join(step + self.separate_token for step in steps)
            turns = {"system": _QWEN_SYSTEM_PROMPT, "user": question, "assistant": marked}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        text, token_ids = rendered(self.tokenizer, messages, {"add_generation_prompt": False})
        if not self.split_steps:
            return _Input(text, token_ids, [len(token_ids) - 1])
        (separator,) = self._encode(self.separate_token)
        # Take the last separators only: transformers' tokenizers find one in a question too.
        ends = [at for at, token in enumerate(token_ids) if token == separator][-len(steps) :]
        if len(ends) != len(steps):
            raise ValueError(f"separate_token {self.separate_token!r} merges with the text near it")
        return _Input(text, token_ids, ends)

    def _steps(self, text: str) -> list[str]:
        # A separator that the generator wrote would count as the end of a step.
        text = text.replace(self.separate_token, "")
        return _split(text, self.step_token) if self.split_steps else [self.separate_token + text]

    def _score(self, logits: Any) -> float:
        return super()._score(logits) if self.split_steps else token_score(logits[-1])


class PlainStepsController(_MarkedTextController):
    """For a process reward model that reads no template: the question, then the steps.

    `separator` follows each of them, and each step is encoded apart, as in training. With
    `averages`, the score is the steps' mean probability, and not their product.
    """

    def __init__(self, tokenizer: Any, *, separator: str, step_token: str, averages: bool) -> None:
        super().__init__(tokenizer)
        self.separator = separator
        self.step_token = step_token
        self.averages = averages

    def _input(self, question: str, output: str | None) -> _Input:
        first = self.tokenizer.bos_token_id
        head = ([] if first is None else [first]) + self._encode(question + self.separator)
        ending = self._encode(self.separator)
        steps = [self._encode(step) + ending for step in _split(output or "", self.step_token)]
        token_ids = [*head, *chain(*steps)]
        _, *ends = accumulate(map(len, steps), initial=len(head) - 1)
        return _Input(self.tokenizer.decode(token_ids), token_ids, ends)

    def _score(self, logits: Any) -> float:
        if self.averages:
            return float(np.exp(log_probability_right(logits)).mean())
        return super()._score(logits)


class ConfidenceController(NativeRewardController):
    """Scores by the generator's own mean token probability (geometric), so it needs no worker.

    A sample that ran into its token limit loses 1, which puts it below every finished one. Small
    models get stuck in loops, and are never more confident than there.
    """

    def process(self, tasks: Sequence[Any], **kwargs: Any) -> Steps:
        self.scores = [_confidence(task) - (task.finish_reason == "length") for task in tasks]
        yield from ()


def _confidence(task: GenerationTask) -> float:
    if task.cumulative_logprob is None:
        raise ValueError("ConfidenceController needs a worker that reports cumulative_logprob")
    length = len(task.logprobs or task.output_tokens or ())
    return math.exp(task.cumulative_logprob / length) if length else 0.0


def _split(text: str, step_token: str) -> list[str]:
    return [step for step in text.split(step_token) if step.strip()] or [""]


class JudgeController(NativeRewardController):
    """Scores by the probability of "yes", as against "no", when the model is asked about a text.

    `tokenizer` is that of the chat model tagged `REWARD`, which may be the generator itself.
    `question` is asked of a text that has ended, and `step_question` of one that has not. It is
    the next turn of the same conversation, so a generator finds all but that in its cache.
    """

    _shared = ("tokenizer",)

    def __init__(
        self,
        tokenizer: Any,
        *,
        question: str = "Is your answer correct? Reply Yes or No.",
        step_question: str = "Is your reasoning correct so far? Reply Yes or No.",
    ) -> None:
        super().__init__()
        if tokenizer is not None and not tokenizer.chat_template:
            raise ValueError("a judge needs a chat template: use an instruction-tuned model")
        self.tokenizer = tokenizer
        self.question = question
        self.step_question = step_question

    def process(self, tasks: Sequence[Any], **kwargs: Any) -> Steps:
        self.scores = None
        requests = [self._request(task) for task in tasks]
        yield requests
        self.scores = [self._verdict(request) for request in requests]

    def _request(self, task: GenerationTask) -> GenerationTask:
        conversation = conversation_behind(task, "JudgeController")
        split = split_output(task)
        question = self.step_question if task.finish_reason is None else self.question
        messages = conversation.followed_by(
            split.thinking if split.unfinished else split.reply, question
        )
        options = {**conversation.template_options, **thinking_variables("none")}
        if self.tokenizer is None:
            prompt = chat_prompt(None, messages, **options)
        else:
            prompt = chat_prompt(self.tokenizer, messages, **options | _NEW_TURN)
            token_ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            prompt = [*token_ids, *self._start_of_reply(token_ids)]
        request = GenerationTask.create_from_prompt(prompt)
        request.worker_tag, request.num_logprobs = self.WorkerTag.REWARD, _TOP_LOGPROBS
        request.max_tokens, request.temperature = 1, 0.0
        return request

    def _start_of_reply(self, prompt_ids: list[int]) -> list[int]:
        """Some templates open the thinking whatever they are told, and some replies have a head."""
        if markers := open_markers(self.tokenizer.decode(prompt_ids)):
            text = markers.closing
        elif hasattr(self.tokenizer, "token_to_id"):
            text = markers_of(self.tokenizer).reply_start
        else:
            return []
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def _verdict(self, request: GenerationTask) -> float:
        if not request.logprobs:
            raise ValueError("a judge needs a chat model, on a worker that reports logprobs")
        chances = {"yes": 0.0, "no": 0.0}
        for token, each in request.logprobs[0].items():
            # A server names tokens by their text.
            word = token if isinstance(token, str) else self.tokenizer.decode([token])
            if (word := word.strip().lower()) in chances:
                chances[word] += math.exp(each.logprob)
        if not any(chances.values()):
            warnings.warn(
                "neither yes nor no is among the judge's likeliest tokens, so it scores 0.5: "
                "use another model or question",
                stacklevel=1,
            )
        # A word that is not listed is at most as likely as the last one that is.
        least = math.exp(min(each.logprob for each in request.logprobs[0].values()))
        yes, no = (chance or least for chance in chances.values())
        return yes / (yes + no) if yes != no else 0.5
