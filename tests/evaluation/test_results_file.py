import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from scaffold_cpu.evaluation import Result, Run, Sample, read_run
from scaffold_cpu.evaluation.problems import Problem
from scaffold_cpu.evaluation.results_file import ResultsFile
from scaffold_cpu.evaluation.resuming import _check_same_run
from scaffold_cpu.records import FileError
from support.processes import needs_links

SETTINGS = {"strategy": "vote", "seed": 0}
PROBLEMS = [Problem(f"Q{number}", "1", "1", number) for number in range(2)]
SAMPLE = Sample(
    branch=[0], text="1", answer="1", correct=True, tokens=5, thinking=0, truncated=False, group=0
)
RESULTS = [
    Result(
        *(index, problem.fingerprint, "1", "1", True, False, 5, 0, 9, 1.0, "é\u2028\n1"),
        question=problem.question,
        thinking=0,
        samples=[SAMPLE],
        graded_with="0",
    )
    for index, problem in enumerate(PROBLEMS)
]


def finish(path, settings=SETTINGS, problems=PROBLEMS, counts=()):
    """Append what is missing, and give the number of results that were there."""
    run = Run(settings, [], counts=list(counts))
    with closing(ResultsFile(path)) as file:
        if file.stored:
            _check_same_run(path, file.stored.run, run, problems)
        done = len(file.stored.run.results) if file.stored else 0
        for result in RESULTS[done:]:
            file.append(run, result)
        if done == len(RESULTS):
            file.describe(run)
        return done


@pytest.fixture
def path(tmp_path):
    finish(tmp_path / "run.jsonl")
    return tmp_path / "run.jsonl"


def test_a_file_cut_at_any_byte_resumes_with_nothing_lost_or_repeated(path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    whole = path.read_bytes()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        assert finish(path) == whole[:length].count(b'"graded_with": "0", "failure": null}')
        assert path.read_bytes() == whole
    assert read_run(path).results == RESULTS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": SETTINGS | {"seed": 1}}, "seed was 0 and is now 1"),
        ({"settings": SETTINGS | {"top_k": 5}}, "top_k was None and is now 5"),
        ({"problems": [PROBLEMS[0], replace(PROBLEMS[1], answer="2")]}, "number 2 differs"),
        ({"problems": PROBLEMS[:1]}, "other problems"),
    ],
)
def test_a_file_of_another_run_is_refused_and_left_alone(path, change, message):
    path.write_bytes(before := path.read_bytes() + b'{"index"')
    with pytest.raises(FileError, match=message):
        finish(path, **change)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version": 2', b'"version": 3', "format version is 3"),
        (b'"format"', b'"question"', "line 1: not a results file"),
        (b'"correct": true', b'"correct": "yes"', "line 2: not a result"),
        (b'"branch": [0]', b'"branch": 0', "line 2: not a result"),
        (b'"counts": []', b'"counts": ["many"]', "line 1: not a results file"),
        (b'"index": 1', b'"index": 0', "line 3: a second result"),
    ],
)
def test_a_foreign_or_damaged_file_is_refused_and_left_alone(path, old, new, message):
    path.write_bytes(before := path.read_bytes().replace(old, new))
    with pytest.raises(FileError, match=message):
        finish(path)
    assert path.read_bytes() == before


def test_two_runs_cannot_write_to_one_file(path):
    with closing(ResultsFile(path)), pytest.raises(FileError, match="another"):
        finish(path)


def test_a_killed_run_does_not_leave_the_file_locked(tmp_path):
    path = tmp_path / "run.jsonl"
    hold = (
        "import pathlib, sys; from scaffold_cpu.evaluation.results_file import ResultsFile;"
        "file = ResultsFile(pathlib.Path(sys.argv[1])); print(flush=True); input()"
    )
    command = [sys.executable, "-c", hold, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(FileError, match="another"):
            finish(path)
        holder.kill()
    assert finish(path) == 0
    assert list(tmp_path.glob("[!.]*")) == [path]


@needs_links
def test_a_new_header_goes_through_a_link_and_keeps_the_files_mode(path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    finish(link, counts=[1, 2])
    assert (read_run(path).counts, read_run(path).results) == ([1, 2], RESULTS)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("is_new", [True, False])
def test_a_failed_write_names_the_file_and_loses_nothing(path, monkeypatch, is_new):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    target = path.with_name("new.jsonl") if is_new else path
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(FileError, match=f"{target.name}: No space left"):
        finish(target, counts=[1, 2])
    assert path.read_bytes() == before and not list(path.parent.glob(".*.new"))
