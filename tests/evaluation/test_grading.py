import random
from contextlib import closing

import pytest
from scaffold_cpu.answers import math_verify_client
from scaffold_cpu.evaluation.figures import wilson_interval
from scaffold_cpu.evaluation.grader import GRADER_NAMES, Grader


@pytest.fixture(scope="module")
def grader():
    with closing(Grader()) as grader:
        yield grader


@pytest.mark.parametrize(
    ("text", "marks_answers", "answer"),
    [
        ("48 + 24 = 72\n#### 72", True, "72"),
        ("#### 72\nQuestion: 5 + 5?\n#### 10", True, "72"),
        ("#### $1,200 dollars.\nThat took 3 steps.", False, "1200"),
        ("#### \\frac{\\pi}{2}", True, "\\frac{\\pi}{2}"),
        ("#### Step 1\n#### 2. Add\nSo \\boxed{9}, not 8", False, "9"),
        ("#### 1 Count the rows\n5 rows of 12.\n#### 60", True, "60"),
        ("#### 1 Setup\n5 rows of 12 make 60.", False, "60"),
        ("#### 1\n5 rows.\n#### 2\nThey make 60.", False, "60"),
        ("#### Final Answer\n60", True, "60"),
        ("#### The answer is **72** clips.", True, "72"),
        ("#### x + 1", True, "x+1"),
        ("\\boxed{42}. Again, \\boxed{4", False, "42"),
        ("3 + 4 = 7\n####", True, "7"),
        ("\\boxed{} It is -4.", False, "-4"),
        (" ", True, None),
    ],
)
def test_a_marked_answer_is_found_and_a_heading_is_not_one(text, marks_answers, answer):
    assert Grader(marks_answers=marks_answers).ballot(text) == answer


# A reference, what is right in a box, and what is wrong there.
BOXED = [
    ("1200", ["$1,200.00", r"1\,200", r"1,\!200", "1.2e3", "x = 1200"], ["120", "-1200", "1, 200"]),
    ("0", ["-0.0", "zero"], ["1e-9", "x - y + 13 = 0", "}{\\"]),
    (r"\frac{1}{3}", ["0.333333", "2/6", r"\dfrac13", "⅓", "1:3"], ["0.33", "1/0"]),
    ("-(1/3)", [r"-\frac{1}{3}", r"\frac{-1}{3}", "-1./3"], ["1/3"]),
    (r"1\frac{4}{5}", ["1.8", "1 4/5"], ["4/5", "14/5"]),
    ("50", [r"50\%", r"50^\circ", r"50 \text{ m}^2", "50 km/h", "50个"], ["50 million", "50 pi"]),
    ("50%", ["0.5", "50"], ["0.5%"]),
    ("14 (kites)", ["14", "14 kites"], ["15", "15 (kites)"]),
    ("2.5 (square feet)", [r"\frac52"], ["2"]),
    ("7 ($)", ["7"], ["8"]),
    ("7.2e21", [r"7.2 \times 10^{21}", "72×10²⁰"], ["7.2e20", "7.2", "21"]),
    (r"9.1 \times 10^{-31}", [r"0.91 \cdot 10^{-30} \text{ kg}"], ["2.5e-20", "0", "9.2e-31"]),
    ("1e-9", ["10^{-9}", r"\frac{1}{10^9}"], [r"\frac{1}{10^{12}}"]),
    (r"2.5 \times 10^{-20} x", [r"0.25 x \times 10^{-19}"], [r"3.5 \times 10^{-20} x"]),
    ("123456789012345678901", ["123,456,789,012,345,678,901"], ["123456789012345678902"]),
    (r"2\sqrt{2}", [r"\sqrt{8}"], ["2"]),
    ("x^2+2x+1", ["(x+1)^2", "f(x) = (x+1)^2"], ["(x-1)^2"]),
    ("0", [r"\sin(\pi)", r"\sqrt{8} - 2\sqrt{2}"], []),
    ("4x + 9y - 6 = 0", ["9y + 4x - 6 = 0", "4x + 9y = 6"], ["x - y + 13 = 0", "0"]),
    ("x^2 + y^2 = 49", ["y^2 + x^2 = 49"], ["x^2 - y^2 = 49", "49"]),
    ("y = 2x + 3", ["2x + 3", "2x - y + 3 = 0"], ["y = 3x + 2"]),
    ("x = 3", ["3"], ["y = 3"]),
    ("x = 1, y = 2", ["y = 2, x = 1"], ["x = 2, y = 1", "2"]),
    ("-3, 8", ["8, -3", r"x = 8 \text{ or } x = -3"], ["8", "-3, 8, 9"]),
    ("(1, 2)", [r"\left( 1, \frac42 \right)"], ["(2, 1)"]),
    ("[0, 0.5]", [r"\left[0, \frac12\right]"], ["(0, 0.5]"]),
    (r"x \le 3", [r"3 \ge x"], [r"x \ge 3", "3"]),
    ("Lena", [r"\text{lena}", "Lena."], ["Neal", "N e a l"]),
    ("on", ["On"], ["no"]),
    ("true", ["Yes", "True"], ["no", "1"]),
    ("The men's track team", ["Men’s track team"], ["The women's track team"]),
    ("Vendor 2", ["vendor 2"], ["Vendor 3", "2"]),
    ("H2O", ["h2o"], ["HO2"]),
    ("Jean-Luc", ["jean luc"], ["Luc-Jean"]),
    (
        "2024-05-03",
        ["May 3, 2024", r"\text{3rd of May 2024}"],
        ["2024-03-05", "2016", "03/05/2024"],
    ),
    ("12/25/2024", ["2024-12-25"], ["12/26/2024"]),
    ("February 3rd", ["3 Feb"], ["March 3rd", "3"]),
    ("3:30 p.m.", ["3:30 PM", "15:30", "3:30"], ["3:30 a.m.", "1:10"]),
    (r"\text{(C)}", ["C", "(c)", "c", "C) cobalt"], ["D", "A, C", "C and D"]),
    ('{"a": 1, "b": [2]}', [r'\{"b": [2.0], "a": 1\}'], ['{"a": true, "b": [2]}', "2"]),
]
# A reference, replies that give it, and replies that do not.
REPLIES = [
    (
        "B",
        ["Only 1 of the 4 floats.\nAnswer: B", "The answer is (B).", "**Answer:** B) cork, at 0.2"],
        [],
    ),
    ("B", ["B", "(b)", "B. cork", "A is wrong. The correct option is B.", "I choose B"], []),
    ("B", ["So B is correct, and option C is not."], ["A. lead\nB. cork", "The answer is B or C."]),
    ("A", ["The answer is A because it floats.", "Answer:\n\n$A$"], ["A cork floats."]),
    (r"5\sqrt{7}", [r"The final answer is $5\sqrt{7}$.", r"It has \(5\sqrt{7}\) of them."], []),
    (r"5\sqrt{7}", [r"So it is 5\sqrt{7} long."], []),
    ("7", ["The answer is 7, because 3 + 4 is.", "It is $5 + $2 = $7."], [r"It is $5\sqrt{7}$."]),
    ("7", ['{"answer": 7}', "Step 1: it is 7.\nStep 2: done."], ["It is 5√7.", "So we get 2^7."]),
    ("7", [], ["It is x + 7.", "The answer is 6 or 7.", "It is 1/7.", "It is 7π."]),
    (r"\pi", [r"After 3 steps we get $\pi$."], []),
    ("54", ["It covers 54 m^2.", "It covers 54 m².", r"It is $54 \text{ cm}^{2}$."], []),
    ("54", ["It gave 54 g of CO2.", "It falls at 54 m s^-2.", "The answer is 54 m."], []),
    ("-8", ["所以气温是-8度。", "答案是−8。", "Итого -8.", "气温是负8度"], ["所以气温是8度。"]),
    ("27", ["答えは２７個です。", "উত্তর ২৭", "الجواب ٢٧"], []),
    ("3e8", ["Light goes 3 x 10^8 m/s.", "It goes at 3.0e8."], ["It is 8."]),
    ("60", ["#### 1 Count the rows\n5 rows of 12.\n\\boxed{60}", r"\boxed{5}, no: \boxed{60}"], []),
    ("-3, 8", [r"\boxed{-3} and \boxed{8}.", r"$x_1 = \boxed{8}$, $x_2 = \boxed{-3}$"], []),
    ("8", [r"$\boxed 8$"], [r"The roots are \boxed{-3} or \boxed{8}."]),
    ("Lena", ["5 - 3 = 2, so the taller one is Lena.", "The answer is **Lena**."], ["It is Neal."]),
    ("Lena", ["So Lena has 2 more."], ["So Neal has more than Lena."]),
    ("No", ["No, 3 + 4 = 7 is too few."], ["Yes, no doubt."]),
    ("2024-05-03", ["It is May 3, 2024, 2 days on."], ["It is 2024-03-05."]),
    ("5:45", ["She leaves at 5:45."], ["She leaves at 6:45."]),
    ('{"a": 1, "b": 2}', ['It is {"b": 2, "a": 1}, in 3 steps.'], ['{"a": 0, "b": 2}', "2"]),
    ("[1, 2, 3]", ["Sorted: [1,2,3]."], ["[3, 2, 1]"]),
    ("We add them up. The answer is 12.", ["12"], ["13", ""]),
]


@pytest.mark.parametrize(("reference", "right", "wrong"), BOXED)
def test_equal_answers_are_right_and_no_others(grader, reference, right, wrong):
    def accepted(answer):
        return grader.grade({}, reference, f"So \\boxed{{{answer}}}.").correct

    assert list(filter(accepted, right + wrong)) == right


@pytest.mark.parametrize(("reference", "right", "wrong"), REPLIES)
def test_the_whole_answer_is_found_in_a_reply(grader, reference, right, wrong):
    assert [text for text in right + wrong if grader.grade({}, reference, text).correct] == right


def test_an_equation_gives_a_number_only_if_its_left_side_was_asked_for(grader):
    assert grader.grade({"question": "Find $a+b$."}, "7", r"\boxed{a + b = 7}").correct
    assert not grader.grade(
        {"question": "If $a+b=c$, find $a$."}, "7", r"\boxed{a + b = 7}"
    ).correct


def test_an_option_counts_as_its_letter(grader):
    row = {"Question": "Which?", "Choices": ["neon", "0.5", "-0.5", "Cobalt"]}
    assert grader.grade(row, "D", "The metal is cobalt.") == ("D", True)
    assert grader.grade(row, "B", r"\boxed{\frac12}") == ("B", True)
    assert grader.grade(row, "B", r"\boxed{-0.5}") == ("C", False)


def test_a_kind_by_name_overrides_the_reference():
    assert Grader("word").grade({}, "007", r"\boxed{7}") == ("7", False)
    assert Grader("letter").ballot("I choose B.\nIt weighs 2 + 3 = 5.") == "B"
    assert Grader("number").ballot("The winner is Lena, with 5.") == "5"


def test_a_users_function_gets_the_row_and_its_edits_show_in_the_settings(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def check(row, text): return row['Word'] in text")
    first = Grader(f"{file}:check")
    assert first.grade({"Word": "egg"}, "", "4 eggs") == ("4", True)
    file.write_text("def check(row, text): return text[0], False")
    second = Grader(f"{file}:check")
    assert second.grade({}, "", "eggs") == ("e", False)
    assert first.settings()["grader_source"] != second.settings()["grader_source"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("numbr", "unknown grader 'numbr': use auto, number"),
        ("no_such_module:f", "cannot load the grader"),
        ("json:nothing", "has no function nothing"),
        (lambda text: True, r"as grader\(row, text\)"),
        (lambda row, text: None, "gave None: it must give True or False"),
        (lambda row, text: 0.5, "gave 0.5"),
    ],
)
def test_a_grader_that_cannot_work_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        Grader(name).grade({}, "1", "1")


def test_any_text_gets_a_verdict(monkeypatch):
    monkeypatch.setattr(math_verify_client, "_installed", lambda: False)
    pieces = [*'0123 \n.,:/-=#$%{}[]()"\\^²½২负eB*', r"\boxed{", r"\frac", r"\text{", "#### "]
    pieces += ["The answer is ", "May ", " and ", "pm", " is ", "Lena", "```json", "million"]
    chance, graders = random.Random(0), [Grader(name) for name in GRADER_NAMES]
    for _ in range(2000):
        reference, text = ("".join(chance.choices(pieces, k=chance.randrange(9))) for _ in "ab")
        grader = chance.choice(graders)
        assert grader.grade({}, reference, text).correct in (True, False)
        assert grader.ballot(text) != ""


def test_the_interval_matches_published_values():
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion".
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=5e-5)
    assert wilson_interval(0, 20) == (0, pytest.approx(0.1611, abs=5e-5))
    assert wilson_interval(20, 20)[1] == 1
