"""Problems, files and graders that differ are not taken for one another."""

from functools import partial

import numpy as np
import pytest
from scaffold_cpu.evaluation import compare, evaluate
from scaffold_cpu.evaluation.grader import Grader
from scaffold_cpu.evaluation.problems import read_problems
from support.thinking import write_thinking_model

QUICK = {"sampling_params": {"max_tokens": 4}, "sample_store": None}
LIMIT = 3


def test_problems_with_one_answer_do_not_share_their_samples(tiny_dir):
    rows = [{"claim": "x" * 9 + str(number), "answer": "yes"} for number in range(6)]
    options = {"sampling_params": {"max_tokens": 4, "temperature": 50.0}, "sample_store": None}

    report = evaluate(
        rows, tiny_dir, strategy="vote", samples=1, prompt_template="{claim}", **options
    )

    assert len({result.text for result in report.run.results}) == 6


def test_templates_that_show_other_columns_can_be_compared(tiny_dir):
    rows = [{"question": f"{n} + 1?", "hint": "Count.", "answer": n + 1} for n in range(3)]
    templates = ("{question}", "{question} {hint}")

    runs = [evaluate(rows, tiny_dir, prompt_template=each, **QUICK).run for each in templates]

    assert [summary.problems for summary in compare(runs).summaries] == [3, 3]


def test_a_search_has_one_sample_though_its_problem_spells_a_control_token(tmp_path):
    rows, model = [{"question": "What is </s>?", "answer": 7}], write_thinking_model(tmp_path)

    (result,) = evaluate(rows, model, strategy="beam", samples=2, **QUICK).run.results

    assert [sample.text for sample in result.samples] == [result.text]


def has(word, row, text):
    return word in text


def is_short(row, text):
    return all(len(word) < LIMIT for word in text.split())


def test_a_grader_is_known_by_its_arguments_and_constants(monkeypatch):
    def looking_for(word):
        return lambda row, text: word in text

    def digests():
        graders = (
            partial(has, "a"),
            partial(has, "b"),
            looking_for("a"),
            looking_for("b"),
            is_short,
        )
        return [Grader([], each).settings["grader_source"] for each in graders]

    before = digests()
    assert len(set(before)) == 5 and digests() == before
    monkeypatch.setitem(globals(), "LIMIT", 4)
    assert digests()[-1] != before[-1]


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t"])
def test_a_file_with_no_header_keeps_rows_that_look_like_one(delimiter, tmp_path):
    rows = [
        "[H+] rises with?|acid|base|salt|A",
        "A keyboard?|Input|Output|Storage|A",
        "2+2?|3|4|5|B",
    ]
    (tmp_path / "mmlu.csv").write_text("\n".join(rows).replace("|", delimiter))

    assert [problem.answer for problem in read_problems(tmp_path / "mmlu.csv")] == ["A", "A", "B"]


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ([{"question": "x + 1?", "x": x, "answer": x + 1} for x in (3, 4)], "like an earlier one"),
        ([{"question": "When?", "answer": "03/05/2024"}], "month is unclear"),
        ([{"question": "a mod b?", "a": 7, "b": 3, "answer": 1}], "are read as options"),
    ],
)
def test_a_doubtful_reading_draws_a_warning(rows, warning, caplog):
    read_problems(rows)
    assert warning in caplog.text


def test_with_no_printout_unseen_words_draw_a_warning(tiny_dir, caplog):
    row = {"question": "Sort.", "input": "3 1", "answer": "1 3", "solution": "So 1 3.", "id": 7}
    evaluate([row], tiny_dir, **QUICK)
    assert caplog.messages == ["the model is not shown 'input'"]


def test_a_heading_does_not_beat_the_box_and_arrays_are_lists():
    rows = [
        {"question": "?", "answer": "So $\\boxed{5}$.\n#### Check\n5 - 3 = 2"},
        {"question": "Which?", "choices": np.array(["x", "y"]), "answer": np.int64(1)},
    ]
    assert [problem.answer for problem in read_problems(rows)] == ["5", "B"]


def test_a_sample_that_its_method_drops_is_not_said_to_have_run_out(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from scaffold_cpu.scaffolding import *\n"
        "class Dropping(NativeGenerationController):\n"
        "    def process(self, tasks, **kwargs):\n"
        "        stream = StreamGenerationTask.create_from_generation_task(tasks[0], 2)\n"
        "        yield from super().process([stream])\n"
        "        stream.cancel_flag = True\n"
        "        yield [stream]\n"
        "        yield from super().process(tasks)\n"
        "def make(worker):\n"
        "    return Dropping({'max_tokens': 9})\n"
    )
    rows, model = [{"question": "Q", "answer": 7}], write_thinking_model(tmp_path / "model")

    report = evaluate(rows, model, strategy=f"{tmp_path}/mine.py:make", sample_store=None)

    assert [sample.ended_in_thinking for sample in report.run.results[0].samples] == [False, True]
