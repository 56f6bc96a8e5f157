"""The trace says which texts were a request's samples, what each voted for, and which won."""

import copy

import pytest
from scaffold_cpu.scaffolding import (
    BeamSearchController,
    BestOfNController,
    DeepConfController,
    EarlyVoteController,
    GenerationTask,
    MajorityVoteController,
    NativeGenerationController,
    WeightedVoteController,
    fork,
)
from scaffold_cpu.scaffolding.runtime.tracing.trace import samples_in
from scaffolding.scripted import (
    GENERATION,
    Characters,
    Following,
    ScriptedScorer,
    ScriptedWorker,
    answer,
)

SAMPLE = NativeGenerationController()


def traced(controller, replies, *names, prompt="question"):
    """The named fields of each sample, and the output of the task that won."""
    trace = answer(controller, ScriptedWorker(replies), prompt).trace.to_dict()
    rows = [tuple(map(sample.get, names)) for sample in samples_in(trace)]
    return rows, trace["tasks"][trace["chosen"]]["output"]


def test_a_vote_marks_the_ballots_that_it_counted():
    vote = MajorityVoteController(SAMPLE, 4, extract_answer=lambda text: text[0].strip("-") or None)

    rows, winner = traced(vote, ["a 1", "b 1", "- 1", "b 2"], "branch", "answer", "group")

    assert rows == [([0], "a", 1), ([1], "b", 0), ([2], None, None), ([3], "b", 0)]
    assert winner == "b 1"


def test_the_samples_of_a_vote_are_what_its_sampler_ended_with():
    def refined(task):
        yield [task]
        yield [second := GenerationTask(GENERATION, input_str=f"check {task.output_str}")]
        task.output_str, task.input_str = second.output_str, second.input_str

    vote = MajorityVoteController(Following(refined), 2)
    script = {"question": "draft 1", "check draft 1": "so 2"}

    rows, winner = traced(vote, lambda task: script[task.input_str], "text", "answer")

    assert (rows, winner) == ([("so 2", "2")] * 2, "so 2")


def test_scores_and_weighted_groups_are_those_of_the_method():
    scorer, replies = ScriptedScorer(len), ["so 1", "is 1", "it is 22"]

    assert traced(BestOfNController(SAMPLE, scorer, 3), replies, "score") == (
        [(4,), (4,), (8,)],
        "it is 22",
    )
    rows, _ = traced(WeightedVoteController(SAMPLE, scorer, 3), replies, "score", "group")
    assert rows == [(4, 1), (4, 1), (8, 0)]


@pytest.mark.parametrize(
    ("controller", "last"),
    [
        (EarlyVoteController(SAMPLE, 3), "hm " * 40 + "8"),
        (DeepConfController(SAMPLE, 3, warmup=2, window=4, consensus=1), "?" * 90 + "8"),
    ],
)
def test_a_sample_that_was_dropped_is_listed_and_has_no_ballot(controller, last):
    second = "so 7" if isinstance(controller, EarlyVoteController) else "so 6"

    rows, _ = traced(controller, ["is 7", second, last], "finish_reason", "answer")

    assert rows == [("stop", "7"), ("stop", second[-1]), ("cancelled", None)]


def test_the_steps_of_a_search_are_no_samples_even_on_a_prompt_of_ids():
    search = BeamSearchController(
        ScriptedScorer(len), Characters(), beam_width=1, samples_per_step=2
    )

    rows, winner = traced(search, ["a.", "bb."], "branch", "text", prompt=[1, 2])

    assert (rows, winner) == ([([], "bb")], "bb.")


def test_under_another_controller_every_generation_from_the_prompt_is_a_sample():
    def best_of_two_votes(task):
        rounds = [copy.deepcopy(task) for _ in range(2)]
        yield fork(MajorityVoteController(SAMPLE, 2), [[each] for each in rounds])
        yield [GenerationTask(GENERATION, input_str="Was the question hard?")]
        task.output_str = rounds[1].output_str

    replies = ["so 1", "is 1", "so 2", "is 2", "No"]

    rows, winner = traced(Following(best_of_two_votes), replies, "branch", "answer")

    assert rows == [([0, 0], "1"), ([0, 1], "1"), ([1, 0], "2"), ([1, 1], "2")]
    assert winner == "so 2"


def test_a_subclass_that_goes_its_own_way_still_has_the_right_winner():
    class Twice(MajorityVoteController):
        def generate(self, prompt, **kwargs):
            first, second = (GenerationTask.create_from_prompt(prompt) for _ in range(2))
            yield from self.process([first])
            yield from self.process([second])
            return first.create_scaffolding_output()

    class Copying(BestOfNController):
        def select_best(self, tasks, *_, **__):
            return copy.deepcopy(tasks[1]), 1

    sample = NativeGenerationController({"temperature": 1})
    twice = answer(Twice(sample, 2), ScriptedWorker("1234")).trace.to_dict()
    copying = answer(Copying(sample, ScriptedScorer(len), 2), ScriptedWorker("12")).trace.to_dict()

    assert (twice["chosen"], len(twice["samples"]), copying["chosen"]) == (0, 4, 1)
