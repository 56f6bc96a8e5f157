"""Asks math-verify whether two formulas are equal."""

import json
import logging
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

_log = logging.getLogger(__name__)

_DEADLINE_SECONDS = 10.0
_START_SECONDS = 120.0
_REMEMBERED = 4096


class MathVerify:
    """math-verify in a process of its own, started when it is first needed. Threads may share it.

    An answer such as 9^{9^9} would hold the GIL for ever, and only a process can be killed.
    """

    def __init__(self, *, warn_if_missing: bool = False) -> None:
        self._warn_if_missing = warn_if_missing
        self._lock = threading.Lock()
        self._child: _Child | None = None
        self._closings = 0
        self._hopeless: set[str] = set()
        self._remembered = lru_cache(_REMEMBERED)(self._ask)

    def equivalent(self, reference: str, answer: str) -> bool:
        if _installed():
            return self._remembered(reference, answer)
        if self._warn_if_missing:
            self._warn_if_missing = False
            _log.warning(
                "%.60r and %.60r count as different, since formulas are compared as text without "
                'math-verify. It is in the eval extra: pip install ".[eval]"',
                answer,
                reference,
            )
        return False

    def close(self) -> None:
        """End the process, and with it the comparisons that are waiting. A later one starts it."""
        self._closings += 1
        if child := self._child:
            child.kill()

    def _ask(self, reference: str, answer: str) -> bool:
        closings = self._closings
        with self._lock:
            if reference in self._hopeless or answer in self._hopeless:
                return False
            # A process that died by itself says nothing about the answer, so there is a second try.
            for _ in range(2):
                child = self._running_child(closings)
                replies = child.exchange(json.dumps([reference, answer]), 3, _DEADLINE_SECONDS)
                if len(replies) == 3:
                    return replies[2] == "True"
                self._require_open(closings)
                if child.timed_out:
                    break
            # The child reports each formula that it has parsed, so we know which one hung it.
            if len(self._hopeless) < _REMEMBERED:
                self._hopeless.update((reference, answer)[len(replies) :][:1])
        _log.warning(
            "math-verify gave no verdict on %.60r and %.60r, so they count as different",
            answer,
            reference,
        )
        return False

    def _running_child(self, closings: int) -> "_Child":
        self._require_open(closings)
        if self._child is None or not self._child.alive:
            child = self._child = _Child()
            if not child.exchange(None, 1, _START_SECONDS):
                self._require_open(closings)
                raise ImportError(
                    'math-verify failed to load: reinstall it with pip install ".[eval]"'
                )
        return self._child

    def _require_open(self, closings: int) -> None:
        if closings != self._closings:
            raise RuntimeError("the grader was closed during a comparison")


class _Child:
    def __init__(self) -> None:
        self.timed_out = False
        self._process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("math_verify_process.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Ctrl-C is the parent's to handle.
            start_new_session=True,
        )
        weakref.finalize(self, _reap, self._process)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def exchange(self, request: str | None, lines: int, seconds: float) -> list[str]:
        """The reply's lines. If there are fewer than that, the process is dead."""
        assert self._process.stdin and self._process.stdout
        replies: list[str] = []
        watchdog = threading.Timer(seconds, self._time_out)
        watchdog.daemon = True
        watchdog.start()
        try:
            with suppress(OSError):
                if request is not None:
                    print(request, file=self._process.stdin, flush=True)
                while len(replies) < lines and (line := self._process.stdout.readline()):
                    replies.append(line.strip())
        finally:
            watchdog.cancel()
            # Kill it after Ctrl-C too, or its late reply would answer the next request.
            if len(replies) < lines:
                self.kill()
        return replies

    def _time_out(self) -> None:
        self.timed_out = True
        self._process.kill()


def _reap(process: "subprocess.Popen[str]") -> None:
    process.kill()
    with suppress(OSError), process:
        pass


@lru_cache(maxsize=1)
def _installed() -> bool:
    return find_spec("math_verify") is not None
