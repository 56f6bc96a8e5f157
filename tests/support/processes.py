"""Commands on a console of their own, and the keys that stop them, on any system."""

import os
import signal
import subprocess
import sys

import pytest
from scaffold_cpu import _native

COMMAND = [sys.executable, "-m", "scaffold_cpu"]
IS_WINDOWS = os.name == "nt"
# The status of a process that was killed.
KILLED = 1 if IS_WINDOWS else -signal.SIGKILL
# Keywords of `Popen`.
OWN_CONSOLE = (
    {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {"start_new_session": True}
)
# Only a process on the same console can send it a key.
_SEND_KEY = """
import ctypes, signal, sys
system, (process, key) = ctypes.windll.kernel32, map(int, sys.argv[1:])
system.FreeConsole()
assert system.AttachConsole(process)
for number in (signal.SIGINT, signal.SIGBREAK):
    signal.signal(number, signal.SIG_IGN)
assert system.GenerateConsoleCtrlEvent(key, 0)
"""


def not_on_windows(lacking):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {lacking}")


needs_faults = pytest.mark.skipif(
    not hasattr(_native.Engine, "inject_panic"), reason="a wheel cannot be made to panic"
)
needs_links = not_on_windows("symbolic links for an ordinary user")


def press_ctrl_c(process):
    """As at a terminal, it reaches the process's children too."""
    if IS_WINDOWS:
        assert _send_key(process, signal.CTRL_C_EVENT)
    else:
        os.killpg(process.pid, signal.SIGINT)


def ask_to_stop(process):
    """SIGTERM, or on Windows Ctrl-Break."""
    if not IS_WINDOWS:
        process.terminate()
    elif not _send_key(process, signal.CTRL_BREAK_EVENT):
        pytest.skip("this console cannot send Ctrl-Break, as Wine's cannot")


def _send_key(process, key):
    return not subprocess.call([sys.executable, "-c", _SEND_KEY, str(process.pid), str(key)])
