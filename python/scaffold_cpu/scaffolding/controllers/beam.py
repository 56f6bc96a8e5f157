"""Beam search over steps of reasoning, rather than over tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from scaffold_cpu.records import require_positive

from ..runtime.controller import Controller, Steps
from ..runtime.tracing.notes import note
from ..tasks.task import GenerationTask
from .native_reward import scored
from .steps import MAX_STEP_TOKENS, STEP_SEPARATOR, StepSearch, has_ended, is_lost


class BeamSearchController(StepSearch):
    """Samples `samples_per_step` next steps, and keeps the `beam_width` best texts, until they end.

    The result's metadata has `steps`, and the `scores` of the last beams, best first.
    """

    def __init__(
        self,
        scorer: Controller,
        tokenizer: Any,
        *,
        sampling_params: Mapping[str, Any] | None = None,
        beam_width: int = 2,
        samples_per_step: int = 8,
        step_separator: str = STEP_SEPARATOR,
        max_step_tokens: int = MAX_STEP_TOKENS,
    ) -> None:
        super().__init__(scorer, tokenizer, sampling_params, step_separator, max_step_tokens)
        require_positive(beam_width=beam_width, samples_per_step=samples_per_step)
        if samples_per_step < beam_width:
            raise ValueError(
                f"beam_width is {beam_width}, but a step has only {samples_per_step} samples"
            )
        self.beam_width = beam_width
        self.samples_per_step = samples_per_step

    def process(self, tasks: Sequence[GenerationTask], **kwargs: Any) -> Steps:
        tree = self._new_tree(tasks, "beam search")
        beams, depth = [(0.0, tree.root)], 0

        while growing := [beam for _, beam in beams if not has_ended(beam)]:
            parents = [growing[i % len(growing)] for i in range(self.samples_per_step)]
            children = yield from tree.grow(parents)
            # Copies of one text would crowd the others out of the beam.
            children = list({child.output_str: child for child in children}.values())

            scores = yield from scored(self.scorer, children, **kwargs)
            ended = [(score, beam) for score, beam in beams if has_ended(beam)]
            contenders = [*ended, *zip(scores, children, strict=True)]
            ranked = sorted(contenders, key=lambda pair: (is_lost(pair[1]), -pair[0]))
            beams = ranked[: self.beam_width]
            for _, node in ranked[self.beam_width :]:
                note(task=node, pruned=True)
            depth += 1

        self._conclude(tasks[0], beams[0][1], steps=depth, scores=[score for score, _ in beams])
