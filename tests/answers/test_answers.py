import pytest
from scaffold_cpu.scaffolding import (
    extract_answer,
    extract_answer_from_boxed,
    extract_answer_with_regex,
    get_digit_majority_vote_result,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"First \boxed{1}, then \boxed{2}, in 3 steps", "2"),
        (r"\boxed{-7}", "-7"),
        (r"\boxed{\$1{,}200.00}", "1200"),
        (r"\boxed{\dfrac{3}{4}}", "3/4"),
        (r"\boxed{-\frac{3}{4}}", "-3/4"),
        (r"\boxed{\text{Paris}}", "Paris"),
        (r"\boxed{x^{2} + 1}", "x^{2}+1"),
        (r"\boxed{30 - 8 = 22}", "22"),
        (r"\boxed{x = 1, y = 2}", "x=1, y=2"),
        (r"\boxed{\$18 \text{ per day}}", "18"),
        (r"\boxed{18 eggs}", "18"),
        (r"\boxed{2 \text{ million}}", "2000000"),
        (r"\boxed{3 and a half}", "3 and a half"),
        (r"\boxed{2 xy}", "2 xy"),
        (r"\boxed{42}. Step 1: put it in \boxed{}", "42"),
        (r"\boxed{42}. Again, \boxed{4", "42"),
        (r"\boxed{} so 5", "5"),
        (r"It is 4, so \boxed{", "4"),
        ("She pays $1,200.50.", "1200.5"),
        ("So it is 100.", "100"),
        ("It fell to -3 degrees", "-3"),
        ("He lost -$20", "-20"),
        ("Take 5-3", "3"),
        ("The list is 1,2,3", "3"),
        ("About .50 of it", "0.5"),
        ("Agent 007", "7"),
        ("-0.0", "0"),
        ("9" * 5000, "9" * 5000),
        ("  No   Idea\nat ALL. ", "no idea at all"),
        (r"\boxed{x = 8}", "8"),
        (r"\boxed{x^2 + y^2 = 49}", "x^2+y^2=49"),
        (r"\boxed{x^\frac{1}{2}}", r"x^\frac{1}{2}"),
        (r"\boxed{1\frac{4}{5}}", "9/5"),
        (r"\boxed{3} and \boxed{3.0}", "3"),
        ("Step 1: Recall.\nStep 2: Check.\nStep 3: The capital of France is Paris.", "Paris"),
        ("1. France is in Europe.\n2. Paris is the capital of France.\n3. Done", "Paris"),
        ("The capital of France is Paris. It has 2 million people.", "Paris"),
        ("Step 3: Conclude.\n\n**Final answer:** Paris", "Paris"),
        ("Step 3: Conclude.\nParis", "Paris"),
        ("The buyer is Tom. He pays 3 + 4 = 7.\nI hope this helps!", "7"),
        ("The oldest is Tom. So he is 12.", "12"),
        ("Yes, since 7 has no other factor.", "Yes"),
        ("The sky is blue.", "blue"),
        ("B. cobalt", "B"),
        ("Answer: She sells 16 - 3 = 13 eggs.\nThat makes 26 dollars.", "26"),
        ("Answer: 16 - 3 = 13\n13 * 2 = 26", "26"),
        ("The answer is 18 dollars, for 9 eggs.", "18"),
        ("The answer is not 5 but 7.", "7"),
        ("The answer is 18.\nCheck: 18 / 2 = 9", "18"),
        ('{"b": 2.0, "a": [1]}', '{"a": [1], "b": 2}'),
        ('Here:\n```json\n{"a": "}"}\n```\nIt took 3 steps.', '{"a": "}"}'),
        ("On [0, 1] it peaks at 4", "4"),
        (r"<think>\boxed{26}</think>There are 32.", "32"),
        ("<think>It is 26", None),
        (" \n", None),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_the_final_answer_is_found_and_spelt_one_way(text, expected):
    assert extract_answer(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\boxed{\frac{1}{2}} done", r"\frac{1}{2}"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"\boxed{1} \boxed{2", None),
        ("no box", None),
    ],
)
def test_a_box_has_balanced_braces(text, expected):
    assert extract_answer_from_boxed(text) == expected


def test_a_regex_gives_its_first_group():
    assert extract_answer_with_regex("The final answer is 12") == "12"
    assert extract_answer_with_regex("A: 5", r"B: (\d)") is None


def test_the_digit_vote_counts_only_boxed_digits_and_favours_the_earliest():
    texts = [r"\boxed{x}", r"\boxed{x}", r"\boxed{2}", "3", "3", r"\boxed{1}"]

    assert get_digit_majority_vote_result(texts) == (2, "2")
    assert get_digit_majority_vote_result(["none"]) == (0, None)
