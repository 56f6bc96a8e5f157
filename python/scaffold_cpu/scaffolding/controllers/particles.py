"""Particle filtering over steps of reasoning (Puri et al., 2025, "Rollout Roulette")."""

import math
import random
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from scaffold_cpu.records import require_above_zero, require_positive

from ..runtime.branches import current_scope
from ..runtime.controller import Controller, Steps
from ..runtime.tracing.notes import note
from ..tasks.task import GenerationTask
from .native_reward import SCORE_TEMPERATURE, scored, weights_of
from .steps import MAX_STEP_TOKENS, STEP_SEPARATOR, StepSearch, has_ended, is_lost

_Particle = tuple[float, GenerationTask]


class ParticleFilterController(StepSearch):
    """Grows `particles` texts by a step each, and redraws them by their scores, until all end.

    A text's chance goes with `exp(score / score_temperature)`, so unlike a beam search this
    keeps some that the scorer underrates. The answer is the best of the last particles. The
    result's metadata has `steps`, and their `scores`, best first.
    """

    def __init__(
        self,
        scorer: Controller,
        tokenizer: Any,
        *,
        sampling_params: Mapping[str, Any] | None = None,
        particles: int = 8,
        score_temperature: float = SCORE_TEMPERATURE,
        step_separator: str = STEP_SEPARATOR,
        max_step_tokens: int = MAX_STEP_TOKENS,
    ) -> None:
        super().__init__(scorer, tokenizer, sampling_params, step_separator, max_step_tokens)
        require_positive(particles=particles)
        require_above_zero(score_temperature=score_temperature)
        self.particles = particles
        self.score_temperature = score_temperature

    def process(self, tasks: Sequence[GenerationTask], **kwargs: Any) -> Steps:
        tree = self._new_tree(tasks, "particle filtering")
        chance = random.Random(self._seed(tasks[0]))
        swarm, depth = [(0.0, tree.root)] * self.particles, 0

        while growing := [node for _, node in swarm if not has_ended(node)]:
            children = yield from tree.grow(growing)
            distinct = {child.output_str: child for child in children}
            scores = yield from scored(self.scorer, list(distinct.values()), **kwargs)
            score_of = dict(zip(distinct, scores, strict=True))
            swarm = [particle for particle in swarm if has_ended(particle[1])]
            swarm += [(score_of[child.output_str], child) for child in children]
            if not all(has_ended(node) for _, node in swarm):
                swarm = self._redrawn(swarm, chance.random())
            depth += 1

        swarm.sort(key=lambda particle: (is_lost(particle[1]), -particle[0]))
        self._conclude(tasks[0], swarm[0][1], steps=depth, scores=[score for score, _ in swarm])

    def _redrawn(self, swarm: list[_Particle], offset: float) -> list[_Particle]:
        """Evenly spaced draws: independent ones would lose good texts by bad luck alone."""
        scores = [-math.inf if is_lost(node) else score for score, node in swarm]
        # The weights add up to the number of particles, so the draws are 1 apart.
        bounds = list(accumulate(weights_of(scores, self.score_temperature)))[:-1]
        drawn = [swarm[bisect_right(bounds, offset + draw)] for draw in range(len(swarm))]
        kept = {node.output_str for _, node in drawn}
        for _, node in swarm:
            if node.output_str not in kept:
                note(task=node, pruned=True)
        return drawn

    def _seed(self, task: GenerationTask) -> int | None:
        """A seed on the task or in `sampling_params` must make the draws repeat too."""
        scope = current_scope.get()
        seeds = (scope.seed if scope else None, task.seed, self.sampling_params.get("seed"))
        return next((int(seed) for seed in seeds if seed is not None), None)
