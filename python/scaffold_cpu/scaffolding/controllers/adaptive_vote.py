"""Adaptive-Consistency (Aggarwal et al., 2023, "Let's Sample Step by Step")."""

from math import comb
from typing import Any

from scaffold_cpu.records import require_positive, require_share

from ..runtime.branches import fork
from ..runtime.controller import Controller
from ..runtime.tracing.notes import note
from .vote import Drawing, MajorityVoteController, top_two


class AdaptiveVoteController(MajorityVoteController):
    """Samples in waves, until the leading answer is likely enough to be the commonest one.

    That is when it beats the runner-up with the probability `confidence`, or when the samples
    that are left could not catch it. A wave is the fewest samples that could end the vote, and
    at least `min_wave`. Under one seed, the samples are the first ones of the full vote.
    """

    def __init__(
        self,
        generation_controller: Controller,
        default_sample_num: int = 8,
        *,
        confidence: float = 0.95,
        min_wave: int = 1,
        **answer_hooks: Any,
    ) -> None:
        super().__init__(generation_controller, default_sample_num, **answer_hooks)
        require_share(confidence=confidence)
        require_positive(min_wave=min_wave)
        self.confidence = confidence
        self.min_wave = min_wave

    def _sample(self, candidates: list[list[Any]], kwargs: dict[str, Any]) -> Drawing:
        drawn = first = second = 0
        while needed := self._votes_needed(first, second, len(candidates) - drawn):
            wave = candidates[drawn : drawn + max(needed, self.min_wave)]
            yield fork(self.generation_controller, wave, kwargs=kwargs, first_branch=drawn)
            drawn += len(wave)
            groups = yield from self._counted([tasks[0] for tasks in candidates[:drawn]])
            first, second = map(int, top_two(groups))
            note("a wave has ended", samples=drawn, chance=chance_of_leading(first, second))
        del candidates[drawn:]
        return [tasks[0] for tasks in candidates]

    def _votes_needed(self, first: int, second: int, left: int) -> int:
        """How many of the samples that are `left` would end the vote, if the leader got them."""
        for more in range(left):
            votes = first + more
            # A probability rounds to 1 long before it is certain.
            is_likely = 1 > self.confidence <= chance_of_leading(votes, second)
            if votes > second and (is_likely or votes - second > left - more):
                return more
        return left


def chance_of_leading(votes: int, rival_votes: int) -> float:
    """That an answer is likelier than its rival, given their votes and a uniform prior.

    This is the tail of a beta distribution, which for whole numbers is a binomial sum.
    """
    tosses = votes + rival_votes + 1
    return 1 - sum(comb(tosses, heads) for heads in range(rival_votes + 1)) / (1 << tosses)
