import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from scaffold_cpu.answers import Extractor, math_verify_client, same_value
from scaffold_cpu.evaluation.figures import wilson_interval
from scaffold_cpu.evaluation.grader import GRADER_NAMES, Grader, Verdict
from scaffold_cpu.evaluation.problems import Problem, read_problems
from scaffold_cpu.text import Split


def graded(reference, text, *functions, **row):
    (problem,) = read_problems([{"question": "Q", "answer": reference} | row])
    grader = Grader([problem], *functions)
    if not functions:
        grader.same_answer = same_value  # Its math-verify is running already.
    return grader.grade(problem, Split(text, 0, False))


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
    assert Extractor(marks_answers=marks_answers)(text) == answer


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
    ("-3, 8", ["-3 and 8", "(-3, 8)", r"x = 8 \text{ or } x = -3"], ["8, -3", "8", "-3, 8, 9"]),
    ("1,1,0", ["1, 1, 0", "[1, 1, 0]"], ["0,1,1", "1,0", "(0, 1, 1)", "110"]),
    ("no, yes, yes", [r"\text{No, Yes, Yes}"], ["no", "yes, yes, no"]),
    ("AD, BC, AB", ["AD,BC,AB"], ["A, DBC, AB", "AB, BC, AD"]),
    (r"1 \pm \sqrt{2}", [r"1 - \sqrt{2}, 1 + \sqrt{2}"], [r"1 + \sqrt{2}"]),
    ("] ) }", ["] ) }", r"])\}"], ["] )", "} ) ]"]),
    ("] )", ["])"], ["] ) }"]),
    ("3 hours", ["3", "3 hr", r"3\text{ h}", "3 h"], [r"3\text{minutes}", "3 days", "3 s"]),
    ("$5", ["5", r"\$5.00", "5 dollars", "5 dollars a day"], ["5 cents", "€5", r"5\%"]),
    ("60 km/h", ["60 kilometres per hour", "60 kph"], ["60 mph", "60 km", "60 hours per km"]),
    (r"9 \text{ cm}^2", ["9 square centimeters", "9 cm²"], ["9 cm", r"9 \text{ cm}^3"]),
    ("5 km north", ["5 km", "5 kilometers to the north"], ["5 km south", "5 miles north"]),
    ("10% increase", [r"10\%"], ["10% decrease"]),
    ("20°C", ["20 degrees Celsius", r"20^\circ"], ["20°F"]),
    ("5 m", ["5"], ["5 s", "5 km"]),
    (r"2\sqrt{3} \text{ cm}", [r"\sqrt{12}"], [r"2\sqrt{3} \text{ km}"]),
    ("Yes. Cork is lighter than water.", ["Yes", "Yes, it would float"], ["No", "water"]),
    (["Ana Torvik", "Torvik"], ["torvik", '["Ana Torvik", "Torvik"]'], ["Ana", "Torvik, Lio"]),
    (["9 seasons", "9"], ["9", "9 seasons"], ["9 hours"]),
    ("No. 84% of them survive, or more.", ["no"], ["84"]),
    ("四" * 200 + "$x$", ["四" * 200 + "x"], ["四" * 199]),
    ({"value": "Oslo", "aliases": ["Oslo", "Christiania"]}, ["Christiania"], ["Bergen"]),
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
    ("-3, 8", [r"\boxed{-3} and \boxed{8}.", r"$x_1 = \boxed{-3}$, $x_2 = \boxed{8}$"], []),
    ("no, yes, yes", ["The answer is: no, yes, yes", "Answer: No, yes, yes."], ["Answer: no"]),
    ("no", ["The answer is no, it sinks."], ["The answer is no, yes, yes"]),
    ("[emma, lily]", ["The answer is [emma, lily].", "Answer: emma, lily"], ["Answer: [lily]"]),
    ("the early 1980s", ["The answer is the early 1980s."], ["The answer is 1980."]),
    ("5", ["<answer>She has 5 apples left.</answer>", r"<answer>...</answer> \boxed{5}"], []),
    ("5 km", [r"It is \boxed{5} km."], [r"It is \boxed{5} miles.", "It is **5** miles."]),
    ("5 km", ["It is $5$ km."], ["It is $5$ miles.", r"\boxed{5m}"]),
    ("5 km north", [], [r"\boxed{5 km north-east}", "He ends 5 km northeast."]),
    ("90 degrees clockwise", ["It turns 90 degrees."], ["It turns 90 degrees counterclockwise."]),
    ("20% increase", ["It is a 20% increase."], ["It is a 20% decrease."]),
    ("5 mW", ["The power is 5 mW."], ["The power is 5 MW.", "The power is 5 kW."]),
    ("3 hours", [], ["The answer is 3 hours and 30 minutes."]),
    ("$15", ["The answer is 15 per hour."], []),
    ("¥18", [r"\boxed{18 yen}"], [r"\boxed{18 rupees}"]),
    ("Sleeping with St. Paul", ["The answer is Sleeping with St. Paul, which came out first."], []),
    ("as, but, so", ["The answer is as, but, so."], []),
    ("3 hours", ["It takes 3 hours.", "It takes 3 in all."], ["It takes 3 minutes."]),
    ("$5", ["It costs $5.", "She earns $5 per day."], ["It costs 5 cents.", "It costs £5."]),
    ("5 km north", ["She is 5 km north of it."], ["She is 5 km to the south."]),
    ("18500", ["Le total est de 18\u202f500 euros.", "Es sind 18\xa0500."], ["It is 500."]),
    ("Norvik", ["Not Sudby. <answer>\nNorvik\n</answer>"], ["Norvik? <answer>Sudby</answer>"]),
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
def test_equal_answers_are_right_and_no_others(reference, right, wrong):
    def accepted(answer):
        return graded(reference, f"So \\boxed{{{answer}}}.").correct

    assert list(filter(accepted, right + wrong)) == right


@pytest.mark.parametrize(("reference", "right", "wrong"), REPLIES)
def test_the_whole_answer_is_found_in_a_reply(reference, right, wrong):
    assert [text for text in right + wrong if graded(reference, text).correct] == right


def test_an_equation_gives_a_number_only_if_its_left_side_was_asked_for():
    assert graded("7", r"\boxed{a + b = 7}", question="Find $a+b$.").correct
    assert not graded("7", r"\boxed{a + b = 7}", question="If $a+b=c$, find $a$.").correct


def test_an_option_counts_as_its_letter():
    row = {"Choices": ["neon", "0.5", "-0.5", "Cobalt"]}
    assert graded("D", "The metal is cobalt.", **row) == Verdict("D", True)
    assert graded("B", r"\boxed{\frac12}", **row) == Verdict("B", True)
    assert graded("B", r"\boxed{-0.5}", **row) == Verdict("C", False)


@pytest.mark.parametrize(
    "question",
    [
        "Which floats?\nOptions:\n(A) granite\n(B) cork\n(C) lead\nThink first.",
        "Which floats? A) granite B) cork C) lead",
        "Ask A. Lind:\nA. granite, from B. Holm\nB. cork\nC. lead",
    ],
)
@pytest.mark.parametrize("reference", ["(B)", "B", "b", "cork", ["B"]])
def test_options_count_wherever_they_stand(question, reference):
    replies = [r"\boxed{cork}", r"\boxed{B}", "The answer is Cork.", r"\boxed{lead}", "Answer: C"]
    verdicts = [graded(reference, reply, question=question).correct for reply in replies]
    assert verdicts == [True, True, True, False, False]


def test_several_letters_beside_options_are_all_to_be_chosen():
    replies = [r"\boxed{AC}", r"\boxed{A, C}", r"\boxed{A}", r"\boxed{A, B, C}"]
    verdicts = [graded(["A", "C"], each, options=["x1", "x2", "x3"]).correct for each in replies]
    assert verdicts == [True, True, False, False]


@pytest.mark.parametrize(
    ("question", "is_right"),
    [
        ("Find all integers x with x^2 = 16.", True),
        ("Solve x^2 = 16.", True),
        ("Give the two ends, in any order.", True),
        ("For what values of x is x^2 = 16?", True),
        ("In increasing order, list all x with x^2 = 16.", False),
        ("Solve the system x + y = 0, y - x = 8. Give x, y.", False),
        ("Solve the puzzle, and give the path.", False),
        ("Rank the solutions.", False),
        ("Find all values of x, and list them from least to greatest.", False),
        ("Give the minimum and the maximum.", False),
    ],
)
def test_order_counts_unless_the_question_allows_any(question, is_right):
    assert graded("-4, 4", r"\boxed{4, -4}", question=question).correct == is_right
    ballots = [Extractor()(rf"\boxed{{{each}}}", question) for each in ("-4, 4", "4 and -4")]
    assert same_value(*ballots) == is_right


def test_with_the_json_grader_a_list_of_strings_is_one_answer():
    assert not graded(["a1", "b1"], r"\boxed{a1}", "json").correct
    assert graded(["a1", "b1"], 'They are ["a1", "b1"].', "json").correct


def test_a_row_is_voted_on_as_it_is_graded():
    rows = [{"question": "The winner?", "answer": "Lena"}, {"question": "Her lead?", "answer": 5}]
    problems, reply = read_problems(rows), "The winner is Lena. She leads by 5."
    grader = Grader(problems)
    ballots = [grader.extractor(reply, each.asked) for each in problems]
    verdicts = [grader.grade(each, Split(reply, 0, False)) for each in problems]
    assert verdicts == [Verdict(each, True) for each in ballots] and ballots == ["Lena", "5"]


def test_a_kind_by_name_overrides_the_reference():
    assert graded("007", r"\boxed{7}", "word") == Verdict("7", False)
    assert graded("007", r"\boxed{007}", "word") == Verdict("007", True)
    assert graded("x", "I choose B.\nIt weighs 2 + 3 = 5.", "letter").answer == "B"
    assert graded("x", "The winner is Lena, with 5.", "number").answer == "5"


def test_a_users_function_gets_the_row_and_its_edits_show_in_the_settings(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def check(row, text): return row['Word'] in text")
    first = Grader([], f"{file}:check")
    assert graded("1", "4 eggs", f"{file}:check", Word="egg") == Verdict("4", True)
    file.write_text("def check(row, text): return text[0], False")
    second = Grader([], f"{file}:check")
    assert graded("1", "eggs", f"{file}:check") == Verdict("e", False)
    assert first.settings["grader_source"] != second.settings["grader_source"]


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
        graded("1", "1", name)


def test_any_text_gets_a_verdict(monkeypatch):
    monkeypatch.setattr(math_verify_client, "has_math_verify", lambda: False)
    pieces = [*'0123 \n.,:/-=#$%{}[]()"\\^²½২负eB*', r"\boxed{", r"\frac", r"\text{", "#### "]
    pieces += ["The answer is ", "May ", " and ", "pm", " is ", "Lena", "```json", "million"]
    pieces += ["<answer>", "</answer>", " km", "\nA. ", "\nB. ", "Find all ", " or ", "Yes. "]
    chance = random.Random(0)
    for _ in range(2000):
        asked, answer, text = (
            "".join(chance.choices(pieces, k=chance.randrange(9))) for _ in "abc"
        )
        problem = Problem(asked, answer, answer, 1, references=(answer,))
        grader = Grader([problem], chance.choice(GRADER_NAMES))
        assert grader.grade(problem, Split(text, 0, False)).correct in (True, False)
        assert grader.extractor(text, asked) != ""
        assert grader.same_answer.keys(answer)


def test_the_interval_matches_published_values():
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion".
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=5e-5)
    assert wilson_interval(0, 20) == (0, pytest.approx(0.1611, abs=5e-5))
    assert wilson_interval(20, 20)[1] == 1


def test_the_script_behind_the_docs_figures_spoils_what_it_can(tmp_path):
    rows = [("Route?", "up, left"), ("Time?", "3 hours"), ("Which?\n(A) tin\n(B) ice", "(B)")]
    lines = (json.dumps({"question": question, "answer": answer}) for question, answer in rows)
    (tmp_path / "set.jsonl").write_text("\n".join(lines))
    command = [sys.executable, "-m", "benchmarks.grading", f"Set={tmp_path}/*.jsonl"]

    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)

    assert "| Set | 3 of 3 | 3 of 3 | 1 of 1 | 0 of 1 | 0 of 1 | 0 of " in printed
