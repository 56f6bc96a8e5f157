"""How a problem is put to the model."""

import json
from collections.abc import Sequence
from typing import Any

from scaffold_cpu.answers import CODE_INSTRUCTION, FINAL_ANSWER_MARK, FINISHED_ANSWER_LINE
from scaffold_cpu.scaffolding import source_digest

from .columns import WHOLE_PROBLEM, column_name, placeholders, with_newlines
from .layout import NOTHING_TO_SHOW
from .problems import Problem

STEP_BY_STEP = "{question}\nReason step by step, and put your final answer in \\boxed{}."
# Shots show by themselves what an answer looks like.
QUESTION_AND_ANSWER = "Question: {question}\nAnswer:"

_SHOT_SEPARATOR = "\n\n"
_PREVIEW_END = 600


class PromptFormat:
    """Every prompt begins with the same shots, so the engine computes them once.

    In a chat, each shot is a turn of the user and one of the assistant. `raw` text skips the
    chat template and has a blank line after each shot. Problems and shots
    are to be read with the same `template`, which gives them the columns that it shows.
    """

    def __init__(
        self,
        template: str | None,
        shots: Sequence[Problem],
        *,
        raw: bool,
        system: str | None = None,
        is_code: bool = False,
    ) -> None:
        if template is None and is_code:
            template = "{question}\n" if raw else "{question}\n\n" + CODE_INSTRUCTION
        elif template is None:
            template = QUESTION_AND_ANSWER if shots or raw else STEP_BY_STEP
        self.template = with_newlines(template)
        self.shots, self.raw, self._system = shots, raw, system
        self._placeholders = placeholders(self.template)
        if not self._placeholders:
            raise ValueError(NOTHING_TO_SHOW)

    @property
    def marks_answers(self) -> bool:
        """Whether the model is shown, or told, to end with a line such as `#### 72`."""
        texts = (self.template, self._system or "", *(shot.solution for shot in self.shots))
        return any(FINAL_ANSWER_MARK in text for text in texts)

    @property
    def stop_line(self) -> str | None:
        return FINISHED_ANSWER_LINE if self.marks_answers else None

    @property
    def stop(self) -> list[str]:
        """Raw text has no end token: the answer is over where a next question would begin."""
        if not self.raw:
            return []
        opening = self.template[: self._placeholders[0].start()].strip().partition("\n")[0]
        stop = ["\n" + opening] if opening else []
        if self.shots and not any(_SHOT_SEPARATOR in shot.solution for shot in self.shots):
            stop.append(_SHOT_SEPARATOR)
        return stop

    def render(self, problem: Problem) -> str | list[dict[str, str]]:
        """Raw text, or the messages of a chat."""
        if self.raw:
            gap = "" if self.template[-1].isspace() else " "
            examples = [self.ask(shot) + gap + shot.solution for shot in self.shots]
            return _SHOT_SEPARATOR.join([*examples, self.ask(problem)])
        messages = []
        for shot in self.shots:
            messages.append({"role": "user", "content": self.ask(shot)})
            messages.append({"role": "assistant", "content": shot.solution})
        return [*messages, {"role": "user", "content": self.ask(problem)}]

    def preview(self, problem: Problem) -> str:
        """The problem as the model gets it. Of a long one, both ends."""
        text = self.ask(problem)
        if len(text) > 2 * _PREVIEW_END:
            text = f"{text[:_PREVIEW_END]}\n[...]\n{text[-_PREVIEW_END:]}"
        return f"[{len(self.shots)} shots]\n{text}" if self.shots else text

    def settings(self) -> dict[str, Any]:
        shots = [(shot.question, shot.solution, *sorted(shot.shown.items())) for shot in self.shots]
        digest = source_digest(json.dumps(shots).encode()) if shots else None
        return {"prompt_template": self.template, "shots": digest}

    def ask(self, problem: Problem) -> str:
        """The template, filled in. Not by `str.format`: templates and problems have many braces."""
        texts = dict.fromkeys(WHOLE_PROBLEM, problem.question) | dict(problem.shown)
        pieces, end = [], 0
        for found in self._placeholders:
            if (name := column_name(found[1])) in texts:
                pieces += [self.template[end : found.start()], texts[name]]
                end = found.end()
        if not pieces:
            raise ValueError(NOTHING_TO_SHOW)
        return "".join([*pieces, self.template[end:]])
