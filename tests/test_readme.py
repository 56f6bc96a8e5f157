"""The README as it is written, on the default model, through the installed command.

Run as a script, this prints the samples of the README's question, for another system to match.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scaffold_cpu import LLM, SamplingParams
from scaffold_cpu.cli.options import DEFAULT_MODEL

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
ASK, EVAL, VIEW = re.findall(r"(?m)^scaffold-cpu (.+)", README)

pytestmark = pytest.mark.heavy


def printed_by(*command):
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return process.stdout


def scaffold_cpu(arguments):
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return printed_by(shutil.which("scaffold-cpu", path=folders), *shlex.split(arguments))


def samples_of_the_question():
    params = SamplingParams(n=8, seed=0, temperature=0.7, top_p=0.95, max_tokens=512, logprobs=5)
    with LLM(DEFAULT_MODEL) as llm:
        outputs = llm.chat([{"role": "user", "content": shlex.split(ASK)[1]}], params).outputs
    report = json.loads(scaffold_cpu(f"{ASK} --json"))
    return {
        "asked": [report[name] for name in ("text", "metadata", "generated_tokens", "isa")],
        "token_ids": [output.token_ids for output in outputs],
        "logprobs": [repr(output.logprobs) for output in outputs],
    }


def test_the_first_screen_gives_the_right_answers():
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    question = re.search(r"(?m)^QUESTION := (.+)", makefile)[1]
    demo = re.search(r"(?m)^demo:.*\n\t\$\(BIN\)/scaffold-cpu (.+)", makefile)[1]
    (program,) = re.findall(r"(?s)```python\n(.*?)```", README)

    assert "\nAnswer: 22\n" in scaffold_cpu(demo.replace("$(QUESTION)", question))
    assert "\nAnswer: 84\n" in scaffold_cpu(ASK)
    assert printed_by(sys.executable, "-c", program) == "42\n"


def test_the_vote_is_measured_and_shown(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)

    assert re.search(r"\nvote of 16 +[34]/4 ", scaffold_cpu(EVAL))
    assert scaffold_cpu(VIEW) == "Wrote page.html\n"


@pytest.mark.skipif("ON_LINUX" not in os.environ, reason="there is no other system to match")
def test_the_question_gets_the_tokens_and_logprobs_that_it_gets_on_linux():
    assert samples_of_the_question() == json.loads(Path(os.environ["ON_LINUX"]).read_text())


if __name__ == "__main__":
    print(json.dumps(samples_of_the_question()))
