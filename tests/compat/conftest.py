"""Installing the stand-ins changes a process for good, so these tests start their own."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def miniature():
    return Path(__file__).parent / "miniature"


@pytest.fixture(scope="session")
def contrib_example():
    return Path(__file__).parents[2] / "examples" / "contrib" / "run_second_opinion.py"


@pytest.fixture
def python(tmp_path):
    def run(*arguments, status=0, cwd=tmp_path):
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
        assert process.returncode == status, process.stdout + process.stderr
        return process

    return run


@pytest.fixture
def run(python):
    """`scaffold-cpu run`."""
    return lambda *arguments, **options: python("-m", "scaffold_cpu", "run", *arguments, **options)


@pytest.fixture
def script(tmp_path):
    def write(code, name="script.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(code))
        return path

    return write
