"""The process that holds one loaded engine and answers calls, one JSON line each way.

Engines need different Python environments, and must not share thread pools or memory figures.
"""

import importlib
import json
import os
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil

from . import divergence
from .engines import RUNNER_MODULES
from .workloads import MAX_ANSWER_TOKENS, ON_REAL_TEXT, Tokens, Workload


class Host:
    def __init__(self) -> None:
        self._runner = None

    def load(self, program: str, **options: object) -> None:
        module = importlib.import_module(f".engines.{RUNNER_MODULES[program]}", __package__)
        self._runner = module.Runner(**options)

    def run(self, workload: dict, seed: int) -> float:
        return Workload(**workload).run(self._runner.generate, seed)

    def answer(self, prompt: Tokens, samples: int, seed: int) -> tuple[int, float]:
        """The tokens that it wrote, and the wall time."""
        start, sampling = time.perf_counter(), replace(ON_REAL_TEXT, seed=seed)
        (answers,) = self._runner.generate([prompt], samples, MAX_ANSWER_TOKENS, sampling)
        return sum(map(len, answers)), time.perf_counter() - start

    def memory(self) -> dict[str, int]:
        peak_unit = 1 if sys.platform == "darwin" else 1024
        return {
            "resident_bytes": psutil.Process().memory_info().rss,
            "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * peak_unit,
        }

    def describe(self) -> dict[str, object]:
        return self._runner.describe()

    def save_reference(
        self, model: str, text_file: str, count: int, length: int, file: str
    ) -> None:
        passages = divergence.read_passages(model, Path(text_file), count, length)
        divergence.save_reference(self._runner.logits, passages, Path(file))

    def compare(self, file: str) -> dict[str, float]:
        return divergence.compare(self._runner.logits, Path(file))

    def serve(self) -> None:
        # Libraries print what they like, so replies get the real stdout to themselves.
        replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            for line in sys.stdin:
                method, arguments = json.loads(line)
                print(json.dumps(getattr(self, method)(**arguments)), file=replies, flush=True)
        finally:
            if self._runner is not None:
                self._runner.close()


if __name__ == "__main__":
    Host().serve()
