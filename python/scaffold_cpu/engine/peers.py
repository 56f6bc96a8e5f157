"""What ranks and replicas have in common: shares of cores, and a time limit on silence."""

import math
import os
import time

from scaffold_cpu._native import RequestError

TIMEOUT_VARIABLE = "SCAFFOLD_CPU_PEER_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 60.0
# Far longer than any one sleep between two looks at a peer.
_LONGEST_TICK_SECONDS = 1.0


def share_of_cores(cores: int, processes: int, index: int) -> int:
    """Spare cores go to the last processes, as the spare attention heads do."""
    return max(1, (cores + index) // processes)


def peer_timeout() -> float:
    """How many seconds a rank or replica may be silent before it counts as lost."""
    text = os.environ.get(TIMEOUT_VARIABLE)
    try:
        seconds = float(text) if text else _DEFAULT_TIMEOUT_SECONDS
    except ValueError:
        seconds = math.nan
    if not seconds >= 1:
        raise RequestError(f"{TIMEOUT_VARIABLE} must be 1 or more seconds, not {text!r}")
    return seconds


class Stopwatch:
    """Seconds spent watching a peer. Read it often: long gaps between readings do not count.

    After Ctrl-Z or a laptop's sleep, it was not the peer that fell silent.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_reading = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last_reading, _LONGEST_TICK_SECONDS)
        self._last_reading = now
        return self._seconds
