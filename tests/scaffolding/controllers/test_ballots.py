"""Which samples vote, and for what."""

import pytest
from scaffold_cpu.scaffolding import (
    AdaptiveVoteController,
    GenerationTask,
    MajorityVoteController,
    NativeGenerationController,
    Worker,
)
from scaffolding.scripted import answer


def voted(*texts, question="How many are on 6 trays?", kind=MajorityVoteController):
    """The metadata of a vote. A text that ends in "..." was cut off there."""
    left = iter(texts)

    async def generate(_, task):
        text = next(left)
        task.output_str = text.removesuffix("...")
        task.finish_reason = "length" if text.endswith("...") else "stop"

    class Scripted(Worker):
        task_handlers = {GenerationTask: generate}

    vote = kind(NativeGenerationController({"temperature": 1}), len(texts))
    return answer(vote, Scripted(), question).metadata


@pytest.mark.parametrize("cut", ["First take the 3...", "The answer is 3...", r"So \boxed{3..."])
def test_a_sample_that_is_cut_off_before_its_answer_abstains(cut):
    metadata = voted(cut, cut, "It is 12.")
    assert (metadata["votes"], metadata["cut_off"]) == ([("12", 1)], 2)
    assert "none_finished" not in metadata


@pytest.mark.parametrize(
    "cut", ["The answer is 3. Next, 5 + 4...", r"\boxed{3}. The answer is 9..."]
)
def test_one_that_is_cut_off_after_its_answer_votes(cut):
    metadata = voted(cut, cut, "It is 12.")
    assert (metadata["answer"], "cut_off" in metadata) == ("3", False)


def test_if_none_finished_they_all_vote():
    metadata = voted("Take 3...", "Take 5...", "Add 5...")
    assert (metadata["answer"], metadata["cut_off"], metadata["none_finished"]) == ("5", 3, True)


def test_an_adaptive_vote_waits_for_samples_that_finish():
    assert (
        voted(*["Take 3..."] * 8, *["It is 15."] * 8, kind=AdaptiveVoteController)["answer"] == "15"
    )


def test_a_quantity_is_not_answered_by_a_name():
    assert voted("The baker is Anna. She has 15 rolls left.")["answer"] == "15"
    assert voted("The baker is Anna. She has 15 rolls.", question="Who bakes?")["answer"] == "Anna"


def test_units_part_a_vote_and_show_only_then():
    assert voted("It is 3 hours.", r"\boxed{3}", "It is 4 hours.")["votes"] == [("3", 2), ("4", 1)]
    votes = voted("It is 3 minutes.", "It is 3 hours.", r"\boxed{3 \text{ hr}}")["votes"]
    assert votes == [("3 hours", 2), ("3 minutes", 1)]
    assert voted("5", "5 km", "5 cm")["votes"] == [("5 km", 2), ("5 cm", 1)]


def test_an_option_and_its_letter_are_one_vote():
    question = "Which floats?\n(A) lead\n(B) cork"
    assert voted("A", r"\boxed{cork}", "B", question=question)["votes"] == [("B", 2), ("A", 1)]


def test_an_essay_has_nothing_to_count():
    essay = (
        "Light of about 450 nm is scattered most, an effect that was explained by Rayleigh. " * 2
    )
    assert voted(essay, essay, question="Why is the sky blue?")["answer"] is None
