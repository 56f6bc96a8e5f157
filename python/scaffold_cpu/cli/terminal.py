"""The commands' streams: their encoding, text that is safe to print, and one line for a mistake."""

import argparse
import errno
import io
import os
import re
import stat
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from scaffold_cpu import EngineError, ModelLoadError
from scaffold_cpu.records import printable
from scaffold_cpu.scaffolding import TaskError

# Anything else is a bug, ours or in a user's controller, and keeps its traceback.
_MISTAKES = (ValueError, OSError, ImportError, ModelLoadError, EngineError, TaskError)
_TRACEBACK_VARIABLE = "SCAFFOLD_CPU_TRACEBACK"

# As a shell reports a death by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_FORMAT_WARNING = warnings.formatwarning


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def use_utf8_on_pipes() -> None:
    """Python would use the system's code page, and only on Windows read CRLF as a line's end."""
    if os.environ.get("PYTHONIOENCODING"):
        return
    settings: dict[Any, dict[str, Any]] = {
        sys.stdin: {"encoding": "utf-8-sig", "errors": "surrogateescape", "newline": None},
        sys.stdout: {"encoding": "utf-8", "errors": "surrogateescape"},
        sys.stderr: {"encoding": "utf-8", "errors": "backslashreplace"},
    }
    for stream, own in settings.items():
        # A stream that a calling program has replaced, or has begun to read, stays as it is.
        with suppress(AttributeError, io.UnsupportedOperation):
            if not stream.isatty():
                stream.reconfigure(**own)


def checked_input(text: str) -> str:
    """Bad bytes are let through the stream, so that they cost a chat one line and not the rest."""
    if re.search("[\0\udc80-\udcff]", text):  # UTF-16 is full of zeros.
        raise ValueError("stdin is not UTF-8 text: convert it, or set PYTHONIOENCODING")
    return text


def _is_closed_pipe(error: Exception) -> bool:
    if isinstance(error, OSError) and (error.errno, error.filename) == (errno.EINVAL, None):
        return stat.S_ISFIFO(os.fstat(1).st_mode)  # That is all that Windows says of it.
    return isinstance(error, BrokenPipeError)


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
    except _MISTAKES as error:
        if _is_closed_pipe(error):
            # Python flushes stdout once more as it exits, which would fail in the same way.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _PIPE_CLOSED
        if os.environ.get(_TRACEBACK_VARIABLE):
            raise
        print(f"scaffold-cpu: error: {one_line(str(error) or repr(error))}", file=sys.stderr)
        return 1
