"""Waiting on engines and child interpreters, with guards against hangs."""

import os
import subprocess
import sys
import textwrap
import time

HANG_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def wait_until_idle(engine):
    """Wait until an `LLM` or `Looper` has no request and holds no page."""

    def idle():
        stats = engine.stats()
        return stats.running == stats.waiting == stats.kv_pages_in_use == 0

    wait_until(idle)


def run_python(source, *arguments, env=None, launcher=()):
    """Run a script in a fresh interpreter and return the `CompletedProcess`."""
    return subprocess.run(
        [*launcher, sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
