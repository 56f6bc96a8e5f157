import base64
import io
import json
import os
import re
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from scaffold_cpu import __version__
from scaffold_cpu.cli import main
from scaffold_cpu.scaffolding.methods.strategy import STRATEGY_NAMES
from support.checkpoints import scripted_weights, write_checkpoint, write_json
from support.vocabularies import EOS, byte_ids

COMMAND = [sys.executable, "-m", "scaffold_cpu"]
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def saying(text, folder):
    """A model that says `text` after the newline that ends its chat prompt."""
    return write_checkpoint(folder, weights=scripted_weights([*byte_ids("\n" + text), EOS]))


@pytest.fixture(scope="module")
def says_42(tmp_path_factory):
    return saying("is 42", tmp_path_factory.mktemp("says_42"))


def test_info_shows_the_version_instruction_set_and_threads(tiny_llm):
    run = subprocess.run([*COMMAND, "info"], capture_output=True, text=True, check=True)

    facts = dict(map(str.strip, line.split(":", 1)) for line in run.stdout.splitlines())
    assert facts["version"] == __version__
    assert facts["instruction set"] == tiny_llm.stats().isa
    assert facts["threads"] == str(tiny_llm.stats().num_threads)


def test_a_vote_shows_the_winning_text_the_tally_the_answer_and_the_speed(cli, says_42):
    status, out, err = cli("ask", "Why?", "--model", says_42, "--samples", 3)

    *lines, speed = out.splitlines()
    assert (status, err) == (0, "")
    assert lines == ["is 42", "", "Votes:", f"  42  {'#' * 24} 3", "Answer: 42"]
    assert speed.startswith("18 tokens in ") and "tokens per second" in speed


@pytest.mark.parametrize("strategy", [*STRATEGY_NAMES, f"{EXAMPLES}/custom_controller.py:factory"])
def test_every_strategy_answers(cli, says_42, strategy):
    status, out, _ = cli(
        "ask", "Why?", "--model", says_42, "--strategy", strategy, "--max-tokens", 9
    )

    assert status == 0
    assert out.startswith("is 42") and "\nAnswer: " in out


def test_a_seeded_vote_on_the_real_model_repeats(cli, model_dir):
    arguments = ["--model", model_dir, "--samples", 4, "--seed", 0, "--max-tokens", 12, "--json"]
    first, second = (json.loads(cli("ask", "What is 2 + 3?", *arguments)[1]) for _ in range(2))

    assert (first["text"], first["metadata"]) == (second["text"], second["metadata"])
    assert sum(votes for _, votes in first["metadata"]["votes"]) == 4
    assert first["cached_tokens"] > 2 * first["prefill_tokens"]


def test_the_question_can_come_from_stdin_and_hold_anything(cli, says_42, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("{0} {{ x }} %s é\n"))

    assert "Answer: 42" in cli("ask", "-", "--model", says_42, "--raw")[1]


def test_a_model_cannot_send_escapes_to_the_terminal(cli, tmp_path):
    out = cli("ask", "Why?", "--model", saying("\x1b[H\r{x}", tmp_path))[1]

    assert out.startswith("\\x1b[H\\x0d{x}\n")
    assert "\x1b" not in out


def test_a_strategy_module_is_found_in_the_current_folder(cli, says_42, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    arguments = ["--model", says_42, "--strategy", "custom_controller:factory", "--max-tokens", 9]

    assert "\\boxed{" in cli("ask", "Why?", *arguments)[1]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([" "], "question is empty"),
        (["Q", "--samples", "0"], "--samples"),
        (["Q", "--temperature", "-1"], "temperature"),
        (["Q", "--seed", "x"], "--seed"),
        (["Q", "--strategy", "votes"], "unknown strategy"),
        (["Q", "--strategy", "greedy", "--samples", "4"], "cannot use samples"),
        (["Q", "--quantization", "q3"], "quantization"),
        (["Q", "--kv-cache-bytes", "lots"], "--kv-cache-bytes"),
        (["Q", "--model", "./no/such/folder"], str(Path("no/such/folder"))),
        (["Q" * 100, "--max-seq-len", "64"], "64"),
        ([], "QUESTION"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_gets_one_line_and_a_failing_status(cli, says_42, arguments, named):
    status, out, err = cli("ask", "--model", says_42, *arguments)

    assert status != 0 and out == ""
    assert len(err.splitlines()) == 1 and named in err


def test_a_model_with_no_chat_template_points_to_raw(cli, tmp_path):
    write_json(saying("is 42", tmp_path) / "tokenizer_config.json", {})

    assert "--raw" in cli("ask", "Why?", "--model", tmp_path)[2]
    assert "Answer: 42" in cli("ask", "Why?\n", "--model", tmp_path, "--raw")[1]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_shows_progress_and_ctrl_c_ends_the_command_cleanly(tmp_path):
    import pty
    import termios

    loops = write_checkpoint(tmp_path, weights=scripted_weights(byte_ids("\nab\n")))
    screen, terminal = pty.openpty()
    if hasattr(termios, "tcsetwinsize"):
        termios.tcsetwinsize(terminal, (24, 80))
    arguments = ["ask", "Why?", "--model", loops, "--samples", "64", "--max-tokens", "8000"]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stderr=terminal,
        # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            shown = b""
            while b"running" not in shown:
                shown += os.read(screen, 4096)
            process.send_signal(signal.SIGINT)
            while b"interrupted" not in shown:
                shown += os.read(screen, 4096)
            assert process.wait(timeout=60) == 130
            assert b"Traceback" not in shown
        finally:
            process.kill()
            os.close(screen)
            os.close(terminal)


def test_view_writes_a_page_and_refuses_to_overwrite_anything_else(tiny_dir, tmp_path, capsys):
    command = ["ask", "Why <b>so</b>?", "--model", str(tiny_dir), "--max-tokens", "4", "--view"]
    (tmp_path / "notes.txt").write_text("mine")

    assert main([*command, str(tmp_path / "notes.txt")]) == 1
    assert "will not be overwritten" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    packed = re.findall(r">(e[\w+/=]{40,})<", page)
    content = b"".join(zlib.decompress(base64.b64decode(part)) for part in packed).decode()
    assert "Why <b>so</b>?" in content and "<b>so" not in page


def test_speculation_options_reach_the_engine_and_leave_the_text_alone(cli, tiny_dir, tmp_path):
    def ask(*more):
        return cli(
            "ask", "Why?", "--model", tiny_dir, "--seed", 0, "--max-tokens", 12, "--json", *more
        )

    plain, drafted = (
        json.loads(ask(*o)[1]) for o in (["--no-speculation"], ["--draft-model", tiny_dir])
    )

    assert (plain["text"], plain["metadata"]) == (drafted["text"], drafted["metadata"])
    assert "draft_model" in ask("--draft-model", tmp_path / "none")[2]
    assert "needs speculation" in ask("--draft-model", tiny_dir, "--no-speculation")[2]


def test_an_open_question_gets_one_reply_and_no_tally(cli, tmp_path):
    status, out, _ = cli("ask", "Why is the sky blue?", "--model", saying("by air", tmp_path))

    reply, _, remark, speed = out.splitlines()
    assert (status, reply) == (0, "by air")
    assert remark.startswith("There was nothing to count") and speed.startswith("7 tokens")


def test_phrases_that_never_agree_are_not_tallied(cli, tiny_dir, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from scaffold_cpu.scaffolding import *\n"
        "def make(worker):\n"
        "    words = iter(['red sky', 'blue sea', 'old oak', 'new moon'])\n"
        "    sample = NativeGenerationController({'temperature': 1, 'max_tokens': 4})\n"
        "    return MajorityVoteController(sample, 4, extract_answer=lambda _: next(words))\n"
    )
    strategy = f"{tmp_path}/mine.py:make"
    _, out, _ = cli("ask", "Thoughts?", "--model", tiny_dir, "--strategy", strategy, "--json")

    assert (json.loads(out)["nothing_to_count"], json.loads(out)["answer"]) == (True, None)


def test_a_vote_of_unfinished_samples_says_so(cli, says_42):
    _, out, _ = cli("ask", "How many?", "--model", says_42, "--max-tokens", 4)
    assert "No sample finished" in out and "\nAnswer: 4\n" in out
