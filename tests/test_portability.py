"""What Windows does in its own way: pipes, open files, drives, Ctrl-C and committed memory."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from scaffold_cpu import LLM, ModelLoadError, SamplingParams
from scaffold_cpu.cli import main
from scaffold_cpu.records import FileError, check_output, replacing, without_folder
from scaffold_cpu.scaffolding import users_function
from scaffold_cpu.text import strftime_now
from support.checkpoints import scripted_weights
from support.processes import COMMAND, IS_WINDOWS, OWN_CONSOLE, press_ctrl_c
from support.vocabularies import EOS, byte_ids
from support.waiting import HANG_SECONDS

QUESTION = "What is “2+3” in a café?\nπ → 日本"
# Where Python would take pipes for ASCII, as on Windows it takes them for cp1252.
NO_UTF8 = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
REPEATER = """
from scaffold_cpu.scaffolding import Controller

class Repeat(Controller):
    def process(self, tasks):
        yield []
        tasks[0].output_str = tasks[0].input_str

def make(worker):
    return Repeat()
"""
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def piped(data, *arguments, **variables):
    command, env = [*COMMAND, *map(str, arguments)], os.environ | NO_UTF8 | variables
    return subprocess.run(command, input=data, env=env, capture_output=True, timeout=HANG_SECONDS)


@pytest.fixture
def repeating(tmp_path):
    """A strategy whose reply is its prompt. On Windows its name has two colons."""
    (tmp_path / "repeat.py").write_text(REPEATER)
    return ["--strategy", f"{tmp_path / 'repeat.py'}:make"]


@pytest.mark.parametrize(
    "data",
    [QUESTION.encode(), QUESTION.replace("\n", "\r\n").encode("utf-8-sig")],
    ids=["plain", "from Notepad"],
)
def test_a_piped_question_and_its_reply_are_utf8(tiny_dir, repeating, data):
    ask = ["ask", "-", "--model", tiny_dir, "--raw", *repeating]
    assert json.loads(piped(data, *ask, "--json").stdout)["text"] == QUESTION
    assert piped(data, *ask).stdout.decode().splitlines()[:2] == QUESTION.splitlines()


def test_a_piped_chat_is_utf8(tiny_dir, repeating):
    line = QUESTION.replace("\n", " ")
    assert line in piped(line.encode(), "chat", tiny_dir, *repeating).stdout.decode()


def test_another_encoding_is_refused_unless_it_is_named(tiny_dir, repeating):
    data, ask = "café".encode("cp1252"), ["ask", "-", "--model", tiny_dir, "--raw", *repeating]
    refused = piped(data, *ask)
    assert refused.returncode == 1 and b"stdin is not UTF-8" in refused.stderr
    assert piped(data, *ask, PYTHONIOENCODING="cp1252").stdout.startswith(data)


def test_a_chat_answers_no_line_of_utf16(tiny_dir, repeating):
    chat = piped("Hello\r\nBye\r\n".encode("utf-16"), "chat", tiny_dir, *repeating)
    assert (chat.returncode, chat.stdout) == (1, b"")


def test_a_closed_pipe_ends_a_command_quietly(checkpoint):
    model = checkpoint(weights=scripted_weights([*byte_ids("?ab"), EOS]))
    with subprocess.Popen([*COMMAND, "ask", "-", "--model", model, "--raw"], **PIPES) as process:
        process.stdout.close()
        process.stdin.write(b"?")
        process.stdin.close()
        assert (process.stderr.read(), process.wait(HANG_SECONDS)) == (b"", 141)


@pytest.mark.parametrize("name", ["C:/models/x", "C:\\models\\x", "d:model.gguf", "//host/share/x"])
def test_a_missing_path_on_a_drive_is_not_looked_for_on_the_hub(name):
    with pytest.raises(ModelLoadError, match="no such file or folder"):
        LLM(name)


def test_a_path_of_any_system_loses_its_folder():
    paths = ["/home/ann/model", "C:\\Users\\ann\\model", "C:/ann/model", "\\\\host\\ann\\model"]
    assert set(map(without_folder, paths)) == {"model"}
    texts = ["owner/repo", "\\boxed{1/2}", "A: yes/no"]
    assert list(map(without_folder, texts)) == texts


def test_a_template_can_ask_for_a_date_without_zeros():
    assert strftime_now("%-d %b %Y, %d, %-H, %%-d", "2026-01-05") == "5 Jan 2026, 05, 0, %-d"


def test_outputs_that_are_open_elsewhere_are_written(tiny_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.jsonl").write_text(json.dumps({"question": "Q", "answer": 1}))
    run = "eval p.jsonl --raw --strategy vote --max-tokens 2 --output r.jsonl --table t.csv"
    outputs = ["r.jsonl", "t.csv", "page.html", "rows.csv"]

    def write_all(samples):
        assert main([*run.split(), "--samples", samples, "--model", str(tiny_dir)]) == 0
        assert main(["view", "r.jsonl", "--output", "page.html"]) == 0
        assert main(["export", "r.jsonl", "--output", "rows.csv"]) == 0
        return [Path(name).read_bytes() for name in outputs]

    before = write_all("2")
    with open(outputs[0]), open(outputs[1]), open(outputs[2]), open(outputs[3]):
        after = write_all("1,2")

    assert [new != old for new, old in zip(after, before, strict=True)] == [True] * 3 + [False]
    assert after[0].splitlines()[1:] == before[0].splitlines()[1:]
    assert not list(tmp_path.glob("*.draft"))


def test_a_failed_write_leaves_a_whole_file(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(13, "Access is denied")

    def write(text, then=lambda: None):
        with replacing(file) as draft:
            draft.write_text(text)
            then()

    (file := tmp_path / "file").write_text("the first")
    with pytest.raises(FileError, match="file: Access is denied"):
        write("half", then=refuse)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["the first"]

    monkeypatch.setattr(Path, "replace", refuse)
    write("second")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["second"]

    monkeypatch.setattr(shutil, "copyfileobj", refuse)
    with pytest.raises(FileError, match=r"its whole text is in .*file\.\w+\.draft"):
        write("third")
    assert sorted(each.read_text() for each in tmp_path.iterdir()) == ["second", "third"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_draft_that_a_scanner_holds_is_still_written(tmp_path, exists):
    file = tmp_path / "file"
    if exists:
        file.write_text("the first")
    with ExitStack() as scanner, replacing(file) as draft:
        draft.write_text("second")
        scanner.enter_context(draft.open())
    assert file.read_text() == "second"


def test_a_name_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    with pytest.raises(FileError):
        check_output(tmp_path / ("t?.csv" if IS_WINDOWS else "t" * 300), "the table")


def test_a_users_function_is_the_same_with_either_kind_of_line_end(tmp_path):
    settings, file = [], tmp_path / "own.py"
    for end in ("\n", "\r\n"):
        file.write_text("def grade(row, text):\n    return True\n", newline=end)
        settings.append(users_function(f"{file}:grade", "grader", ("row", "text"))[1])
    assert settings[0] == settings[1] and settings[0]["grader_source"]


def test_ctrl_c_ends_a_wait_for_a_stored_engine_and_spares_the_grader(tiny_dir, tmp_path):
    source = """
import sys
from scaffold_cpu import Looper
from scaffold_cpu.answers.math_verify_client import MathVerify

grader, looper = MathVerify(), Looper(sys.argv[1], sample_store=sys.argv[2])
assert grader.equivalent("x + x", "2x")
try:
    print("waiting", flush=True)
    looper.pull_tokens()
except KeyboardInterrupt:
    first = set(grader._children)
    print(grader.equivalent("y + y", "2y"), [child.alive for child in first])
"""
    command = [sys.executable, "-c", source, tiny_dir, tmp_path / "store"]
    with subprocess.Popen(command, text=True, **PIPES, **OWN_CONSOLE) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            press_ctrl_c(process)
            assert process.communicate(timeout=HANG_SECONDS) == ("True [True]\n", "")
        finally:
            process.kill()


def committed_bytes():
    """The fields of a MEMORY_BASIC_INFORMATION are read as words."""
    region, address, total = (ctypes.c_uint64 * 6)(), 0, 0
    while ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, len(region) * 8):
        size, state = region[3], region[4] & 0xFFFFFFFF
        address, total = address + size, total + size * (state == 0x1000)
    return total


@pytest.mark.skipif(not IS_WINDOWS, reason="only Windows charges memory that is never written")
def test_the_kv_cache_is_committed_as_it_is_used(load, tiny_dir):
    before = committed_bytes()
    llm = load(tiny_dir, kv_cache_bytes=1 << 30)
    idle = committed_bytes()
    prompts = [[first, *[5] * 4000] for first in range(3, 19)]
    llm.generate(prompts, SamplingParams(max_tokens=1))

    assert idle - before < 100 << 20
    assert committed_bytes() - idle >= 16 * 125 * llm.model_info.kv_page_bytes
