"""One replica: an engine behind the few calls that a Ray actor answers."""

import os
import socket
import time
from dataclasses import replace
from typing import NamedTuple

from scaffold_cpu import _native
from scaffold_cpu._native import EngineError, Request, RequestError
from scaffold_cpu.records import EngineStats, GenerationStep, ModelInfo, PromptReport

from ..identity import Identity, load_model
from ..options import EngineOptions
from ..protocol import Engine, final_step

# A call for every token would take a good part of a core, so steps are collected for this long.
_COLLECT_SECONDS = 0.05


class ReplicaInfo(NamedTuple):
    host: str
    pid: int
    model_info: ModelInfo
    stats: EngineStats
    identity: Identity | None = None


class Replica:
    def __init__(self) -> None:
        self._engine: Engine
        self._unfinished_samples = 0

    def load(self, options: EngineOptions, cpus: int) -> ReplicaInfo:
        if options.num_threads is None:
            # Ray's CPUs include hyperthreads, which the engine does not gain from.
            options = replace(options, num_threads=min(cpus, _native.machine_info()[1]))
        self._engine, _, _, (identity,) = load_model(options.locate(), options)
        info, stats = self._engine.model_info(), self._engine.stats()
        return ReplicaInfo(socket.gethostname(), os.getpid(), info, stats, identity)

    def exchange(
        self, requests: list[bytes], cancels: set[int]
    ) -> tuple[list[GenerationStep], EngineStats]:
        """Start some requests, cancel others, and report what has happened since last time."""
        steps: list[GenerationStep] = []
        for request in map(Request.from_bytes, requests):
            try:
                self._engine.submit([request])
                self._unfinished_samples += request.n
            except RequestError as error:
                steps += (final_step(request.id, index, error) for index in range(request.n))
        for request_id in cancels:
            self._engine.cancel(request_id)
        deadline = time.monotonic() + _COLLECT_SECONDS
        while self._unfinished_samples and (remaining := deadline - time.monotonic()) > 0:
            steps += (pulled := self._engine.pull_tokens(remaining))
            if ended := sum(step.is_final for step in pulled):
                self._unfinished_samples -= ended
                break
        # A dead engine raises here, so its error steps are dropped and the requests can move.
        return steps, self._engine.stats()


class ReplayableRequest:
    """A request that can start again on another replica without its caller noticing.

    It gives the same tokens there, so a second run just skips those already delivered.
    """

    def __init__(self, request: Request) -> None:
        self.id, self.prompt, self.data = request.id, request.prompt, request.to_bytes()
        self.cancelled = False
        self._unfinished = set(range(request.n))
        self._delivered: dict[int, list[int | None]] = {}
        self._replayed: dict[int, int] = {}
        self._has_reported_prompt = False

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def tokens_of(self, index: int) -> list[int]:
        """The prompt and what one sample has added to it."""
        return self.prompt + [token for token in self._delivered[index] if token is not None]

    def restart(self) -> None:
        self._replayed.clear()

    def admit(self, step: GenerationStep) -> GenerationStep | None:
        """The step as the caller should see it, or None if it is a repeat."""
        if step.index not in self._unfinished:
            return None
        delivered = self._delivered.setdefault(step.index, [])
        position = self._replayed.get(step.index, 0)
        self._replayed[step.index] = position + 1
        if position == len(delivered):
            delivered.append(step.token_id)
        elif step.token_id == delivered[position] and not step.is_final:
            return None
        elif step.finish_reason not in ("cancelled", "error"):
            cause = "a replica was lost, and the next one did not repeat the request's tokens"
            error = EngineError(f"{cause}: do their CPUs or builds differ?")
            step = final_step(self.id, step.index, error)
        if step.cached_tokens is not None:
            if self._has_reported_prompt:
                step = replace(step, **PromptReport()._asdict())
            self._has_reported_prompt = True
        if step.is_final:
            self._unfinished.remove(step.index)
        return step

    def end(self, error: EngineError | None = None) -> list[GenerationStep]:
        """A final step for each unfinished sample. Without an error, they are cancelled."""
        return [final_step(self.id, index, error) for index in sorted(self._unfinished)]
