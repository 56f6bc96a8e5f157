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
from queue import Empty, SimpleQueue
from typing import Any

_log = logging.getLogger(__name__)

_DEADLINE_SECONDS = 10.0
_START_SECONDS = 120.0
_PATIENCE_SECONDS = 0.25
_MOST_PROCESSES = 4
_REMEMBERED = 16384


class MathVerify:
    """math-verify in processes of its own, started when they are needed. Threads may share it.

    An answer such as 9^{9^9} would hold the GIL for ever, and only a process can be killed.
    """

    def __init__(self, *, warn_if_missing: bool = False) -> None:
        self._warn_if_missing = warn_if_missing
        self._slots, self._turn = threading.Semaphore(_MOST_PROCESSES), threading.Lock()
        self._idle: SimpleQueue[_Child] = SimpleQueue()
        self._children: weakref.WeakSet[_Child] = weakref.WeakSet()
        self._closings = 0
        self._hopeless: set[str] = set()
        self._remembered = lru_cache(_REMEMBERED)(self._ask)

    def equivalent(self, reference: str, answer: str) -> bool:
        if has_math_verify():
            return self._remembered(reference, answer) is True
        if self._warn_if_missing:
            self._warn_if_missing = False
            _log.warning(
                "%.60r and %.60r count as different, since formulas are compared as text without "
                'math-verify. It is in the eval extra: pip install ".[eval]"',
                answer,
                reference,
            )
        return False

    def sizes(self, formula: str) -> list[float]:
        """A number that equal formulas share, if there is one."""
        return (self._remembered(formula) or []) if has_math_verify() else []

    def close(self) -> None:
        """End the processes, and with them the comparisons under way. A later one starts anew."""
        self._closings += 1
        for child in list(self._children):
            child.kill()

    def __reduce__(self) -> tuple[Any, ...]:
        return MathVerify, ()

    def _ask(self, *formulas: str) -> Any:
        closings = self._closings
        if not self._hopeless.isdisjoint(formulas):
            return None
        with self._slots:
            # A process that died by itself says nothing about the answer, so there is a second try.
            for _ in range(2):
                child = self._free_child(closings)
                lines = child.exchange(json.dumps(formulas), len(formulas) + 1, _DEADLINE_SECONDS)
                if len(lines) > len(formulas):
                    self._idle.put(child)
                    return json.loads(lines[-1])
                self._require_open(closings)
                if child.timed_out:
                    break
        # The child reports each formula that it has parsed, so we know which one hung it.
        if len(self._hopeless) < _REMEMBERED:
            self._hopeless.update(formulas[len(lines) :][:1])
        _log.warning("math-verify gave no verdict on %.120r, so they count as different", formulas)
        return None

    def _free_child(self, closings: int) -> "_Child":
        """Another process starts only if the rest are slow, so that they delay nobody."""
        with self._turn:
            with suppress(Empty):
                while any(each.alive for each in list(self._children)):
                    if (child := self._idle.get(timeout=_PATIENCE_SECONDS)).alive:
                        return child
            self._require_open(closings)
            self._children.add(child := _Child())
            if child.exchange(None, 1, _START_SECONDS):
                return child
        self._require_open(closings)
        raise ImportError('math-verify failed to load: reinstall it with pip install ".[eval]"')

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
def has_math_verify() -> bool:
    return find_spec("math_verify") is not None
