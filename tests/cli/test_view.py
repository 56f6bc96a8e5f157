import base64
import json
import re
import shutil
import zlib
from pathlib import Path

import pytest
from scaffold_cpu.cli import main
from scaffold_cpu.evaluation import evaluate
from support.processes import needs_links
from view.test_page import unpacked

RELEASED = Path(__file__).parents[1] / "release" / "01a0aad"


@pytest.fixture
def old(tmp_path):
    return shutil.copy(RELEASED / "results-v1.jsonl", tmp_path / "old.jsonl")


def evaluated(model, problems, output):
    options = ["--strategy", "vote", "--samples", "1,2", "--max-tokens", "6", "--no-sample-store"]
    command = ["eval", str(problems), "--model", str(model), "--raw", "--output", str(output)]
    assert main([*command, *options]) == 0
    return output


def view(*results, output):
    return main(["view", *map(str, results), "--output", str(output)])


def test_a_new_run_is_shown_beside_one_of_version_1(tiny_dir, old, tmp_path):
    new = evaluated(tiny_dir, RELEASED.with_name("problems.jsonl"), tmp_path / "new.jsonl")
    page = tmp_path / "page.html"

    assert view(old, new, output=page) == 0
    html = page.read_text("utf-8")
    overview = unpacked(html, "overview-data")
    assert [[point["samples"] for point in run["curve"]] for run in overview["runs"]] == [
        [3],
        [1, 2],
    ]
    assert len(overview["pairs"]) == 1 and len(overview["problems"]) == 6
    assert overview["problems"][1]["question"] == "What is 15 minus 6?"
    before, after = unpacked(html, "problem-data-1")
    assert before["text"].startswith("15 minus 6 equals 11.") and "trace" not in before
    assert ["sample" in task for task in after["trace"]["tasks"]] == [True, True]


def test_runs_with_nothing_in_common_are_shown_apart(tiny_dir, old, tmp_path):
    problems = tmp_path / "problems.jsonl"
    problems.write_text(json.dumps({"question": "Another?", "answer": 1}))
    new = evaluated(tiny_dir, problems, tmp_path / "new.jsonl")

    with pytest.warns(UserWarning, match="no finished problem in common"):
        assert view(old, new, output=tmp_path / "page.html") == 0
    overview = unpacked((tmp_path / "page.html").read_text("utf-8"), "overview-data")
    assert [run["summary"]["problems"] for run in overview["runs"]] == [4, 1]
    assert overview["pairs"] == []


@pytest.mark.parametrize("how", ["itself", pytest.param("link", marks=needs_links), "another"])
def test_a_results_file_is_never_overwritten(old, tmp_path, capsys, how):
    output = old if how == "itself" else tmp_path / "page.html"
    if how == "link":
        output.symlink_to(old)
    elif how == "another":
        shutil.copy(old, output)

    assert view(old, output=output) == 1
    assert "will not be overwritten" in capsys.readouterr().err
    assert output.read_bytes() == (RELEASED / "results-v1.jsonl").read_bytes()


def test_a_file_that_cannot_be_shown_is_named_and_no_page_is_left(old, tmp_path, capsys):
    old.write_text(old.read_text().splitlines(keepends=True)[0])
    for path, cause in (
        (old, "no results yet"),
        (tmp_path / "missing.jsonl", "No such file"),
        (RELEASED.with_name("problems.jsonl"), "not a results file"),
    ):
        assert view(path, output=tmp_path / "page.html") == 1
        error = capsys.readouterr().err
        assert str(path) in error and cause in error
    assert list(tmp_path.iterdir()) == [old]


def test_a_page_names_no_folder(tiny_dir, tmp_path):
    options = {"sampling_params": {"max_tokens": 1}, "output": tmp_path / "run"}
    evaluate([{"question": "Q", "answer": 1}], tiny_dir, **options)

    assert main(["view", str(tmp_path / "run"), "--output", str(tmp_path / "page.html")]) == 0

    packed = re.findall(r"[A-Za-z0-9+/]{80,}={0,2}", (tmp_path / "page.html").read_text())
    text = "".join(zlib.decompress(base64.b64decode(each)).decode() for each in packed)
    assert tiny_dir.name in text and str(tiny_dir.parent) not in text
