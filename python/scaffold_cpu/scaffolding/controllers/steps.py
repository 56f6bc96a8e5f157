"""What the searches share: a tree of texts that grow by one step of reasoning at a time."""

import copy
import os
import re
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from scaffold_cpu import RequestError, Tokenizer
from scaffold_cpu.records import require_positive, stop_line_ends, stop_strings
from scaffold_cpu.text import split_thinking, without_special_tokens

from ..runtime.branches import fork
from ..runtime.controller import Controller, Step, only_task
from ..runtime.tracing.notes import mark_samples
from ..tasks.prompts import prompt_token_ids, with_conversation
from ..tasks.settings import refuse_guide, sampling_settings
from ..tasks.task import GenerationTask, adopt_output, has_reply
from .native import NativeGenerationController

STEP_SEPARATOR = "\n\n"
MAX_STEP_TOKENS = 64
_DEFAULT_MAX_TOKENS = 1024


class StepSearch(NativeGenerationController):
    """A step ends at `step_separator`, or after `max_step_tokens`.

    `max_tokens` limits a whole text. `scorer` is any controller that leaves `scores`; it sees
    the prompt and each text so far.
    """

    _inner = ("scorer",)
    _shared = ("tokenizer",)

    def __init__(
        self,
        scorer: Controller,
        tokenizer: Any,
        sampling_params: Mapping[str, Any] | None,
        step_separator: str,
        max_step_tokens: int,
    ) -> None:
        super().__init__(sampling_params)
        require_positive(max_step_tokens=max_step_tokens)
        if not (isinstance(step_separator, str) and step_separator):
            raise ValueError(f"step_separator must be some text, not {step_separator!r}")
        self.scorer = scorer
        self.tokenizer = tokenizer
        self.step_separator = step_separator
        self.max_step_tokens = max_step_tokens

    def _new_tree(self, tasks: Sequence[GenerationTask], method: str) -> "Tree":
        root = copy.deepcopy(only_task(tasks))
        self._prepare(root)
        refuse_guide(root, method)
        if not sampling_settings(root).get("exclude_input_from_output", True):
            raise ValueError(f"{method} cannot echo the prompt")
        return Tree(root, self.tokenizer, self.step_separator, self.max_step_tokens)

    def _conclude(self, task: GenerationTask, best: GenerationTask, **metadata: Any) -> None:
        adopt_output(task, best)
        mark_samples(self, task, best)
        task.customized_result_fields.update(metadata)


def has_ended(node: GenerationTask) -> bool:
    return node.finish_reason is not None


def is_lost(node: GenerationTask) -> bool:
    """Whether it ended without a reply, and so has no answer, whatever its score."""
    return has_ended(node) and not has_reply(node)


class Tree:
    """Makes the nodes of one search. A node is a task that holds the prompt and a text so far."""

    def __init__(
        self, task: GenerationTask, tokenizer: Any, separator: str, max_step_tokens: int
    ) -> None:
        self._tokenizer = tokenizer
        self._separator, self._max_step_tokens = separator, max_step_tokens
        self._prompt_ids = prompt_token_ids(task, tokenizer)
        self._settings = sampling_settings(task)
        self._max_tokens: int = self._settings.get("max_tokens", _DEFAULT_MAX_TOKENS)
        self._stops: list[str] = list(stop_strings(self._settings.get("stop")))
        try:
            re.compile(self._settings.get("stop_line") or "")
        except (re.error, TypeError) as error:
            raise RequestError(f"stop_line: {error}") from None
        self._steps_taken = 0
        self.root = GenerationTask(
            input_str=task.input_str,
            input_tokens=with_conversation(self._prompt_ids, getattr(task, "conversation", None)),
        )

    def grow(
        self, parents: Sequence[GenerationTask]
    ) -> Generator[Step, None, list[GenerationTask]]:
        """Sample a child of each parent, side by side."""
        steps = [self._next_step(parent) for parent in parents]
        first, self._steps_taken = self._steps_taken, self._steps_taken + len(steps)
        yield fork(NativeGenerationController(), [[step] for step in steps], first_branch=first)
        return [self._child(parent, step) for parent, step in zip(parents, steps, strict=True)]

    def _next_step(self, node: GenerationTask) -> GenerationTask:
        so_far = node.output_tokens or []
        limit = min(self._max_step_tokens, self._max_tokens - len(so_far))
        settings = self._settings | {"max_tokens": limit, "stop": [*self._stops, self._separator]}
        settings["stop_in_thinking"] = True
        if (node.output_str or "\n")[-1] != "\n":
            settings["stop_line"] = None  # The engine would see only the end of this line.
        if (budget := self._settings.get("max_thinking_tokens")) is not None:
            settings["max_thinking_tokens"] = max(0, budget - len(so_far))
        if least := self._settings.get("min_tokens"):
            settings["min_tokens"] = min(limit, max(0, least - len(so_far)))
        # Ids, not text: tokenised again, the steps so far might differ and miss the cache.
        return GenerationTask(
            input_tokens=self._prompt_ids + so_far,
            max_tokens=limit,
            custom_sampling_params=settings,
        )

    def _child(self, parent: GenerationTask, step: GenerationTask) -> GenerationTask:
        if step.output_tokens is None:
            raise ValueError("a search needs a worker that reports output_tokens")
        node = copy.copy(self.root)
        node.began_thinking = parent.began_thinking if parent.output_tokens else step.began_thinking
        node.output_tokens = (parent.output_tokens or []) + step.output_tokens
        if step.cumulative_logprob is not None:
            node.cumulative_logprob = (parent.cumulative_logprob or 0) + step.cumulative_logprob
        if step.logprobs is not None:
            node.logprobs = (parent.logprobs or []) + step.logprobs
        if getattr(step, "hidden_states", None) is not None:
            earlier = [] if parent.hidden_states is None else [parent.hidden_states]
            node.hidden_layers = self._settings["hidden_layers"]
            node.hidden_states = np.concatenate([*earlier, step.hidden_states])

        ended = step.finish_reason == "stop" and not isinstance(step.stop_reason, str)
        text = self._decode(node.output_tokens)
        # The caller's stop strings and line are looked for again, because one may span two steps.
        reply = split_thinking(text, node.began_thinking).reply
        found = [reply.index(stop) for stop in self._stops if stop in reply]
        found += stop_line_ends(reply, self._settings.get("stop_line"))
        cut = len(text) - len(reply) + min(found) if found else None
        node.output_str = text[:cut]
        if ended and cut is None:
            node.output_str = self._decode(node.output_tokens[:-1])
        is_full = step.finish_reason == "length" and len(step.output_tokens) != step.max_tokens
        if ended or cut is not None:
            node.finish_reason = "stop"
        elif is_full or len(node.output_tokens) >= self._max_tokens:
            node.finish_reason = "length"
        return node

    def _decode(self, token_ids: list[int]) -> str:
        # Decode with the prompt's last token, or some tokenizers would drop a leading space.
        lead, skip = self._prompt_ids[-1:], self._settings.get("skip_special_tokens", True)
        if skip and isinstance(self._tokenizer, Tokenizer):
            token_ids, skip = without_special_tokens(self._tokenizer, token_ids), False
        before: str = self._tokenizer.decode(lead, skip_special_tokens=skip)
        text: str = self._tokenizer.decode(lead + token_ids, skip_special_tokens=skip)
        return text[len(os.path.commonprefix([before, text])) :]
