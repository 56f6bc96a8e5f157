"""Code with its tests, scorers of the user's own, and probes."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scaffold_cpu.cli import main
from scaffold_cpu.evaluation import evaluate, fit
from scaffold_cpu.evaluation.fitting import Fit, Pool, cross_validated, logistic_weights
from scaffold_cpu.scaffolding import (
    BestOfNController,
    CpuWorker,
    ExamplesController,
    NativeGenerationController,
    ProbeController,
    ScaffoldingLlm,
    Strategy,
)
from scaffolding.scripted import ScriptedWorker, answer
from support.replying import write_replying_model

HUMAN_EVAL = {
    "task_id": "Mine/0",
    "prompt": 'def double(x):\n    """\n    >>> double(2)\n    4\n    """\n',
    "entry_point": "double",
    "canonical_solution": "    return x + x  # SECRET\n",
    "test": "def check(f):\n    assert f(2) == 4\n    assert f(7771) == 15542\n",
}
MBPP = {
    "task_id": 1,
    "text": "Write a function to double a number.",
    "code": "def double(x): return x + x  # SECRET",
    "test_setup_code": "import math",
    "test_list": ["assert math.isclose(double(2), 4)", "assert double(7771) == 15542"],
}
SPY = """
import gc
from scaffold_cpu.scaffolding import BestOfNController, NativeGenerationController

class Spy(BestOfNController):
    def process(self, tasks, **kwargs):
        print(tasks, tasks[0].conversation, kwargs, gc.get_referents(vars(tasks[0])))
        yield from super().process(tasks, **kwargs)

def make(worker, scorer, extract_answer):
    print(extract_answer)
    return Spy(NativeGenerationController(), scorer, 1)

def score(row, text):
    print("ROW", row)
    return len(text)
"""


def writing(body, folder):
    return write_replying_model(folder, [f"```python\ndef double(x):\n    {body}\n```"])


@pytest.mark.parametrize("row", [HUMAN_EVAL, MBPP])
@pytest.mark.parametrize(
    ("body", "verdict", "failure"),
    [
        ("return 2 * x", "passed", None),
        ("return x * x", "failed", "(7771) == 15542\nAssertionError: assert 60388441 == 15542"),
        ("yield x", "unsupported", "yield"),
    ],
)
def test_published_sets_are_graded_by_all_their_tests(row, body, verdict, failure, tmp_path):
    report = evaluate([row], writing(body, tmp_path))

    (result,) = report.run.results
    assert (result.answer, result.correct) == (verdict, failure is None)
    assert failure is result.samples[0].failure is None or failure in result.samples[0].failure
    assert report.summary.unsupported == (verdict == "unsupported") and not report.failures


@pytest.mark.parametrize(
    "tests",
    [
        "assert double(2) == 4\nassert double(3) == 6",
        ["double(2) == 4", "double(3) == 6"],
        "def test_it():\n    assert double(3) == 6",
        "def check(f):\n    assert f(3) == 6",
    ],
)
def test_grader_code_runs_tests_in_any_form(tests, tmp_path):
    rows = [{"question": "def double(x):", "tests": tests}]

    for body, correct in [("return 2 * x", 1), ("return x * x", 0)]:
        model = writing(body, tmp_path / str(correct))
        assert evaluate(rows, model, grader="code").summary.correct == correct


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ([{"input": "1", "output": "2"}], "assert nothing"),
        ("def double(x): return 2 * x", "assert nothing"),
        ("it doubles", "is not Python"),
        ("def verify():\n    assert double(1) == 3", "check nothing"),
    ],
)
def test_tests_that_check_nothing_are_refused(tests, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        evaluate([{"question": "?", "tests": tests}], writing("return 1", tmp_path), grader="code")


@pytest.mark.parametrize(
    "row",
    [
        HUMAN_EVAL,
        MBPP,
        MBPP | {"test_list": "\n".join(MBPP["test_list"])},
        {"question": "2?", "answer": 7771, "why": "SECRET"},
    ],
)
def test_no_controller_or_scorer_sees_the_reference_or_a_grading_test(row, tmp_path, capsys):
    (spy := tmp_path / "spy.py").write_text(SPY)
    model, options = writing("return 4", tmp_path / "model"), {"scorer": f"{spy}:score"}

    report = evaluate([row], model, strategy=f"{spy}:make", options=options)

    seen = capsys.readouterr().out
    assert "ROW {'question'" in seen and "GenerationTask" in seen
    assert "7771" not in seen and "SECRET" not in seen
    assert report.run.results[0].samples[0].score == len(report.run.results[0].text)
    assert report.run.settings["scorer_source"]


def test_of_the_programs_that_pass_the_largest_group_wins():
    bodies = ["return 5", "return x * x", "import heapq", "return x + x", "return 2 * x"]
    worker = ScriptedWorker(f"    {body}" for body in bodies)
    controller = BestOfNController(NativeGenerationController(), ExamplesController(), 5)

    result = answer(controller, worker, HUMAN_EVAL["prompt"])

    assert result.metadata["scores"] == pytest.approx([0, 1.2, 0, 1.4, 1.4])
    assert result.outputs[0].text == "    return x + x"
    first = result.trace.to_dict()["notes"][0]
    assert first["task"] == 0 and "assert double(2) == 4" in first["text"]


@pytest.mark.parametrize(("body", "passed"), [("return 2 * x", 1), ("return 3", 0)])
def test_ask_prints_code_and_says_whether_it_passes(body, passed, tmp_path, capsys):
    command = ["ask", "--model", str(writing(body, tmp_path)), "--option", "scorer=tests"]

    assert main([*command, "def double(x):\n\ndouble(2) should return 4"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"def double(x):\n    {body}\n\nIt passes {passed} of the")
    assert main([*command, "Write a function that doubles."]) == 1
    assert "shows no tests" in capsys.readouterr().err


def pools(count, signal):
    """Right samples agree and wrong ones come in pairs. A problem's offset dwarfs the signal."""
    rng = np.random.default_rng(0)
    for problem in range(count):
        correct = rng.permutation(8) < rng.integers(1, 4)
        features = rng.normal(size=(8, 40)) + 30 * rng.normal(size=40)
        features[:, :4] += signal * correct[:, None]
        groups = [9 if right else at // 2 for at, right in enumerate(correct)]
        yield Pool(str(problem), correct, groups, features.astype(np.float32))


@pytest.mark.parametrize(
    ("count", "signal", "verdict"),
    [(200, 1, "helps"), (200, 0, "does not help"), (12, 1, "too few problems")],
)
def test_fit_says_what_held_out_problems_show(count, signal, verdict):
    *_, figures = cross_validated(list(pools(count, signal)))

    fitted = Fit(probe=None, **figures)
    assert fitted.verdict == verdict
    assert fitted.auc > 0.8 if signal else fitted.auc_interval[0] < 0.5 < fitted.auc_interval[1]


def test_a_problem_that_several_runs_hold_stays_in_one_fold_and_counts_once():
    once = list(pools(60, 0))

    *_, figures = cross_validated(once * 4)

    assert figures["problems"] == 60 and figures["auc_interval"][0] < 0.5


def test_the_weights_minimise_the_penalised_loss():
    rng = np.random.default_rng(0)
    half = rng.normal(size=(200, 30)) @ rng.normal(size=(30, 30))
    labels = half[:, 0] + rng.normal(size=200) > 0
    # With every point's mirror image, the best intercept is 0.
    x, labels = np.vstack([half, -half]), np.r_[labels, ~labels]

    weights = logistic_weights(x, labels, 0.01)

    errors, scale = 1 / (1 + np.exp(-x @ weights)) - labels, x.std(axis=0)
    np.testing.assert_allclose(weights * scale, -0.01 * (x / scale).T @ errors, atol=2e-3)


def test_a_fitted_probe_scores_in_any_method_and_only_for_its_model(
    model_dir, tiny_dir, tmp_path, capsys
):
    rows = [{"question": f"Say a number above {number}."} for number in range(8)]
    results, probe = tmp_path / "vote.jsonl", tmp_path / "probe"
    settings = {"samples": 4, "sampling_params": {"max_tokens": 6, "temperature": 1.0}}
    settings["grader"] = lambda row, text: len(text) % 2 == 0
    vote = evaluate(rows, model_dir, strategy="vote", output=results, **settings)

    assert main(["fit", str(results), "--output", str(results)]) == 1
    assert main(["fit", str(results), "--output", str(probe), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["verdict"] == "too few problems" and 0 <= printed["auc"] <= 1
    assert printed["vote_accuracy"] == vote.summary.accuracy
    best = evaluate(rows, model_dir, strategy="best-of-n", reward_model=probe, **settings)
    assert best.generated_tokens == 0 and best.summary.correct > vote.summary.correct
    with pytest.raises(ValueError, match="was fitted for .* weights differ"):
        evaluate(rows, tiny_dir, strategy="best-of-n", reward_model=probe, **settings)
    with pytest.raises(ValueError, match="not a probe"):
        Strategy("beam", reward_model=results)
    with pytest.raises(ValueError, match="too few problems to fit a probe"):
        fit(replace(vote.run, results=vote.run.results[:3]))

    with CpuWorker(model_dir) as worker:
        sampling = {"max_tokens": 6, "seed": 0, "temperature": 1.0}

        def scores(controller, workers):
            with ScaffoldingLlm(controller, workers) as llm:
                return llm.generate("One, two").metadata["scores"]

        def by(name):
            strategy = Strategy(name, samples=2, sampling_params=sampling, reward_model=probe)
            return strategy.build(worker)

        controller, workers = by("best-of-n")
        at_no_cost = scores(controller, workers)
        # Now the samples come without their states, which are computed as a prompt's.
        for name in ProbeController(probe, worker).sampling_params:
            del controller.generation_controller.sampling_params[name]
        assert scores(controller, workers) == at_no_cost
        assert np.isfinite(scores(*by("beam"))).all()
