"""Self-consistency: sample several times and take the commonest answer."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

from scaffold_cpu.records.checks import require_positive

from .. import answers
from ..answers import AnswerGroup, ExtractAnswer, SameAnswer
from ..answers.calls import Calls
from ..answers.extract import Extractor
from ..answers.votes import short_labels
from ..runtime.controller import Controller, Steps
from ..runtime.forking import fork
from ..tasks.prompts import question_of
from ..tasks.settings import has_guide
from ..tasks.task import GenerationTask, adopt_output, calls_of, split_output


class MajorityVoteController(Controller):
    """Outputs the first sample that has the winning answer. The earliest answer wins a tie.

    `extract_answer` gives a reply's answer, or None to abstain; `same_answer` compares two.
    A chat's reply that calls tools votes for those calls, with all of their arguments.
    The result's metadata has `answer`, `votes` as (answer, votes) pairs, and how many of
    the `samples` were `counted`. Samples that end inside their thinking abstain, and
    `cut_off_thinking` is their number, if there are any.
    """

    _inner: ClassVar[tuple[str, ...]] = ("generation_controller",)
    _shared = ("extract_answer", "same_answer")

    def __init__(
        self,
        generation_controller: Controller,
        default_sample_num: int = 1,
        *,
        extract_answer: ExtractAnswer = answers.ballot,
        same_answer: SameAnswer = answers.same_answer,
    ) -> None:
        super().__init__()
        require_positive(default_sample_num=default_sample_num)
        self.generation_controller = generation_controller
        self.default_sample_num = default_sample_num
        self.extract_answer = extract_answer
        self.same_answer = same_answer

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
        yield from self._sample(candidates, kwargs | (generation_kwargs or {}))

        warn_if_copies([tasks[0] for tasks in candidates])
        index, answer = self.majority_vote(candidates, **majority_vote_kwargs or {})
        for task, winner in zip(tasks, candidates[index], strict=True):
            adopt_output(task, winner)
        tasks[0].customized_result_fields.update(
            answer=answer, samples=sample_num, counted=len(candidates)
        )
        if cut_off := sum(split_output(sample).unfinished for sample, *_ in candidates):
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
        is_default = self.extract_answer is answers.ballot
        labels = short_labels(groups) if is_default else [group.answer for group in groups]
        finished = (at for at, sample in enumerate(samples) if not split_output(sample).unfinished)
        index, answer = (groups[0].samples[0], labels[0]) if groups else (next(finished, 0), None)
        votes = [(label, group.votes) for label, group in zip(labels, groups, strict=True)]
        samples[index].customized_result_fields["votes"] = votes
        return index, answer

    def _sample(self, candidates: list[list[Any]], kwargs: dict[str, Any]) -> Steps:
        """Generate for the candidates. An override may remove those that are not to vote."""
        yield fork(self.generation_controller, candidates, kwargs=kwargs)

    def _tally(self, samples: Sequence[GenerationTask]) -> list[AnswerGroup]:
        return answers.tally(map(self._answer_of, samples), self.same_answer)

    def _top_two(self, samples: Sequence[GenerationTask]) -> tuple[float, float]:
        """The votes of the leader and of the runner-up."""
        first, second, *_ = [group.votes for group in self._tally(samples)] + [0, 0]
        return first, second

    def _answer_of(self, sample: GenerationTask) -> str | None:
        if calls := calls_of(sample):
            return Calls.of(calls)
        # Half of a JSON object has a last number too, but that is no answer.
        if sample.finish_reason == "length" and has_guide(sample):
            return None
        if sample.output_str is None:
            raise ValueError("a sample has no output_str to vote with; is skip_detokenizer set?")
        reply = split_output(sample).reply
        if not reply.strip():
            return None
        if isinstance(self.extract_answer, Extractor):
            return self.extract_answer(reply, question_of(sample))
        return self.extract_answer(reply)


def warn_if_copies(samples: Sequence[GenerationTask]) -> None:
    greedy = all(getattr(each, "was_greedy", False) or each.temperature == 0 for each in samples)
    if greedy and len(samples) > 1 and len({each.output_str for each in samples}) == 1:
        warnings.warn(
            "the samples are copies of one greedy output: set a temperature above 0", stacklevel=1
        )
