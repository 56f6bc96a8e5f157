"""Seeds and sweeps, and the tables and exports that are made of their folders."""

import csv
import json
import shutil
import subprocess
from dataclasses import replace

import pyarrow.parquet
import pytest
from scaffold_cpu.cli import main
from scaffold_cpu.evaluation import Result, Run, Sample, compare, export, sweeps, write_table
from scaffold_cpu.evaluation.figures import wilson_interval

AWKWARD = r"[50%] a_b & \input{x} $^~#|<"


def run_of(verdicts, seed=0, text="text", **settings):
    def result(index, correct):
        sample = Sample(
            branch=[], text=text, answer="-5", correct=correct, tokens=3, truncated=False
        )
        return Result(
            *(index, str(index), "1", "-5", correct, False, 3, 0, 1, 0.0, text),
            samples=[sample],
            released_fingerprint=str(index),
        )

    results = [result(index, bool(each)) for index, each in enumerate(verdicts)]
    return Run({"strategy": "greedy", "seed": seed, **settings}, results)


@pytest.fixture
def sweep(tiny_dir, write_problems, tmp_path):
    problems = write_problems([("a", "1"), ("b", "2")])
    fixed = ["--model", tiny_dir, "--raw", "--strategy", "adaptive-vote", "--samples", 2]
    return [problems, *fixed, "--max-tokens", 3, "--output", tmp_path / "runs"]


def test_every_combination_runs_once_and_each_model_loads_once(
    sweep, evaluate, tmp_path, monkeypatch
):
    loads, load = [], sweeps.LLM
    monkeypatch.setattr(sweeps, "LLM", lambda options: loads.append(options) or load(options))
    sweep += ["--seed", "0,1", "--sweep", "confidence=0.6,0.9", "--sweep", "quantization=q8,q4"]

    printed = evaluate(*sweep, "--table", tmp_path / "table.csv")

    assert [each.quantization for each in loads] == ["q8", "q4"]
    assert (
        len(printed["runs"]) == 8 and printed["replayed_tokens"] == printed["generated_tokens"] > 0
    )
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [(row["quantization"], row["confidence"], row["seeds"]) for row in rows] == [
        (kind, confidence, "2") for kind in ("q8", "q4") for confidence in ("0.6", "0.9")
    ]
    # As a kill would leave it: one file cut short, and the next not begun.
    cut, empty = sorted((tmp_path / "runs").glob("*.jsonl"))[:2]
    cut.write_bytes(cut.read_bytes()[:-20])
    empty.write_bytes(b"")
    assert len(evaluate("--compare", tmp_path / "runs")["runs"]) == 7
    again = evaluate(*sweep)
    assert len(loads) == 3 and again["generated_tokens"] == 0
    assert [row["curve"][0]["tokens_per_problem"] for row in again["table"]] == [6] * 4


@pytest.mark.parametrize(
    ("more", "status", "cause"),
    [
        (["--sweep", "temperature=0.5,-1"], 1, "temperature must be"),
        (["--sweep", "quantization=q8,q7"], 1, "q7"),
        (["--sweep", "confidence=0.5,2"], 1, "confidence"),
        (["--sweep", "nothing=1,2"], 1, "no option 'nothing'"),
        (["--sweep", "top-k=1,x"], 2, "--top-k"),
        (["--sweep", "max-tokens=1,2"], 2, "both given and swept"),
        (["--seed", "1,1"], 1, "different values"),
        (["--seed", "0,1", "--table", "table.xls"], 1, "must end in"),
    ],
)
def test_every_setting_is_checked_before_the_first_run(
    sweep, evaluate, tmp_path, more, status, cause
):
    assert cause in evaluate(*sweep, *more, status=status)
    assert not (tmp_path / "runs").exists()


def test_seeds_narrow_the_interval_only_as_far_as_they_disagree():
    def interval(*seeds):
        (row,) = compare(run_of(each, seed) for seed, each in enumerate(seeds)).table
        return row.curve[0].confidence_interval

    assert interval(*[[1, 0] * 20] * 3) == pytest.approx(wilson_interval(20, 40))
    assert interval([1, 0] * 20, [0, 1] * 20) == pytest.approx(wilson_interval(40, 80))
    assert interval([1, 1, 0, 0] * 10, [1, 0, 1, 0] * 10, [1, 1, 0, 0] * 10) == pytest.approx(
        wilson_interval(36, 72)
    )


def test_only_different_seeds_of_one_model_are_pooled():
    here, there = (replace(run_of([1, 0]), engine={"server": name}) for name in "ab")

    table = compare(
        [here, here, there, replace(there, settings=there.settings | {"seed": 1})]
    ).table

    assert [(row.name, row.seeds) for row in table] == [
        ("greedy, server=a", [0]),
        ("greedy, server=b", [0, 1]),
    ]


def test_greedy_can_be_swept_beside_a_method_that_samples(tiny_dir, write_problems, evaluate):
    fixed = ["--model", tiny_dir, "--raw", "--max-tokens", 2, "--samples", 3, "--temperature", 1]

    printed = evaluate(write_problems([("a", "1")]), *fixed, "--sweep", "strategy=greedy,vote")

    assert [run["total_samples"] for run in printed["runs"]] == [1, 3]


def test_a_users_names_stay_text_in_a_table(tmp_path):
    comparison = compare([run_of([1, 0], system=AWKWARD), run_of([1, 1], system="=1+1")])

    for suffix in ("tex", "md", "csv"):
        write_table(comparison, tmp_path / f"table.{suffix}")

    latex = r"{[}50\%] a\_b \& \textbackslash{}input\{x\} \$\textasciicircum{}\textasciitilde{}\#"
    assert latex in (tmp_path / "table.tex").read_text()
    assert r"| \[50%] a_b \& \\input{x} \$^\~#\|\< |" in (tmp_path / "table.md").read_text()
    assert ",'=1+1," in (tmp_path / "table.csv").read_text()


@pytest.mark.heavy
def test_the_latex_compiles(tmp_path):
    assert shutil.which("pdflatex"), "install the Debian package texlive-latex-base"
    write_table(compare([run_of([1], strategy=AWKWARD), run_of([0])]), tmp_path / "table.tex")
    paper = r"\documentclass{article}\begin{document}\input{table}\end{document}"

    subprocess.run(["pdflatex", "-halt-on-error", paper], cwd=tmp_path, check=True)


@pytest.mark.parametrize("text", ["=1+1", "\n@x", "-2+3", 'café, "b"\r\nc'])
def test_an_export_keeps_each_text_and_no_spreadsheet_runs_one(text, tmp_path):
    runs = [run_of([1, 0], seed, text) for seed in (0, 1)]

    for suffix in ("jsonl", "parquet", "csv"):
        assert export(runs, tmp_path / f"all.{suffix}") == 4

    rows = list(map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines()))
    assert rows == pyarrow.parquet.read_table(tmp_path / "all.parquet").to_pylist()
    assert [(r["seed"], r["problem"], r["verdict"], r["text"]) for r in rows] == [
        (seed, problem, not problem, text) for seed in (0, 1) for problem in (0, 1)
    ]
    with (tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        first = next(csv.DictReader(file))
    assert (first["text"], first["answer"]) == (text if "café" in text else f"'{text}", "-5")


def test_an_export_overwrites_only_an_export(sweep, evaluate, tmp_path, capsys):
    evaluate(*sweep, "--seed", "0,1")
    folder = tmp_path / "runs"

    for precious in (folder / "seed=0.jsonl", sweep[0]):
        assert main(["export", str(folder), "--output", str(precious)]) == 1
    for name in ["all.jsonl", "all.csv", "all.parquet"] * 2:
        assert main(["export", str(folder), "--output", str(folder / name)]) == 0
    assert capsys.readouterr().out.count("Wrote 8 samples") == 6
