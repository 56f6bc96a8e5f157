"""What the commands print: text that is safe for a terminal, and one line for a mistake."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from scaffold_cpu import EngineError, ModelLoadError
from scaffold_cpu.records import FileError, opening, printable
from scaffold_cpu.scaffolding import TaskError

# Anything else is a bug, ours or in a user's controller, and keeps its traceback.
_MISTAKES = (ValueError, OSError, ImportError, ModelLoadError, EngineError, TaskError)
_TRACEBACK_VARIABLE = "SCAFFOLD_CPU_TRACEBACK"

# As a shell reports a death by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_FORMAT_WARNING = warnings.formatwarning


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def check_output(path: Path, what: str, in_use: Mapping[Path, str]) -> None:
    """Refuse now what would fail, or destroy one of the files `in_use`, after all the work."""
    for other, role in in_use.items():
        if _same_file(path, other):
            raise FileError(path, f"{what} would overwrite {role}")
    with opening(path):
        if not path.parent.is_dir():
            raise FileError(path, "its folder does not exist")
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.resolve().unlink()


def _same_file(a: Path, b: Path) -> bool:
    with suppress(OSError):
        return a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)


def _format_warning(message: Warning | str, category: Any, filename: str, *rest: Any) -> str:
    """A line of our own source would tell the user nothing."""
    if Path(filename).is_relative_to(Path(__file__).parents[1]):
        return f"scaffold-cpu: warning: {one_line(str(message))}\n"
    return _FORMAT_WARNING(message, category, filename, *rest)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see {self.prog} --help)\n")


def run_reporting_mistakes(command: Callable[[], int | None]) -> int:
    warnings.formatwarning = _format_warning  # type: ignore[assignment]
    try:
        status = command() or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("scaffold-cpu: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, which would fail in the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except _MISTAKES as error:
        if os.environ.get(_TRACEBACK_VARIABLE):
            raise
        print(f"scaffold-cpu: error: {one_line(str(error) or repr(error))}", file=sys.stderr)
        return 1
