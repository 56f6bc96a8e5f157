"""An engine that replays what was computed before, and computes only the rest."""

import hashlib
import math
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from scaffold_cpu._native import (
    MAX_UNFINISHED_SAMPLES,
    EngineError,
    Request,
    RequestError,
    refuse_forked_child,
)
from scaffold_cpu.records import EngineStats, GenerationStep, ModelInfo

from ..identity import Identity, LoadedModel
from ..protocol import Engine, Outbox, final_step
from .database import Database
from .record import KEY_BYTES, RepeatableRequest, SampleRecord
from .samples import Cursor, Replay, SampleTable, SharedSample

_JOIN_SECONDS = 10.0


def with_store(model: LoadedModel, database: Database) -> Engine:
    """The model's engine as it is, with a warning, if no one identity describes it."""
    known = [identity for identity in model.identities if identity is not None]
    if len(known) < len(model.identities):
        database.warn("it is not used, because the model's files changed while they were loaded")
    elif differing := [name for name in known[0] if any(i[name] != known[0][name] for i in known)]:
        database.warn(f"it is not used, because the replicas differ in {', '.join(differing)}")
    else:
        database.open(str(known[0]["arithmetic"]))
        return StoredEngine(model.engine, database, known[0])
    return model.engine


class StoredEngine:
    """One thread reads the inner engine and writes the file. Another submits and cancels.

    A request that is not repeatable passes through, and so do its steps.
    """

    def __init__(self, inner: Engine, database: Database, identity: Identity) -> None:
        self.inner, self._database, self._pid = inner, database, os.getpid()
        self._identity = hashlib.sha256(ascii(sorted(identity.items())).encode()).digest()
        self._info = inner.model_info()
        # A SimpleQueue takes no lock, so a finaliser may cancel on a thread that holds ours.
        self._chores: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._table = SampleTable(
            start=lambda request: self._chores.put(partial(self._start, request)),
            stop=lambda request_id: self._chores.put(partial(inner.cancel, request_id)),
        )
        self._outbox = Outbox()
        self._lock = threading.Lock()
        self._stopped: str | None = None
        self._threads = [
            threading.Thread(target=self._guard, args=[job], name="scaffold_cpu-store", daemon=True)
            for job in (self._do_chores, self._pump)
        ]
        for thread in self._threads:
            thread.start()

    def model_info(self) -> ModelInfo:
        return self._info

    def submit(self, requests: Sequence[Request]) -> None:
        refuse_forked_child()
        if self._table.unfinished + sum(request.n for request in requests) > MAX_UNFINISHED_SAMPLES:
            raise RequestError(
                f"the queue is full: at most {MAX_UNFINISHED_SAMPLES} samples may be unfinished"
            )
        repeatables = [RepeatableRequest.of(each, self._identity, self._info) for each in requests]
        samples: dict[bytes, SharedSample] = {}
        # Whatever the engine has never accepted goes to it now, together, so that it can refuse.
        new: dict[Request, SharedSample | None] = {}
        for request, repeatable in zip(requests, repeatables, strict=True):
            new.update(
                [(request, None)] if repeatable is None else self._look_up(repeatable, samples)
            )
        started = {request.id: sample for request, sample in new.items() if sample}
        self._table.owners.update(started)
        try:
            # Without the lock, since a grammar is slow to compile.
            self.inner.submit(list(new))
        except BaseException:
            for request_id in started:
                self._table.owners.pop(request_id, None)
                self.inner.cancel(request_id)
            raise
        with self._changing():
            if self._stopped is not None:
                raise EngineError(self._stopped)
            are_new = set(started.values())
            for repeatable in filter(None, repeatables):
                read = [samples[key] for key in repeatable.keys]
                # Steps are wanted by the request, which does not say of which sample.
                waits = repeatable.request.on_demand and len(read) == 1
                runs_ahead = not waits or read[0] in are_new
                self._table.add(Replay(repeatable, 0 if waits else math.inf, runs_ahead), read)

    def want(self, request_id: int, steps: float) -> None:
        replay = self._table.replays.get(request_id)
        if replay is not None and steps > replay.wanted:
            self._serve(replay, steps)

    def pull_tokens(self, timeout: float | None) -> list[GenerationStep]:
        refuse_forked_child()
        return self._outbox.take(timeout)

    def cancel(self, request_id: int) -> None:
        refuse_forked_child()
        if (replay := self._table.replays.get(request_id)) is None:
            self.inner.cancel(request_id)
        else:
            replay.cancelled = True
            self._chores.put(partial(self._serve, replay))

    def stats(self) -> EngineStats:
        return replace(self.inner.stats(), replayed_tokens=self._table.replayed_tokens)

    def shutdown(self) -> None:
        if os.getpid() != self._pid:
            return
        # The collector can bring one of our own threads here, perhaps with the lock held.
        timeout = 0 if threading.current_thread() in self._threads else _JOIN_SECONDS
        chores, pump = self._threads
        # Cancels go first, so that those samples are stored, and do not count as failed.
        self._chores.put(None)
        if timeout:
            chores.join(timeout)
        self.inner.shutdown()
        if timeout:
            pump.join(timeout)

    def _look_up(
        self, repeatable: RepeatableRequest, samples: dict[bytes, SharedSample]
    ) -> Iterator[tuple[Request, SharedSample]]:
        """Add the request's samples to `samples`, and give those that need the engine."""
        for index, key in enumerate(repeatable.keys):
            if key in samples:
                continue
            if (active := self._table.active.get(key)) is not None:
                samples[key] = active
                continue
            record = self._database.read(key[:KEY_BYTES])
            lacks_states = record is not None and bool(repeatable.request.hidden_layers)
            sample = SharedSample(key, record or SampleRecord(), lacks_states=lacks_states)
            samples[key] = sample
            if record is None or lacks_states:
                yield sample.next_request(repeatable, index), sample

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                steps, self._table.steps = self._table.steps, []
                self._outbox.put(steps)

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            # End every request, or its caller would wait for ever.
            self._end(f"the sample store's thread failed: {error!r}")
            self.inner.shutdown()

    def _do_chores(self) -> None:
        while (chore := self._chores.get()) is not None:
            with suppress(EngineError):  # The pump hears of it too, and tells everyone.
                chore()

    def _serve(self, replay: Replay, wanted: float = 0) -> None:
        with self._changing():
            replay.wanted = max(replay.wanted, wanted)
            self._table.serve_replay(replay)

    def _start(self, request: Request) -> None:
        try:
            self.inner.submit([request])
        except RequestError as error:
            # The queue may have filled since the caller's request was accepted.
            self._route([final_step(request.id, 0, error)])

    def _pump(self) -> None:
        try:
            while True:
                self._route(self.inner.pull_tokens(None))
        except EngineError as error:
            self._end(str(error))

    def _route(self, steps: list[GenerationStep]) -> None:
        table = self._table
        advanced: dict[SharedSample, None] = {}
        finished: list[SharedSample] = []
        with self._changing():
            for step in steps:
                owner = (table.owners.pop if step.is_final else table.owners.get)(
                    step.request_id, None
                )
                if owner is None:
                    table.steps.append(step)
                elif isinstance(owner, Cursor):
                    table.finish_cut(owner, step)
                else:
                    advanced[owner] = None
                    if owner.absorb(step):
                        owner.saving = True
                        finished.append(owner)
            for sample in advanced:
                table.serve_sample(sample)
        if finished:
            self._database.write({each.key[:KEY_BYTES]: each.record for each in finished})
            with self._changing():
                for sample in finished:
                    sample.saving = False
                    table.serve_sample(sample)

    def _end(self, cause: str) -> None:
        with self._changing():
            cause = self._stopped = self._stopped or cause
            self._table.fail_all(cause)
        self._chores.put(None)
        self._database.close()
        self._outbox.close(cause)
