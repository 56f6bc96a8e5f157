"""Self-consistency: sample several times and take the commonest answer. Three variants follow."""

import copy
import warnings
from collections.abc import Generator, Sequence
from functools import partial
from math import comb
from typing import Any, ClassVar

from scaffold_cpu.answers import (
    AnswerGroup,
    Calls,
    ExtractAnswer,
    Extractor,
    SameAnswer,
    ballot,
    may_be_slow,
    same_value,
    short_labels,
    tally,
)
from scaffold_cpu.records import require_above_zero, require_positive, require_share

from ..runtime.branches import fork
from ..runtime.controller import Controller, InThread, Step, Steps
from ..runtime.tracing.notes import mark_samples, note
from ..runtime.tracing.recorder import Ballot
from ..tasks.prompts import question_of
from ..tasks.settings import has_guide
from ..tasks.task import (
    GenerationTask,
    StreamGenerationTask,
    adopt_output,
    calls_of,
    is_open_stream,
    split_output,
)
from .native import as_streams, cancel_streams, require_started
from .native_reward import SCORE_TEMPERATURE, scored, weights_of

Drawing = Generator[Step, None, Sequence[GenerationTask]]
Counting = Generator[Step, None, list[AnswerGroup]]
# Samples are compared this often. A shorter step cancels sooner and wakes the loop more.
_STEP_TOKENS = 8


class MajorityVoteController(Controller):
    """Outputs the first sample that has the winning answer. The earliest answer wins a tie.

    `extract_answer` gives a reply's answer, or None to abstain; `same_answer` compares two.
    A chat's reply that calls tools votes for those calls, with all of their arguments.
    The result's metadata has `answer`, `votes` as (answer, votes) pairs, and how many of
    the `samples` were `counted`. Samples that end inside their thinking abstain, and
    `cut_off_thinking` is their number, if there are any. So do the `cut_off` ones, which reached
    the token limit before an answer, unless `none_finished`.
    """

    _inner: ClassVar[tuple[str, ...]] = ("generation_controller",)
    _shared = ("extract_answer", "same_answer")

    def __init__(
        self,
        generation_controller: Controller,
        default_sample_num: int = 1,
        *,
        extract_answer: ExtractAnswer = ballot,
        same_answer: SameAnswer = same_value,
    ) -> None:
        super().__init__()
        require_positive(default_sample_num=default_sample_num)
        self.generation_controller = generation_controller
        self.default_sample_num = default_sample_num
        self.extract_answer = extract_answer
        self.same_answer = same_answer
        self.ballots: dict[int, Ballot] = {}
        """By a sample's `id`, after `majority_vote`."""
        self._found: dict[str, str | None] = {}

    def process(
        self,
        tasks: Sequence[GenerationTask],
        sample_num: int | None = None,
        generation_kwargs: dict[str, Any] | None = None,
        majority_vote_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Steps:
        sample_num = self.default_sample_num if sample_num is None else sample_num
        require_positive(sample_num=sample_num)
        candidates = [copy.deepcopy(list(tasks)) for _ in range(sample_num)]
        self.ballots, self._found = {}, {}
        drawn = yield from self._sample(candidates, kwargs | (generation_kwargs or {}))

        warn_if_copies(voters := [tasks[0] for tasks in candidates])
        if type(self).majority_vote is MajorityVoteController.majority_vote:
            yield from compared(self._answers_of(voters), self.same_answer)
        index, answer = self.majority_vote(candidates, **majority_vote_kwargs or {})
        for task, winner in zip(tasks, candidates[index], strict=True):
            adopt_output(task, winner)
        ballots = [self.ballots.get(id(sample)) for sample in drawn]
        mark_samples(self, tasks[0], candidates[index][0], drawn, ballots)
        tasks[0].customized_result_fields.update(
            answer=answer, samples=sample_num, counted=len(candidates)
        )
        if cut_off := sum(split_output(sample).unfinished for sample in voters):
            tasks[0].customized_result_fields["cut_off_thinking"] = cut_off
            if cut_off == len(candidates):
                warnings.warn(
                    "every sample ended inside its thinking, so there is no answer: "
                    "set max_thinking_tokens, or raise max_tokens",
                    stacklevel=1,
                )

    def majority_vote(
        self, candidates_tasks: Sequence[Sequence[GenerationTask]], **kwargs: Any
    ) -> tuple[int, str | None]:
        """(index of the winning sample, its answer), which is None if every sample abstains."""
        samples = [tasks[0] for tasks in candidates_tasks]
        groups = self._tally(samples)
        is_default = isinstance(self.extract_answer, Extractor) and not self.extract_answer.function
        labels = short_labels(groups) if is_default else [group.answer for group in groups]
        finished = (at for at, sample in enumerate(samples) if not split_output(sample).unfinished)
        index, answer = (groups[0].samples[0], labels[0]) if groups else (next(finished, 0), None)
        votes = [(label, group.votes) for label, group in zip(labels, groups, strict=True)]
        reported = samples[index].customized_result_fields
        reported["votes"] = votes
        cut = [s for s in samples if s.finish_reason == "length" and not split_output(s).unfinished]
        if cut := [sample for sample in cut if self._answer_of(sample) is None]:
            reported["cut_off"] = len(cut)
            if groups and any(samples[index] is sample for sample in cut):
                reported["none_finished"] = True
        for number, (label, group) in enumerate(zip(labels, groups, strict=True)):
            self.ballots |= {id(samples[at]): (label, number) for at in group.samples}
        return index, answer

    def _sample(self, candidates: list[list[Any]], kwargs: dict[str, Any]) -> Drawing:
        """Give every sample drawn. An override may remove the candidates that are not to vote."""
        yield fork(self.generation_controller, candidates, kwargs=kwargs)
        return [tasks[0] for tasks in candidates]

    def _weight(self, sample: GenerationTask) -> float:
        return 1

    def _tally(self, samples: Sequence[GenerationTask]) -> list[AnswerGroup]:
        weights = list(map(self._weight, samples))
        return tally(self._answers_of(samples), self.same_answer, weights)

    def _counted(self, samples: Sequence[GenerationTask]) -> Counting:
        """The tally so far. More samples may finish, so none that was cut off counts yet."""
        voters = [sample for sample in samples if self._answer_of(sample) is not None]
        yield from compared(self._answers_of(voters), self.same_answer)
        return self._tally(voters)

    def _answers_of(self, samples: Sequence[GenerationTask]) -> list[str | None]:
        """Samples that were cut off before their answer vote only if no other does."""
        answers = [self._answer_of(sample) for sample in samples]
        if any(answer is not None for answer in answers):
            return answers
        return [self._answer_of(sample, as_it_stands=True) for sample in samples]

    def _answer_of(self, sample: GenerationTask, *, as_it_stands: bool = False) -> str | None:
        if calls := calls_of(sample):
            return Calls.of(calls)
        is_cut_off, extract = sample.finish_reason == "length", self.extract_answer
        # Half of a JSON object has a last number too, but that is no answer.
        if is_cut_off and has_guide(sample):
            return None
        if sample.output_str is None:
            raise ValueError("a sample has no output_str to vote with; is skip_detokenizer set?")
        reply = split_output(sample).reply
        if isinstance(extract, Extractor):
            reply = extract.before_the_cut(reply) if is_cut_off and not as_it_stands else reply
            extract = partial(extract, question=question_of(sample))
        if reply not in self._found:
            self._found[reply] = extract(reply) if reply.strip() else None
        return self._found[reply]


def compared(answers: Sequence[str | None], same_answer: SameAnswer) -> Steps:
    """Have formulas compared in a thread. Their verdicts are remembered."""
    if may_be_slow(answers, same_answer):
        yield InThread(partial(tally, answers, same_answer))


def top_two(groups: Sequence[AnswerGroup]) -> tuple[float, float]:
    """The votes of the leader and of the runner-up."""
    first, second, *_ = [group.votes for group in groups] + [0, 0]
    return first, second


def warn_if_copies(samples: Sequence[GenerationTask]) -> None:
    greedy = all(getattr(each, "was_greedy", False) or each.temperature == 0 for each in samples)
    if greedy and len(samples) > 1 and len({each.output_str for each in samples}) == 1:
        warnings.warn(
            "the samples are copies of one greedy output: set a temperature above 0", stacklevel=1
        )


class EarlyVoteController(MajorityVoteController):
    """Cancels the unfinished samples once they could not change the winner, even all together.

    So the answer is always that of a full vote on the same samples.
    """

    def _sample(self, candidates: list[list[Any]], kwargs: dict[str, Any]) -> Drawing:
        samples = as_streams(candidates, _STEP_TOKENS)
        yield fork(self.generation_controller, [[sample] for sample in samples], kwargs=kwargs)
        require_started(samples, self.generation_controller)

        finished: list[StreamGenerationTask] = []
        while running := [sample for sample in samples if is_open_stream(sample)]:
            # The lead changes only when a sample ends, and comparing answers can be slow.
            if len(finished) + len(running) < len(samples):
                finished = [sample for sample in samples if not is_open_stream(sample)]
                first, second = top_two((yield from self._counted(finished)))
                if first - second > len(running):
                    yield from cancel_streams(running)
                    break
            yield running
        candidates[:] = [[sample] for sample in samples if not sample.cancel_flag]
        return samples


class AdaptiveVoteController(MajorityVoteController):
    """After Aggarwal et al., 2023, "Let's Sample Step by Step".

    Samples in waves, until the leading answer is likely enough to be the commonest one.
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


class WeightedVoteController(MajorityVoteController):
    """After Taubenfeld et al., 2025, "Confidence Improves Self-Consistency in LLMs".

    A sample's vote weighs `exp(score / score_temperature)`, scaled to a mean of 1.
    So a high temperature gives a plain vote, and a low one best-of-N. If the samples agree, none
    is scored. Otherwise the result's metadata also has their `scores`.
    """

    _inner = ("generation_controller", "scorer")

    def __init__(
        self,
        generation_controller: Controller,
        scorer: Controller,
        default_sample_num: int = 8,
        *,
        score_temperature: float = SCORE_TEMPERATURE,
        **answer_hooks: Any,
    ) -> None:
        super().__init__(generation_controller, default_sample_num, **answer_hooks)
        require_above_zero(score_temperature=score_temperature)
        self.scorer = scorer
        self.score_temperature = score_temperature

    def _sample(self, candidates: list[list[Any]], kwargs: dict[str, Any]) -> Drawing:
        samples = yield from super()._sample(candidates, kwargs)
        yield from compared(self._answers_of(samples), self.same_answer)
        groups = self._tally(samples)
        if len(groups) < 2:
            return samples
        scores = yield from scored(self.scorer, samples)
        # Only voters are weighed: beside a high-scoring abstainer, their weights could underflow.
        voters = [index for group in groups for index in group.samples]
        weights = weights_of([scores[index] for index in voters], self.score_temperature)
        for index, weight in zip(voters, weights, strict=True):
            vars(samples[index])["vote_weight"] = weight
            samples[index].customized_result_fields["scores"] = scores
        return samples

    def _weight(self, sample: GenerationTask) -> float:
        return getattr(sample, "vote_weight", 1)
