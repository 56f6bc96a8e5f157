from contextlib import closing

import pytest
from scaffold_cpu.evaluation import grader as grader_module
from scaffold_cpu.evaluation.answers import ballot, stated_answer
from scaffold_cpu.evaluation.grader import Grader
from scaffold_cpu.evaluation.summary import wilson_interval


@pytest.fixture(scope="module")
def grader():
    with closing(Grader()) as grader:
        yield grader


@pytest.mark.parametrize(
    ("text", "marks_answers", "answer"),
    [
        ("48 + 24 = 72\n#### 72", True, "72"),
        ("#### 72\nQuestion: 5 + 5?\n#### 10", True, "72"),
        ("#### $1,200 dollars.\nThat took 3 steps.", False, "$1,200"),
        ("#### \\frac{\\pi}{2}", True, "\\frac{\\pi}{2}"),
        ("#### Step 1\n#### 2. Add\nSo \\boxed{9}, not 8", False, "9"),
        ("#### The answer is **72** clips.", True, "72"),
        ("#### x + 1", True, "x + 1"),
        ("\\boxed{42}. Again, \\boxed{4", False, "42"),
        ("3 + 4 = 7\n####", True, "7"),
        ("\\boxed{} It is -4.", False, "-4"),
        ("", False, ""),
    ],
)
def test_the_stated_answer_is_found(text, marks_answers, answer):
    assert stated_answer(text, marks_answers=marks_answers) == answer


def test_samples_vote_together_whatever_their_spelling():
    texts = ["#### 1,200", "\\boxed{\\$1200.00}", "It is 1200."]
    assert {ballot(text, marks_answers=True) for text in texts} == {"1200"}
    assert ballot(" ", marks_answers=True) is None


@pytest.mark.parametrize(
    ("answer", "expected", "correct"),
    [
        ("$1,200.00", "1200", True),
        ("72", "27", False),
        ("-3", "3", False),
        ("", "0", False),
        ("\\text{Paris}", "paris", True),
        ("0.5", "\\frac{1}{2}", True),
        ("\\sqrt{8}", "2\\sqrt{2}", True),
        ("(x+1)^2", "x^2+2x+1", True),
        ("0.33", "\\frac{1}{3}", False),
        ("72.5", "72", False),
        ("}{\\", "1", False),
    ],
)
def test_equivalent_answers_are_correct_and_no_others(grader, answer, expected, correct):
    assert grader.is_correct(answer, expected) is correct


def test_an_answer_that_cannot_be_computed_is_wrong_and_grading_goes_on(grader, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(grader_module, "_DEADLINE_SECONDS", 0.2)
        assert not grader.is_correct("9^{9^{9^{9}}}", "1")
    assert grader.is_correct("0.25", "1/4")


def test_the_interval_matches_published_values():
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion".
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=5e-5)
    assert wilson_interval(0, 20) == (0, pytest.approx(0.1611, abs=5e-5))
    assert wilson_interval(20, 20)[1] == 1
