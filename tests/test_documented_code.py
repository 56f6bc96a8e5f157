"""Every Python block and shell command in the docs runs, but for those in `NOT_RUN`.

A page runs from top to bottom in one folder, and its Python blocks share a namespace. A block that
starts with `# NAME.py` is saved under that name, for a later command. To save time, most pages get
the smallest real model and a few tokens.
"""

import gzip
import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from engine.mpi.mpi_jobs import finish, mpi_job
from support.serving import serving

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])

# How a command starts, and why it is not run.
NOT_RUN = {
    "pip install ": "installs the package",
    "make demo": "builds the engine; see test_readme.py",
    "make test": "is this suite",
    "make build ": "builds the engine",
    "make wheel": "builds the engine",
    "make bench": "takes hours",
    ".venv/bin/python -m benchmarks ": "takes hours",
    "GIT_LFS_SKIP_SMUDGE=1 git clone ": "needs GitHub",
    "scaffold-cpu run --trtllm ~/TensorRT-LLM --max-tokens 64 ~/": "needs a real checkout",
    "TRTLLM_SOURCE=": "needs a real checkout",
    "scaffold-cpu eval train.jsonl ": "needs hundreds of problems; see test_checked_answers.py",
    "scaffold-cpu fit graded.jsonl ": "needs those results",
    "scaffold-cpu eval gsm8k-test.jsonl --reward-model ": "needs that probe",
    'scaffold-cpu ask "What is 17 + 26?" --strategy weighted-vote ': "needs that probe",
    "lm_eval ": "downloads a data set and takes hours; see tests/server/test_lm_eval.py",
}

ANSWER = r"\nAnswer: .+\n\d+ tokens in "
REPORT = r" \d/\d +[01]\.\d{3} +[01]\.\d{3} to "
# What each step of a page prints, in order.
PRINTS = {
    "README.md": [ANSWER, r"^\S+.*\n$", r"\n8 .* 32\.0\n16 .* 64\.0\n", ""],
    "docs/answers.md": [REPORT, "", REPORT, "", REPORT],
    "docs/api.md": [r"(?s)^0 \S.*\n1 \S.*\n2 \S.*\n3 \S", r"^64 generated, 32 replayed\n$"],
    "docs/cli.md": [ANSWER, r"^\w"],
    "docs/evaluation.md": [
        REPORT,
        r"\n4 .* 16\.0\n",
        r"(?s)greedy.*vote.* p",
        "",
        r"\nvote of 4, temperature=1.0 +3 ",
        "",
        "Wrote 24 samples",
        "",
        REPORT,
        r"^[01]\.0 .*wins=[01]",
    ],
    "docs/install.md": [r"(?i)threads\W+\d"],
    "docs/methods.md": [
        ANSWER,
        r"\nScores: [01]\.",
        r"\nIt passes \d of the question's 1 tests",
        REPORT,
        "",
        ANSWER,
        r"\nbeam of 3 +1 .* p = ",
        "",
        r"\nvote of 8\b.* p = ",
        r"\ngreedy.* against best-of-n of 8, by tests",
        REPORT,
    ],
    "docs/scaffolding.md": [r"\b43\b", "", "Rotterdam"],
    "docs/scaling.md": [r"(?s)^Ranks: 2\..*France is Paris", r"^\[\d+, \d+\]\n$"],
    "docs/server.md": ["", r"\b42\b"],
    "docs/structured-output.md": [
        r"^name='Oslo' country='Norway'\n$",
        r'(?s)^weather {"city": ?"Oslo"}\n.*\b7\b',
    ],
    "docs/tensorrt-llm-guide.md": ["", r"\b36\b", "", "1 passed", "", REPORT],
    "docs/thinking.md": [ANSWER],
    "docs/view.md": [ANSWER],
    "examples/contrib/README.md": [r"\b36\b", r"\b43\b"],
}
# Only the documented model gets the answers of these pages right.
AS_WRITTEN = {"docs/scaffolding.md", "docs/server.md", "docs/structured-output.md"}
HEAVY = AS_WRITTEN | {
    "docs/methods.md",
    "docs/scaling.md",
    "docs/tensorrt-llm-guide.md",
    "examples/contrib/README.md",
}


@dataclass
class Step:
    language: str
    code: str

    @property
    def runs(self):
        return not self.code.startswith(tuple(NOT_RUN))


def steps_of(page):
    """Its Python blocks and commands. A block that defines a shell function is one command."""
    text = page.read_text(encoding="utf-8")
    for indent, language, code in re.findall(r"(?ms)^( *)```(\w*)\n(.*?)^ *```", text):
        assert language in ("python", "sh", "json", "text", "mermaid", ""), page
        code = re.sub(rf"(?m)^{indent}", "", code)
        if language == "python" or (language == "sh" and "() {" in code):
            yield Step(language, code)
        elif language == "sh":
            lines = re.sub(r" *\\\n *", " ", code).splitlines()
            yield from (Step(language, line) for line in lines if line and line[0] != "#")


class Reader:
    """Follows a page, in a folder that has what the docs take for granted.

    With a `model`, that stands in for every other, and long samples and runs are cut short.
    """

    def __init__(self, folder, monkeypatch, capsys, servers):
        self.model = None
        self._monkeypatch, self._capsys, self._servers = monkeypatch, capsys, servers
        self._namespace = {"__name__": "documented"}
        self._addresses = {}

        shutil.copytree(ROOT / "examples", folder / "examples")
        shutil.copytree(ROOT / "tests/compat/miniature", folder / "TensorRT-LLM")
        problems = (ROOT / "examples/problems.jsonl").read_text().splitlines(keepends=True)
        (folder / "gsm8k-test.jsonl").write_text(problems[0])
        mbpp = [{"prompt": "Give 1.", "test_list": ["assert f() == 1"]}]
        (folder / "mbpp-test.json").write_text(json.dumps(mbpp))
        code = {"prompt": "def f():", "entry_point": "f", "test": "def check(f): assert f() == 1"}
        (folder / "HumanEval.jsonl.gz").write_bytes(gzip.compress(json.dumps(code).encode()))
        monkeypatch.chdir(folder)
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setattr(sys, "path", [*sys.path])

    def follow(self, step):
        """Run a step, and give what it printed."""
        code = step.code.replace("~/TensorRT-LLM", str(Path("TensorRT-LLM").resolve()))
        if self.model:
            code = re.sub(r"(HuggingFaceTB|ibm-granite)/[\w.-]+", self.model, code)
            code = re.sub(r'(max[-_]tokens"?[=: ]+)\d{3,}', r"\g<1>8", code)
        if "127.0.0.1:8001" in code:
            self._addresses["127.0.0.1:8001"] = self._start_mcp_server()
        for documented, real in self._addresses.items():
            code = code.replace(documented, real)
        return self._python(code) if step.language == "python" else self._shell(code)

    def _python(self, code):
        if name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)
        else:
            exec(code, self._namespace)
        return self._capsys.readouterr().out

    def _shell(self, code):
        match words := shlex.split(code, comments=True):
            case ["scaffold-cpu", "serve", model, *options]:
                server = self._servers.enter_context(serving(model, *options))
                self._addresses["127.0.0.1:8000"] = f"127.0.0.1:{server.port}"
                return ""
            # `run` patches its process for good, so it gets one of its own.
            case ["scaffold-cpu", command, *_] if command != "run":
                return self._command(words[1:])
            case ["mpiexec", "-n", ranks, "python", *arguments]:
                with mpi_job(ranks, *arguments, "--model", self.model) as job:
                    process = finish(job)
            case _:
                if self.model and " run -m scaffold_cpu eval " in code:
                    code += f" --model {self.model} --max-tokens 8"
                if self.model:
                    code = code.replace('"$@"', f'--model {self.model} --max-tokens 8 "$@"')
                process = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    def _command(self, arguments):
        """As `python -m scaffold_cpu`, without the time that an interpreter takes to start."""
        self._monkeypatch.setattr(sys, "argv", ["scaffold-cpu", *arguments, *self._less(arguments)])
        self._monkeypatch.setattr(sys, "stdin", io.StringIO("Why is the sky blue?\n"))
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("scaffold_cpu", run_name="__main__")
        printed = self._capsys.readouterr()
        assert ended.value.code == 0, printed.err
        for flag, path in zip(arguments, arguments[1:], strict=False):
            if flag in ("--output", "--plot", "--view"):
                assert Path(path).stat().st_size > 0
        return printed.out

    def _less(self, arguments):
        """The flags that make a command quick."""
        if (
            not self.model
            or arguments[0] in ("view", "info", "export")
            or arguments[1] == "--compare"
        ):
            return []
        model = [self.model] if arguments[0] == "chat" else ["--model", self.model]
        model = [] if "--base-url" in arguments else model
        limit = ["--limit", "1"] if arguments[0] == "eval" else []
        return [*model, *limit, "--max-tokens", "4"]

    def _start_mcp_server(self):
        command = [sys.executable, ROOT / "tests/support/mcp_server.py", "a"]
        process = self._servers.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self._servers.callback(process.kill)
        return f"127.0.0.1:{int(process.stdout.readline())}"


@pytest.fixture
def reader(tmp_path, monkeypatch, capsys):
    with ExitStack() as servers:
        yield Reader(tmp_path, monkeypatch, capsys, servers)


def pages_with_code():
    for page in PAGES:
        name = page.relative_to(ROOT).as_posix()
        if name in PRINTS or any(step.runs for step in steps_of(page)):
            yield pytest.param(name, marks=[pytest.mark.heavy] * (name in HEAVY))


@pytest.mark.parametrize("page", list(pages_with_code()))
def test_a_page_runs_and_prints_what_it_should(page, reader, model_id):
    steps = [step for step in steps_of(ROOT / page) if step.runs]
    assert len(steps) == len(PRINTS.get(page, [])), "PRINTS needs one pattern for each step"
    reader.model = None if page in AS_WRITTEN else model_id

    for step, pattern in zip(steps, PRINTS[page], strict=True):
        printed = reader.follow(step)
        assert re.search(pattern, printed), f"{step.code}\nprinted:\n{printed}"


def test_each_exception_is_still_needed():
    codes = [step.code for page in PAGES for step in steps_of(page)]

    assert [start for start in NOT_RUN if not any(code.startswith(start) for code in codes)] == []
