import gzip
import hashlib
import io
import json

import pyarrow.parquet
import pytest
from scaffold_cpu.evaluation.problems import read_problems
from scaffold_cpu.records import FileError

PROBLEMS = [("Café, or tea; how many?", "1200"), ('Half of "5"\nis?', "2.5")]
OBJECTS = [{"question": question, "answer": answer} for question, answer in PROBLEMS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
CSV = 'question,answer\n"Café, or tea; how many?",1200\n"Half of ""5""\nis?",2.5\n'
SEMICOLONS = CSV.replace(",answer", ";answer").replace('",', '";')


@pytest.fixture
def read(tmp_path):
    def read(content, name="problems.txt", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems(path, **options)

    return read


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


SAVED_AS = {
    "jsonl": JSONL,
    "bom and crlf": JSONL.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines": "\n" + JSONL.replace("\n", "\n \n"),
    "joined files": "".join("\ufeff" + line for line in JSONL.splitlines(keepends=True)),
    "numbers": JSONL.replace('"1200"', "1.2e3").replace('"2.5"', "2.50"),
    "other names": JSONL.replace("question", "Problem").replace("answer", "ANSWER "),
    "json": json.dumps(OBJECTS, indent=2),
    "wrapped json": json.dumps({"version": 1, "data": OBJECTS}),
    "csv": CSV,
    "excel csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows-1252": CSV.encode("cp1252"),
    "utf-16 with tabs": SEMICOLONS.replace(";answer", "\tanswer")
    .replace('";', '"\t')
    .encode("utf-16"),
    "semicolons": SEMICOLONS,
    "decimal comma": "sep=;\n" + SEMICOLONS.replace("2.5", "2,5"),
    "title and empty rows": 'My "best problems,\n,\n' + CSV + ",\n\n",
    "header case": CSV.replace("question,answer", '"Question", Answer,'),
    "repeated header": CSV.replace("1200\n", "1200\nquestion,answer\n"),
    "spaces in numbers": SEMICOLONS.replace("1200", "1\u00a0200,0"),
    "full-width digits": CSV.replace("2.5", "２．５"),
    "output of jq": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "windows-1252 title": ("¿Cuántos?\n" + CSV).encode("cp1252"),
    "utf-32": CSV.encode("utf-32"),
    "gzip": gzip.compress(JSONL.encode()),
    "parquet": parquet(OBJECTS),
    "money": CSV.replace("1200", '"$1,200.00"'),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_same_problems_come_out_however_they_were_saved(read, form):
    assert [(each.question, each.answer) for each in read(SAVED_AS[form])] == PROBLEMS


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        ("6 * 12 = <<6*12=72>>72\n#### 72", "72"),
        ("So much.\n#### 2,125", "2125"),
        ("So it is $\\boxed{\\frac{1}{2}}$.", "\\frac{1}{2}"),
        ("Roots: $\\boxed{-3}$ and $\\boxed{8}$.", "-3, 8"),
        ({"a": [1, 2.5], "b": "#### 3"}, '{"a": [1, 2.5], "b": "#### 3"}'),
        (True, "true"),
        ("(1, 2)", "(1, 2)"),
        ("2²", "2²"),
        ("025", "25"),
        (0, "0"),
        (-3.0, "-3"),
        (10**30 + 1, str(10**30 + 1)),
    ],
)
def test_the_final_answer_is_taken_from_the_cell(read, cell, answer):
    (problem,) = read(json.dumps({"question": "Q", "answer": cell}))
    assert problem.answer == answer


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("question", ["é", "½×¾÷¼±²³°?", "£5–€3…", "aÉbÉcÉ", "# coding: cp1252 é"])
def test_short_and_odd_text_is_decoded_exactly(read, caplog, question, encoding):
    (problem,) = read(f"question,answer\n{question},1".encode(encoding))
    assert problem.question == question
    assert ("read as Windows-1252" in caplog.text) == (encoding == "cp1252")


def test_a_unicode_line_separator_does_not_end_a_line(read):
    (problem,) = read('{"question": "a\u2028b", "answer": 1}')
    assert problem.question == "a\u2028b"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSONL + '\n{"question": "Q", "answer": 1\n' + JSONL, "line 4: not valid JSON"),
        (JSONL + '{"question": "cut', "line 3: not valid JSON"),
        (JSONL + "oops\n", "line 3: not valid JSON"),
        (JSONL + "12\n", "line 3: expected a JSON object"),
        (JSONL + '{"question": "Q"}', "line 3: expected columns"),
        (JSONL + '{"question": "Q", "answer": null}', "line 3: the answer is empty"),
        (JSONL + '{"question": [1, 2], "answer": 1}', "line 3: the question must be text"),
        (JSONL + '{"question": "Q", "answer": NaN}', "line 3: the answer must be text"),
        (JSONL + '{"question": "Q", "answer": "So ####"}', "line 3: nothing follows ####"),
        (JSONL + '{"question": "\\ud83d", "answer": 1}', "line 3: .* surrogate"),
        (json.dumps([*OBJECTS, {"question": " ", "answer": 1}], indent=1), "item 3: the question"),
        (json.dumps({"data": [*OBJECTS, 12]}), "item 3: expected a JSON object"),
        ('{"question": "Q", "answer": 1, "answer": 2}', "line 1: more than one column"),
        (f"```json\n{JSONL}```\n", "line 1: expected columns"),
        (JSONL + "// mine\n", "line 3: not valid JSON"),
        (JSONL.encode() + b"\xff", "line 3: not valid JSON"),
        (CSV.encode("utf-16")[:-1], "not a text file"),
        (CSV.encode("utf-8-sig") + b"\xff,1", "line 1: expected columns"),
        (CSV + "What is 1,000 + 1?,1001\n", "line 5: 3 cells under 2"),
        (CSV + "Total,1202.5\n", "line 5: this is a row of totals"),
        (CSV + "Q,(3)\n", "line 5: .* write 3 or -3"),
        (CSV + "No answer\n", "line 5: the answer is empty"),
        (CSV + '"Unclosed,1\nQ,2\n', "line 5: not valid CSV"),
        ("\nfrage,wert\nQ,1\n", "line 2: expected columns .* 'frage, wert'"),
        ("question,answer,Answer\nQ,1,2\n", "line 2: more than one column"),
        ("question;answer\nQ;0,5\nR;1.250\n", "line 3: the answer 1.250 is ambiguous"),
        ("question,answer\n", "no problems"),
        ("", "no problems"),
        (gzip.compress(JSONL.encode())[:-9], "damaged or incomplete"),
        (parquet(OBJECTS)[:-9], "damaged or incomplete"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_what_cannot_be_read_is_an_error_naming_the_line(read, content, message):
    with pytest.raises(FileError, match=f"problems.txt.*{message}"):
        read(content)


def test_a_guess_about_a_number_is_announced(read, caplog):
    (problem,) = read("question;answer\nQ;1,250\n")
    assert problem.answer == "1250"
    assert "line 2: 1,250 is read as 1250" in caplog.text


def test_a_cell_may_be_of_any_length(read):
    (problem,) = read(f'question,answer\n"{"word " * 50_000}?",1\n')
    assert len(problem.question) == 250_001


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"problem": "Q", "solution": r"So $\boxed{17}$.", "level": "Level 1"}, "Q"),
        ({"input": "Q", "target": 17.0}, "Q"),
        ({"ID": "a-1", "Body": "Story.", "Question": "Q", "Answer": 17}, "Story.\nQ"),
        ({"context": "Story.", "question": "Story. Q", "answer": 17}, "Story. Q"),
        ({"instruction": "Add.", "input": "9, 8", "output": "17"}, "Add.\n9, 8"),
        ({"question": "Q", "context": None, "final_answer": ["17"], "solution": ["..."]}, "Q"),
        ({"question": "Q", "answer": None, "label": 17}, "Q"),
    ],
)
def test_columns_are_known_by_their_published_names(read, caplog, row, question):
    (problem,) = read(json.dumps(row))
    assert (problem.question, problem.answer, problem.row) == (question, "17", row)
    assert read_problems([row])[0].fingerprint == problem.fingerprint
    assert not caplog.text


METALS = ["neon", "argon", "cobalt"]
CHOICES = {
    "position": {"choices": METALS, "answer": 2},
    "letter": {"options": METALS, "answer": "c"},
    "text": {"choices": METALS, "answer": "cobalt"},
    "labelled list": {"options": ["A)neon", "B)argon", "C)cobalt"], "correct": "C"},
    "one string": {"options": "A) neon B) argon C) cobalt", "Answer": "(C)"},
    "dict": {"options": dict(zip("ABC", METALS, strict=True)), "label": "C"},
    "numbered": {"choices": {"text": METALS, "label": ["1", "2", "3"]}, "answerKey": "3"},
    "columns": {"A": "neon", "B": "argon", "C": "cobalt", "target": "C"},
    "numbered columns": {"option1": "neon", "option2": "argon", "option3": "cobalt", "answer": 3},
    "from one": {"choices": METALS, "answer": 3},
    "inside the question": {
        "question": {
            "stem": "Metal?",
            "choices": [{"label": a, "text": t} for a, t in zip("ABC", METALS, strict=True)],
        },
        "answerKey": "C",
    },
}
CHOICE_FILES = {name: json.dumps({"question": "Metal?"} | row) for name, row in CHOICES.items()} | {
    "no header": "Metal?,neon,argon,cobalt,C\n",
    "list in a cell": f'question,choices,answer\nMetal?,"{METALS}",2\n',
    "numpy's list in a cell": "question,choices,answer\nMetal?,['neon' 'argon' 'cobalt'],2\n",
}


@pytest.mark.parametrize("form", CHOICE_FILES)
def test_options_are_lettered_however_they_were_published(read, form):
    (problem,) = read(CHOICE_FILES[form])
    assert problem.question == "Metal?\nA. neon\nB. argon\nC. cobalt"
    assert problem.answer == problem.solution == "C"


def test_the_whole_file_says_what_a_numbered_answer_means(caplog):
    def letters(*answers):
        rows = [{"question": f"Q{n}", "choices": ["2", "9", "1"], "answer": n} for n in answers]
        return "".join(problem.answer for problem in read_problems(rows))

    assert (letters(2, 0), letters(2, 3), letters(2, 9)) == ("CA", "BC", "AB")
    assert not caplog.text
    assert letters(2, 1) == "CB"
    assert "read as positions from 0, but could be positions from 1" in caplog.text


def test_a_right_answer_beside_wrong_ones_has_no_fixed_place():
    wrong = {"distractor1": "neon", "distractor2": "argon"}
    problems = read_problems(
        {"question": f"Metal {n}?", "correct_answer": "cobalt"} | wrong for n in range(20)
    )
    assert {problem.answer for problem in problems} == set("ABC")
    assert all(f"{problem.answer}. cobalt" in problem.question for problem in problems)


@pytest.mark.parametrize("more", [{"setup": "A shelf has 31 jars."}, {"a": 31, "b": 6}])
def test_the_layout_names_what_the_model_is_not_shown(more):
    (problem,) = read_problems([{"question": "How many?", "answer": 25, "blank": ""} | more])
    assert problem.layout.not_shown == tuple(more)


def test_the_columns_can_be_named(read):
    content = "Frage,question,x,y,Liste,Wert\nMetal?,no,neon,tin,\"['air', 'ice', 'tin']\",tin\n"
    named = {"question_column": "frage", "answer_column": "Wert"}
    for choices, text, answer in [
        ("x,y", "\nA. neon\nB. tin", "B"),
        ("liste", "\nA. air\nB. ice\nC. tin", "C"),
        ("none", "", "tin"),
    ]:
        (problem,) = read(content, choices_column=choices, **named)
        assert (problem.question, problem.answer) == ("Metal?" + text, answer)
    for choices, message in [("z", "names z, but no row"), ("x", "no row has options")]:
        with pytest.raises(FileError, match=message):
            read(content, choices_column=choices, **named)


def test_an_empty_option_keeps_its_place(read):
    (problem,) = read("question,A,B,C,D,E,answer\nLegs?,one,two,,four,,D\n")
    assert (problem.question, problem.answer) == ("Legs?\nA. one\nB. two\nC. \nD. four", "D")


@pytest.mark.parametrize(
    ("question", "encoding"),
    [("Сколько будет?", "cp1251"), ("Ile to pięć?", "cp1250"), ("一加一等于几", "gbk")],
)
def test_another_code_page_is_refused_until_it_is_named(read, question, encoding):
    content = f"question,answer\n{question},4\n".encode(encoding)
    with pytest.raises(FileError, match="--encoding"):
        read(content)
    assert read(content, encoding=encoding)[0].question == question
    with pytest.raises(FileError, match="--encoding ascii"):
        read(content, encoding="ascii")


def test_a_decimal_comma_is_one_only_in_a_column_of_numbers(read):
    def answers(*cells):
        return [p.answer for p in read("question\tanswer\n" + "".join(f"Q\t{c}\n" for c in cells))]

    assert answers("4,5", "12") == ["4.5", "12"]
    assert answers("4,5", "1,2,3") == ["4,5", "1,2,3"]
    assert answers("1,200", "12") == ["1200", "12"]
    with pytest.raises(FileError, match=r"1\.200 is ambiguous"):
        answers("1.200", "4,5")


def test_a_list_of_answers_is_the_same_in_a_sheet(read):
    (problem,) = read("question,answer\nWho?,\"['Ana Torvik', 'Torvik']\"\n")
    assert (problem.references, problem.solution) == (("Ana Torvik", "Torvik"), "Ana Torvik")


def test_part_of_a_column_in_a_template_is_refused():
    with pytest.raises(FileError, match=r"whole columns, so not \{tests\[0\]\}"):
        read_problems(
            [{"question": "Q", "answer": 1, "tests": ["t"]}], template="{question}{tests[0]}"
        )


@pytest.mark.parametrize(
    ("more", "warning"),
    [
        ({"choices": ["x", "y"]}, "item 1: 1 of the answers name no option"),
        ({"answer": "so we go on and on " * 9}, "item 1: no final answer was found"),
    ],
)
def test_what_may_have_been_misread_is_named(caplog, more, warning):
    read_problems([{"question": "How many?", "answer": 25} | more])
    assert warning in caplog.text


def test_the_answer_column_can_be_named_or_done_without(read):
    content = "question,answer,Gold Value\nQ,1,2\n"
    assert read(content, answer_column="gold value")[0].answer == "2"
    with pytest.raises(FileError, match="and truth, but found 'question, answer, gold value'"):
        read(content, answer_column="truth")
    assert read("question,tests\nQ,pass\n", needs_answer=False)[0].row["tests"] == "pass"


def test_a_fingerprint_changes_only_if_more_of_the_problem_is_shown():
    def problem(template=None, **more):
        row = {"question": "Q", "answer": "2 (kites)", "source": "a book"} | more
        return read_problems([row], template=template)[0]

    released = hashlib.sha256(b'["Q", "2 (kites)"]').hexdigest()[:16]
    assert problem().fingerprint == released
    for fuller in (problem(body="Story."), problem("{source}: {question}")):
        assert fuller.fingerprint != released == fuller.released_fingerprint
