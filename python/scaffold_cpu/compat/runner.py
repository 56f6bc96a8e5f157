"""Runs a script or module in this process, as `python` would."""

import gc
import importlib.util
import logging
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType

from .hooks import name_the_extra

_log = logging.getLogger("scaffold_cpu.compat")


def run_script(script: str, arguments: Sequence[str]) -> int:
    if not os.path.exists(script):
        raise ValueError(f"no such script: {script}")
    _enter([script, *arguments], Path(script).resolve().parent)
    return _run(lambda: runpy.run_path(os.path.abspath(script), run_name="__main__"))


def run_module(module: str, arguments: Sequence[str]) -> int:
    _enter([module, *arguments], Path.cwd())
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise ValueError(f"no such module: {module}")
    return _run(lambda: runpy.run_module(module, run_name="__main__", alter_sys=True))


def _enter(argv: list[str], import_folder: Path) -> None:
    sys.argv = argv
    sys.path.insert(0, str(import_folder))


def _run(program: Callable[[], object]) -> int:
    """A failure of the program gets its traceback: it is the user's to debug."""
    try:
        program()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError):
            name_the_extra(error)
        traceback.print_exception(type(error), error, _without_our_frames(error.__traceback__))
        return 1
    finally:
        _stop_forgotten_runtimes()
    return 0


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return trace


def _stop_forgotten_runtimes() -> None:
    """Upstream's `ScaffoldingLlm` has a thread that would keep the process alive for ever."""
    module = sys.modules.get("tensorrt_llm.scaffolding.scaffolding_llm")
    if module is None:
        return
    for each in gc.get_objects():
        # Not isinstance, which would wake every lazy proxy in the process.
        if issubclass(type(each), module.ScaffoldingLlm):
            thread = getattr(each, "main_loop_thread", None)
            if thread is not None and thread.is_alive() and not thread.daemon:
                _log.warning("stopping a ScaffoldingLlm that the program did not shut down")
                each.shutdown()
