"""`scaffold-cpu chat`, on a real pseudo-terminal and on pipes."""

import io
import os
import re
import select
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from scaffold_cpu.cli import main
from support.replying import write_replying_model
from support.thinking import write_thinking_model
from support.waiting import HANG_SECONDS, wait_until

# Only on its controlling terminal does a key send a process a signal.
IN_TERMINAL = """
import fcntl, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
from scaffold_cpu.cli import main
sys.exit(main())
"""
CTRL_C, CTRL_D, CTRL_U, UP, LEFT = "\x03", "\x04", "\x15", "\x1b[A", "\x1b[D"
DIMMED = re.compile(r"\x1b\[2m(.*?)\x1b\[0m", re.DOTALL)


class Terminal:
    def __init__(self, process, end):
        self.process, self._end, self._unread = process, end, ""

    def type(self, keys):
        os.write(self._end, keys.encode())

    def read_through(self, text):
        while text not in self._unread:
            assert select.select([self._end], [], [], HANG_SECONDS)[0], self._unread
            self._unread += os.read(self._end, 1 << 16).decode(errors="replace")
        before, _, self._unread = self._unread.partition(text)
        return before

    def enter(self, keys):
        """What is shown from these keys and Enter until the next prompt."""
        self.type(keys + "\r")
        self.read_through("\n")
        return self.read_through("> ")


@contextmanager
def chatting(model, *options):
    ours, theirs = pytest.importorskip("pty", reason="needs a pseudo-terminal").openpty()
    with subprocess.Popen(
        [sys.executable, "-c", IN_TERMINAL, "chat", model, "--threads", "1", *options],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
        start_new_session=True,
    ) as process:
        os.close(theirs)
        try:
            terminal = Terminal(process, ours)
            terminal.read_through("> ")
            yield terminal
        finally:
            process.kill()
            os.close(ours)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return write_thinking_model(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def greeter(tmp_path_factory):
    return write_replying_model(tmp_path_factory.mktemp("greeter"), ["Hello", " \x1b[2J 7"])


def prompt_tokens(shown):
    """(computed, reused)."""
    return tuple(map(int, re.search(r"(\d+) computed, (\d+) reused", shown).groups()))


def test_thinking_is_dimmed_and_the_reply_is_not(thinker):
    with chatting(thinker, "--max-thinking-tokens", "3", "--max-tokens", "40") as terminal:
        shown = terminal.enter("Hi")
        terminal.type(CTRL_D)

        assert terminal.process.wait(HANG_SECONDS) == 0
    assert "Maybe \\boxed{3}." in "".join(DIMMED.findall(shown))
    plain = DIMMED.sub("", shown)
    assert "It is \\boxed{7}." in plain and "Maybe" not in plain


def test_ctrl_c_stops_a_reply_or_a_line_and_the_chat_goes_on(tmp_path):
    config = write_thinking_model(tmp_path) / "config.json"
    config.write_text(config.read_text().replace("8192", "1000000"))
    with chatting(tmp_path, "--max-tokens", "900000") as terminal:
        terminal.type("Hi\r")
        # The model never ends its thinking, so this shows only if it is streamed.
        terminal.read_through("Hmm.")
        terminal.type(CTRL_C)
        terminal.read_through("[stopped]")
        terminal.read_through("> ")

        terminal.enter("/strategy vote 2")
        process = psutil.Process(terminal.process.pid)
        idle = process.cpu_times().user
        terminal.type("Hi\r")
        wait_until(lambda: process.cpu_times().user > idle + 0.2)
        terminal.type(CTRL_C)
        terminal.read_through("[stopped]")
        terminal.read_through("> ")

        terminal.type("half a line")
        terminal.read_through("half a line")
        # Python's readline sees a signal only while it waits for a key.
        if sys.platform == "darwin":
            pytest.skip("psutil cannot tell there whether a process waits")
        wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
        terminal.type(CTRL_C)
        terminal.read_through("> ")
        terminal.type("/exit\r")
        assert terminal.process.wait(HANG_SECONDS) == 0


def test_a_line_can_be_edited_and_recalled(greeter):
    with chatting(greeter) as terminal:
        assert "forgotten" in terminal.enter(f"nonsense{CTRL_U}/cler{LEFT}a")
        assert "forgotten" in terminal.enter(UP)


def test_each_turn_computes_only_what_is_new_and_a_strategy_can_be_switched(greeter):
    with chatting(greeter, "--system", "Be brief. " * 10) as terminal:
        first = terminal.enter("Hi")
        second = terminal.enter("More")
        assert "samples: 3" in terminal.enter("/strategy vote 3")
        assert "unknown strategy" in terminal.enter("/strategy absent")
        voted = terminal.enter("Again")
        terminal.enter("/strategy off")
        terminal.enter("/clear")
        fresh = terminal.enter("Hi")

    computed, reused = prompt_tokens(first)
    assert computed > 100 and reused == 0
    assert prompt_tokens(second)[1] > computed and prompt_tokens(second)[0] < 30
    assert "Votes: 7 (3)" in voted and prompt_tokens(voted)[0] < 30
    assert "Votes" not in fresh and sum(prompt_tokens(fresh)) == computed
    assert "Hello \\x1b[2J 7" in first


def piped(monkeypatch, capsys, text, *arguments):
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    return main(["chat", *map(str, arguments)]), *capsys.readouterr()


def test_on_a_pipe_stdout_gets_only_the_replies(thinker, monkeypatch, capsys):
    options = ("--max-thinking-tokens", 3, "--stop", "\n")

    status, out, err = piped(monkeypatch, capsys, "One \\\nmessage\nTwo\n", thinker, *options)

    assert (status, out) == (0, "It is \\boxed{7}.\n" * 2)
    assert "Maybe" in err and "\x1b" not in err


@pytest.mark.parametrize("text", [" /tmp is a folder\n", "The last line goes on \\"])
def test_no_message_is_dropped(greeter, text, monkeypatch, capsys):
    status, out, _ = piped(monkeypatch, capsys, text, greeter)

    assert (status, out.count("Hello")) == (0, 1)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a" * 9000, "max_seq_len"),
        ("/strategy vote many", "whole number"),
        ("/strategy greedy 2", "cannot use samples"),
        ("/nothing", "no command"),
    ],
    ids=["too long", "samples", "greedy", "command"],
)
def test_a_mistake_costs_only_its_own_line(greeter, line, cause, monkeypatch, capsys):
    status, out, err = piped(monkeypatch, capsys, f"{line}\n/usr/bin is a path\n", greeter)

    assert status == 1 and cause in err
    assert out.count("Hello") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--samples", 2], "needs --strategy"), (["--temperature", -1], "temperature")],
)
def test_a_bad_option_ends_the_chat_before_it_begins(greeter, options, cause, monkeypatch, capsys):
    status, out, err = piped(monkeypatch, capsys, "", greeter, *options)

    assert (status, out) == (1, "") and cause in err
