"""What users stored with release ad84c09 opens, whole."""

import dataclasses
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from scaffold_cpu import GuidedDecodingParams, Logprob, SamplingParams
from scaffold_cpu.cli import main
from scaffold_cpu.evaluation import read_run
from scaffold_cpu.scaffolding import CpuWorker
from support.waiting import run_python

STORED = Path(__file__).parent / "ad84c09"
RUN = ("--strategy", "vote", "--samples", "1,3", "--max-tokens", "60")


def test_parameters_and_results_keep_their_values(records):
    output = records["result"].result().outputs[0]

    assert records["params"].guided_decoding == GuidedDecodingParams(choice=["Paris", "Lima"])
    assert (records["params"].max_tokens, records["params"].logprobs) == (6, 2)
    assert (output.text, output.token_ids) == ("Paris", [38634])
    assert output.logprobs[0][38634] == Logprob(-10.203532218933105, 1513)


def test_a_step_and_a_task_have_every_field(records):
    step, task = dataclasses.asdict(records["steps"][0]), dataclasses.asdict(records["task"])

    assert (step["token_id"], step["text"], step["finish_reason"]) == (198, "\n", "length")
    assert (task["output_str"], task["output_tokens"]) == (", and I'm", [28, 284, 339, 5248])
    assert records["task"].create_scaffolding_output().reply == ", and I'm"


def test_a_vote_keeps_its_trace_and_its_collections(records):
    vote, task = records["vote"].result(), records["deepconf_task"]

    assert vote.trace.to_dict()["metadata"]["samples"] == 2
    assert vote.task_collections["count"].generation_token_count == vote.generated_tokens > 0
    assert "<iframe" in vote._repr_html_()
    assert (task.seed, len(task.logprobs)) == (5, 3)
    with pytest.raises(ValueError, match="the prompt is empty"):
        records["failed"].result()


def test_calls_errors_and_reports_open(records):
    chat, report = records["chat_task"], records["report"]

    assert chat.messages[-1].tool_calls[0].function.name == "now"
    assert chat.customized_result_fields == {"answer": "now({})"}
    assert list(map(str, records["errors"])) == ["late", "task", "gone"]
    assert records["tokenizer"].encode("Paris") == [38634]
    assert dataclasses.asdict(records["info"])["vocab_size"] == 49152
    assert (report.to_dict()["problems"], report.failures[0].problem.question) == (1, "Q?")
    assert records["comparison"].to_dict()["pairs"][0]["p_value"] == 1


def test_half_finished_results_resume_and_lose_nothing(tmp_path, model_id, capsys, caplog):
    path = Path(shutil.copy(STORED / "results-v2.jsonl", tmp_path))
    before = path.read_text().splitlines()
    command = ["eval", str(STORED.with_name("problems.jsonl")), "--model", model_id, *RUN]

    assert main([*command, "--output", str(path)]) == 0

    assert "resuming: 4 done, 2 to go" in capsys.readouterr().err
    assert "begun on another engine (arithmetic was '1'" in caplog.text
    header, *after = path.read_text().splitlines()
    assert after[:4] == before[1:]
    # The header gains what that release did not record.
    old, new = json.loads(before[0]), json.loads(header)
    assert old.pop("engine").items() < new["engine"].items()
    assert new["settings"].pop("kv_cache_bits") is None and old.items() < new.items()
    assert [len(result.samples) for result in read_run(path).results] == [3] * 6
    assert main(["eval", "--json", "--compare", str(path), str(STORED / "results-v2.jsonl")]) == 0
    (pair,) = json.loads(capsys.readouterr().out)["pairs"]
    assert (pair["wins"], pair["losses"], pair["differences"]) == (0, 0, {})


def test_results_make_a_page(tmp_path):
    page = tmp_path / "page.html"

    assert main(["view", str(STORED / "results-v2.jsonl"), "--output", str(page)]) == 0

    assert page.read_text().lower().startswith("<!doctype html")


def rows_of(store):
    with closing(sqlite3.connect(store)) as database:
        return set(database.execute("SELECT key, record FROM samples"))


def test_the_store_takes_new_samples_and_keeps_the_old_ones(tmp_path, load, tiny_dir, caplog):
    store = shutil.copy(STORED / "samples.sqlite", tmp_path)
    old, params = rows_of(store), SamplingParams(max_tokens=4, ignore_eos=True)

    for replayed in (0, 4):
        with load(tiny_dir, sample_store=store) as llm:
            llm.generate([5, 6], params)
            assert llm.stats().replayed_tokens == replayed

    assert caplog.text.count(f"its {len(old)} samples are of another release") == 1
    assert old and old < rows_of(store)


def test_a_task_still_leaves_its_defaults_to_the_worker(records, tiny_llm):
    worker = CpuWorker(tiny_llm, sampling_params={"frequency_penalty": 0.5, "stop": ["x"]})

    params = worker.convert_task_params(records["task"])

    assert (params.frequency_penalty, params.stop) == (0.5, ["x"])


def test_the_pickles_open_in_a_process_that_has_imported_nothing():
    files = STORED.parent.glob("*/*.pickle")
    program = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))))"

    assert all(int(run_python(program, file).stdout) for file in files)
