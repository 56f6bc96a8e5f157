import json
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
from scaffold_cpu import LLM
from scaffold_cpu.cli import main
from scaffold_cpu.evaluation import read_run
from scaffold_cpu.scaffolding.methods.strategy import STRATEGY_NAMES
from support.checkpoints import scripted_weights, write_checkpoint
from support.processes import KILLED, OWN_CONSOLE, needs_links, not_on_windows, press_ctrl_c
from support.replying import write_replying_model
from support.vocabularies import byte_ids, byte_level

SUMS = [(f"What is {number} + 1?", number + 1) for number in range(4, 10)]
SHOTS = [
    ("Ann has 2 pens and buys 3. How many has she?", "She has 2 + 3 = 5 pens.\n#### 5"),
    ("Bo has 9 eggs and eats 1. How many are left?", "He has 9 - 1 = 8 eggs.\n#### 8"),
]
# A controller of a user's own. It samples twice with one task, and its questions can stall or fail.
OWN_CONTROLLER = """
import os, time
from scaffold_cpu.scaffolding import Controller

class Twice(Controller):
    def process(self, tasks):
        (task,) = tasks
        if os.environ.get("FAIL_AT", "nowhere") in task.input_str:
            raise KeyError("a bug")
        task.worker_tag, task.temperature = "any tag", 1.0
        while os.environ.get("STALL_AT", "nowhere") in task.input_str:
            time.sleep(0.01)
            yield []
        yield tasks
        first = task.output_str
        yield tasks
        task.output_str = first + "<then>" + task.output_str

def make(worker, sampling_params):
    return Twice()
"""


VARYING = ("elapsed", "discarded_tokens", "prefill_tokens", "cached_tokens", "trace")


def outcomes(path):
    """All that a results file says, except what depends on the clock."""
    results = sorted(read_run(path).results, key=lambda result: result.index)
    return [vars(result) | dict.fromkeys(VARYING) for result in results]


@pytest.fixture
def sums(write_problems):
    return write_problems(SUMS)


@pytest.fixture
def sevens(sums, sevens_dir):
    return [sums, "--model", sevens_dir, "--raw", "--prompt-template", "Q{question}:"]


@pytest.fixture
def tiny(sums, tiny_dir):
    # As words, its noise is not taken for formulas, which are slow to compare.
    return [sums, "--model", tiny_dir, "--max-tokens", 12, "--grader", "word"]


@pytest.fixture
def own(tiny, tmp_path):
    (tmp_path / "own.py").write_text(OWN_CONTROLLER)
    return [*tiny, "--strategy", f"{tmp_path / 'own.py'}:make"]


def test_the_report_has_accuracy_interval_tokens_and_time(evaluate, sevens):
    report = evaluate(*sevens)
    assert (report["problems"], report["correct"], report["accuracy"]) == (6, 1, 1 / 6)
    assert report["confidence_interval"] == pytest.approx([0.030, 0.564], abs=1e-3)
    # "7", and the two tokens of the stop string that a next question would begin with.
    assert (report["tokens"], report["truncated"]) == (6 * 3, 0)
    assert report["seconds"] > 0


@pytest.mark.parametrize("strategy", ["greedy", "early-vote", "beam"])
def test_a_sample_ends_with_its_marked_answer(evaluate, sums, write_problems, tmp_path, strategy):
    tokenizer = byte_level()
    mark = tokenizer["model"]["vocab"]["####"] = len(tokenizer["model"]["vocab"])
    endless = [*byte_ids(":"), mark, *byte_ids(" 7\nx9:")]
    weights = scripted_weights(endless)
    model = write_checkpoint(tmp_path / "model", weights=weights, tokenizer=tokenizer)

    report = evaluate(
        *(sums, "--model", model, "--raw", "--shots", write_problems(SHOTS, "shots.jsonl")),
        *("--strategy", strategy, "--output", tmp_path / "run"),
    )

    assert {outcome["text"].strip() for outcome in outcomes(tmp_path / "run")} == {"#### 7"}
    assert report["correct"] == 1
    # The engine ends the sample with the last of the line's four tokens.
    assert report["tokens_per_problem"] == 4 * report["settings"]["samples"]


def test_a_vote_is_charged_for_every_sample(sevens, capsys):
    assert main(["eval", *map(str, sevens), "--strategy", "vote", "--samples", "3"]) == 0
    assert "vote of 3 1/6 0.167 0.030 to 0.564 0 54" in " ".join(capsys.readouterr().out.split())


def test_the_real_model_follows_shots_that_are_computed_once(
    evaluate, write_problems, model_dir, tmp_path, monkeypatch
):
    stats, shutdown = [], LLM.shutdown
    monkeypatch.setattr(LLM, "shutdown", lambda llm: (stats.append(llm.stats()), shutdown(llm)))
    problems = [(f"Cy has {n} cups and buys 2. How many has he?", n + 2) for n in (3, 4, 5, 6)]
    output, shots = tmp_path / "run.jsonl", write_problems(SHOTS, "shots.jsonl")

    report = evaluate(
        *(write_problems(problems), "--model", model_dir, "--shots", shots),
        *("--max-tokens", 48, "--output", output),
    )

    results = read_run(output).results
    assert report["correct"] == sum(result.answer == result.expected for result in results) > 0
    for result in results:
        assert result.text.endswith(f"#### {result.answer}")
        assert not result.truncated
    assert stats[0].prefill_tokens < report["prompt_tokens"] / 2


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_results_depend_on_neither_concurrency_nor_resuming(evaluate, tiny, tmp_path, strategy):
    run = [*tiny, "--strategy", strategy, "--no-sample-store", "--output"]
    evaluate(*run, tmp_path / "together", "--limit", 3, "--concurrency", 3)
    evaluate(*run, tmp_path / "apart", "--limit", 1)
    evaluate(*run, tmp_path / "apart", "--limit", 3, "--concurrency", 1, "--max-batch-size", 2)
    assert outcomes(tmp_path / "together") == outcomes(tmp_path / "apart")
    assert len(outcomes(tmp_path / "apart")) == 3


def test_every_problem_seed_and_reuse_of_a_task_samples_afresh(evaluate, own, tmp_path):
    samples = []
    for seed in (0, 1):
        evaluate(*own, "--seed", seed, "--output", tmp_path / str(seed))
        for outcome in outcomes(tmp_path / str(seed)):
            samples += outcome["text"].split("<then>")
    assert len(set(samples)) == 2 * 2 * len(SUMS)


@pytest.mark.parametrize("how", [subprocess.Popen.kill, press_ctrl_c])
def test_a_killed_run_resumes_with_nothing_lost_or_repeated(
    evaluate, own, tmp_path, monkeypatch, how
):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    command = [sys.executable, "-m", "scaffold_cpu", "eval", *map(str, own), "--output", killed]
    with monkeypatch.context() as patch:
        patch.setenv("STALL_AT", SUMS[1][0])
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **OWN_CONSOLE)
    try:
        while not killed.exists() or killed.read_bytes().count(b"\n") < len(SUMS):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        how(process)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == (130 if how is press_ctrl_c else KILLED)
    before = killed.read_bytes()

    resumed = evaluate(*own, "--output", killed)

    (added,) = killed.read_bytes().removeprefix(before).splitlines()
    assert json.loads(added)["index"] == 1
    assert resumed["tokens"] == evaluate(*own, "--output", whole)["tokens"]
    assert outcomes(killed) == outcomes(whole)


def test_a_failed_problem_is_reported_and_tried_again(evaluate, own, tmp_path, monkeypatch):
    run = [*own, "--output", tmp_path / "run"]
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_AT", SUMS[2][0])
        assert "line 3: left out of the figures: KeyError: 'a bug'" in evaluate(*run, status=1)
    assert len(outcomes(tmp_path / "run")) == len(SUMS) - 1
    assert evaluate(*run)["problems"] == len(SUMS)


def test_resuming_refuses_other_settings_and_an_edited_controller(evaluate, own, tmp_path):
    run = [*own, "--limit", 1, "--output", tmp_path / "run"]
    evaluate(*run)
    assert "max_tokens was 12 and is now 5" in evaluate(*run, "--max-tokens", 5, status=1)
    (tmp_path / "own.py").write_text(OWN_CONTROLLER.replace("1.0", "0.5"))
    assert "strategy_source was" in evaluate(*run, status=1)


def test_a_run_that_could_not_start_does_not_claim_its_file(evaluate, sevens, tmp_path):
    run = [*sevens, "--strategy", "vote", "--output", tmp_path / "run"]
    error = evaluate(*run, "--top-p", 2, status=1)
    assert error.splitlines()[-1].startswith("scaffold-cpu: error: top_p")
    assert error.count("error") == 1
    assert evaluate(*run)["problems"] == len(SUMS)


def test_stored_runs_are_compared_and_drawn_without_a_model(
    evaluate, sevens, tmp_path, monkeypatch
):
    greedy, vote, chart = tmp_path / "greedy", tmp_path / "vote", tmp_path / "chart.svg"
    evaluate(*sevens, "--output", greedy)
    evaluate(*sevens, "--output", vote, "--strategy", "vote", "--limit", 4)
    monkeypatch.delattr(LLM, "__init__")

    runs = evaluate("--compare", greedy, vote, "--plot", chart)["runs"]

    figures = [(run["name"], run["problems"], run["tokens"]) for run in runs]
    assert figures == [("greedy", 4, 12), ("vote of 8", 4, 96)]
    assert all(text in chart.read_text() for text in (">greedy<", ">vote of 8<", "4 problems"))
    assert "Tokens computed per problem" in chart.read_text()
    assert len(evaluate(*sevens, "--output", greedy, "--compare", vote)["runs"]) == 2


def test_curves_and_verdicts_are_printed_and_drawn(evaluate, sevens, tmp_path, capsys):
    vote, greedy, chart = tmp_path / "vote", tmp_path / "greedy", tmp_path / "chart.svg"
    curve = evaluate(*sevens, "--strategy", "vote", "--samples", "1,2,8", "--output", vote)["curve"]
    figures = [
        (p["samples"], p["accuracy"], p["pass_at_k"], p["tokens_per_problem"]) for p in curve
    ]
    assert figures == [(count, 1 / 6, 1 / 6, 3 * count) for count in (1, 2, 8)]

    (pair,) = evaluate(*sevens, "--max-tokens", 1, "--output", greedy, "--compare", vote)["pairs"]
    expected = {"a": "vote of 8", "b": "greedy", "wins": 0, "losses": 0, "p_value": 1}
    assert pair.items() >= expected.items() and pair["differences"]["max_tokens"] == [512, 1]

    assert main(["eval", "--compare", str(vote), str(greedy), "--plot", str(chart)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "2 0.167 0.030 to 0.564 0.167 6.0" in printed
    assert "greedy: 6 of 6 samples hit the token limit" in printed
    assert "vote of 8 against greedy: wins 0, losses 0, p = 1: this could be chance" in printed
    assert "max_tokens differs: 512 against 1" in printed
    assert ">vote of 8: pass@k<" in chart.read_text() and "PolyCollection" in chart.read_text()


@not_on_windows("such names of files")
def test_a_files_name_stays_text_in_the_plot(evaluate, sevens, tmp_path):
    plain, odd, chart = tmp_path / "a", tmp_path / "\x1b[1m<b>$x$\udcff", tmp_path / "chart.svg"
    evaluate(*sevens, "--output", plain)
    evaluate(*sevens, "--output", odd, "--compare", plain, "--plot", chart)
    assert r"\x1b[1m<b>$x$\udcff" in "".join(ElementTree.parse(chart).getroot().itertext())


@needs_links
def test_a_plot_that_would_fail_or_overwrite_is_refused_first(evaluate, sevens, tmp_path):
    results, link, folder = tmp_path / "run.svg", tmp_path / "link.svg", tmp_path / "folder.svg"
    link.symlink_to(results)
    folder.mkdir()
    for plot, cause in ((results, "overwrite"), (link, "overwrite"), (folder, "is a folder")):
        error = evaluate(*sevens, "--output", results, "--plot", plot, status=1)
        assert f"{plot}: " in error and cause in error and not results.exists()
    evaluate(*sevens, "--output", results)
    assert "overwrite" in evaluate("--compare", results, "--plot", link, status=1)
    assert len(read_run(results).results) == len(SUMS)


def test_the_store_can_be_chosen_or_left_out(evaluate, sevens, tmp_path, capsys):
    chosen = [*sevens, "--sample-store", tmp_path / "store"]
    assert evaluate(*sevens)["replayed_tokens"] == evaluate(*chosen)["replayed_tokens"] == 0
    assert evaluate(*sevens, "--no-sample-store")["replayed_tokens"] == 0
    assert main(["eval", *map(str, chosen)]) == 0
    assert "18 tokens were replayed from the sample store, and 0 gen" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "give a FILE"),
        (["--compare", "a", "--limit", "3"], 2, "--limit needs a FILE"),
        (["absent.csv"], 1, "absent.csv: No such file"),
        (["problems.jsonl", "--plot", "chart.txt"], 1, "must end in .png"),
        (["problems.jsonl", "--output", "problems.jsonl"], 1, "not a results file"),
        (["problems.jsonl", "--strategy", "votes"], 1, "unknown strategy"),
        (["problems.jsonl", "--samples", "1,,4"], 2, "--samples: must be a whole number"),
        (["problems.jsonl", "--grader", "guess"], 1, "unknown grader"),
        (["problems.jsonl", "--answer-column", "gold"], 1, "gold"),
        (["problems.jsonl", "--sample-store", "a", "--no-sample-store"], 2, "not allowed with"),
        (["problems.jsonl", "--seed", str(2**64)], 1, "seed must be"),
    ],
)
def test_mistakes_get_one_line_before_a_model_loads(
    evaluate, sums, monkeypatch, arguments, status, message
):
    monkeypatch.chdir(sums.parent)
    monkeypatch.delattr(LLM, "__init__")
    error = evaluate(*arguments, status=status)
    assert message in error and error.count("\n") == 1


def test_only_a_plot_needs_the_extra(evaluate, sevens, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert evaluate(*sevens)["correct"] == 1
    assert 'pip install ".[eval]"' in evaluate(*sevens, "--plot", tmp_path / "a.png", status=1)


def test_a_grade_reads_an_unmarked_reply_as_its_vote_does(evaluate, write_problems, tmp_path):
    model = write_replying_model(tmp_path / "model", ["There are 84 eggs", " in 7 boxes."])
    problems = write_problems([("A box holds 12 eggs. How many are in 7 boxes?", 84)])
    output = tmp_path / "vote.jsonl"
    run = ("--strategy", "vote", "--samples", 2, "--temperature", 0.1, "--output", output)

    assert evaluate(problems, "--model", model, *run)["correct"] == 1
    assert json.loads(output.read_text().splitlines()[1])["metadata"]["answer"] == "84"


def test_resuming_without_a_model_goes_on_with_that_of_the_file(
    evaluate, write_problems, sevens_dir, tmp_path
):
    problems = write_problems([("a", 7), ("b", 7)])
    run = (problems, "--raw", "--output", tmp_path / "run.jsonl")
    evaluate(*run, "--model", sevens_dir, "--limit", 1)

    report = evaluate(*run)

    assert (report["correct"], report["settings"]["model"]) == (2, str(sevens_dir))


def test_a_chat_task_ends_with_its_marked_answer_too(evaluate, write_problems, tmp_path):
    model = write_replying_model(tmp_path / "model", ["#### 7", "\nAnd then 9"])
    (tmp_path / "mine.py").write_text(
        "from scaffold_cpu.scaffolding import NativeChatController\n"
        "def make(worker): return NativeChatController()"
    )
    run = ("--strategy", f"{tmp_path}/mine.py:make", "--prompt-template", "{question} ####")

    evaluate(write_problems([("a", 7)]), "--model", model, *run, "--output", tmp_path / "run")

    assert [outcome["text"] for outcome in outcomes(tmp_path / "run")] == ["#### 7"]
