"""What users stored with release 01a0aad opens, whole."""

import copy
import dataclasses
import json
import shutil
from pathlib import Path

from scaffold_cpu import GuidedDecodingParams, Logprob, SamplingParams
from scaffold_cpu.cli import main
from scaffold_cpu.scaffolding import (
    ChatTask,
    ExecutionScope,
    GenerationTask,
    NativeGenerationController,
    StreamGenerationTask,
    UserMessage,
)

STORED = Path(__file__).parent / "01a0aad"
RUN = ("--strategy", "vote", "--samples", "3", "--max-tokens", "60")


def test_parameters_are_equal_to_new_ones_and_can_be_submitted(records, llm):
    guide = GuidedDecodingParams(choice=["Paris", "Lima"])
    params = records["params"]

    assert params == SamplingParams(
        max_tokens=6, seed=3, temperature=0.5, guided_decoding=guide, logprobs=1
    )
    assert llm.generate("A city:", dataclasses.replace(params)).outputs[0].text in guide.choice
    assert (records["upstream_params"].top_k, records["upstream_params"].max_tokens) == (3, 32)


def test_results_keep_their_text_scores_and_calls(records):
    result, chat = records["result"].result(), records["chat_result"].outputs[0]

    assert result.finished and result.cached_tokens == 0
    assert (result.outputs[0].text, result.outputs[0].token_ids) == ("Paris", [38634])
    assert result.outputs[0].logprobs[0][38634] == Logprob(-10.217127799987793, 1558)
    assert chat.to_message()["tool_calls"] == [
        {"id": "bDJZlYdoq", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    ]


def test_a_step_has_every_field(records):
    step = dataclasses.asdict(records["step"])

    assert (step["token_id"], step["text"], step["finish_reason"]) == (376, "us", "length")


def test_tasks_are_equal_to_new_ones(records):
    tag = NativeGenerationController.WorkerTag.GENERATION

    assert records["task"] == GenerationTask(input_str="Hi", max_tokens=5, output_str="Hello")
    assert copy.deepcopy(records["chat_task"]) == ChatTask(messages=[UserMessage("Hi")])
    assert records["stream_task"] == StreamGenerationTask(worker_tag=tag, input_str="Hi")
    assert records["scope"] == ExecutionScope("r", (1,))


def test_a_vote_a_tokenizer_and_the_engines_figures_open(records, llm):
    vote, chat = records["vote"].result(), [{"role": "user", "content": "Hi"}]

    assert (vote.metadata["samples"], vote.generated_tokens) == (2, 8)
    assert records["tokenizer"].apply_chat_template(chat) == llm.tokenizer.apply_chat_template(chat)
    assert dataclasses.asdict(records["stats"])["generated_tokens"] == 8
    assert dataclasses.asdict(records["info"])["vocab_size"] == 49152


def test_half_finished_results_compare(capsys):
    assert main(["eval", "--json", "--compare", str(STORED / "results-v1.jsonl")]) == 0

    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert (run["name"], run["problems"], run["correct"]) == ("vote of 3", 4, 0)


def test_half_finished_results_resume_and_lose_nothing(tmp_path, model_id, capsys):
    path = Path(shutil.copy(STORED / "results-v1.jsonl", tmp_path))
    before = list(map(json.loads, path.read_text().splitlines()))[1:]
    command = ["eval", str(STORED.with_name("problems.jsonl")), "--model", model_id, *RUN]

    assert main([*command, "--output", str(path)]) == 0

    assert "resuming: 4 done, 2 to go" in capsys.readouterr().err
    after = {row["index"]: row for row in map(json.loads, path.read_text().splitlines()[1:])}
    assert sorted(after) == list(range(6))
    assert all(row.items() <= after[row["index"]].items() for row in before)
    assert json.loads(path.read_text().partition("\n")[0])["version"] == 2
    assert [len(after[index]["samples"]) for index in (4, 5)] == [3, 3]

    assert main(["eval", "--json", "--compare", str(path), str(STORED / "results-v1.jsonl")]) == 0
    (pair,) = json.loads(capsys.readouterr().out)["pairs"]
    assert (pair["wins"], pair["losses"], pair["differences"]) == (0, 0, {})
