"""The ranks of an MPI job, as the communicator that the engine calls.

MPI's blocking calls spin and never give up. So every operation here is started and then polled,
and a watchdog notices a lost rank.
"""

import functools
import math
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from mpi4py import MPI

from scaffold_cpu._native import EngineError, RequestError

from ..peers import TIMEOUT_VARIABLE, Stopwatch, peer_timeout

_BROADCAST_TAG, _OBJECT_TAG = 1, 2
# Ranks that are in step answer well within this, sooner than a sleeper would wake.
_YIELD_SECONDS = 0.005
# After that, a sleep is a share of the wait so far, which bounds the delay that it adds.
_SLEEP_SHARE = 0.05
_LONGEST_SLEEP_SECONDS = 0.02
# A yield that takes this long gave a busy process its whole time slice. A sleeper gets the core
# back sooner, so for a while a wait sleeps instead of yielding.
_CROWDED_YIELD_SECONDS = 0.001
_CROWDED_SPELL_SECONDS = 0.1
# A wait first spins this long, since even the shortest sleep puts the ranks out of step.
_SPIN_SECONDS = 0.0001


# Windows has no `sched_yield`, but there a sleep of no time does the same.
_yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))
_TAG = 0
_ALIVE, _GOODBYE = b"a", b"g"
_BEAT_SECONDS = 0.25
# Rank 0's callers get this long to hear of a loss and save their work, before the job ends.
_GRACE_SECONDS = 10.0


def world_size() -> int:
    return MPI.COMM_WORLD.size


@functools.cache
def join_world() -> "World":
    """Every rank must call this. The result lasts as long as the process."""
    return World()


class World:
    def __init__(self) -> None:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise RequestError("tensor parallelism needs MPI_THREAD_MULTIPLE, mpi4py's default")
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self._timeout = peer_timeout()
        self._poller = Poller()
        # A copy, so that the script's own messages cannot be mistaken for ours.
        self._comm, copying = MPI.COMM_WORLD.Idup()
        if not self._poller.wait(copying.Test, self._timeout):
            abort_job(self._explain_absence())
        self._watchdog = Watchdog(self._comm, self._timeout)
        # Finalisers run newest first, so this one follows that of any engine.
        weakref.finalize(self, self._watchdog.leave)
        # MPI deletes this attribute first if the script calls `MPI.Finalize()` itself.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._watchdog.leave())
        MPI.COMM_SELF.Set_attr(key, None)

    def broadcast(self, message: bytes, /) -> bytearray:
        if self.rank != 0:
            return self._receive(0, _BROADCAST_TAG)
        self._finish(self._send_to_others(message, _BROADCAST_TAG))
        return bytearray(message)

    def all_gather(self, values: bytes, /) -> bytearray:
        gathered = bytearray(len(values) * self.size)
        self._finish([self._comm.Iallgather(values, gathered)])
        return gathered

    def gather_objects(self, own: Any, *, promptly: bool = False) -> list[Any]:
        """Every rank's object, in rank order. `promptly` gives up on a live rank that is late."""
        message = pickle.dumps(own)
        sends = self._send_to_others(message, _OBJECT_TAG)
        objects = [
            own if peer == self.rank else pickle.loads(self._receive(peer, _OBJECT_TAG, promptly))
            for peer in range(self.size)
        ]
        self._finish(sends)
        return objects

    def _send_to_others(self, message: bytes, tag: int) -> list[MPI.Request]:
        others = (peer for peer in range(self.size) if peer != self.rank)
        return [self._comm.Isend(message, peer, tag) for peer in others]

    def _receive(self, peer: int, tag: int, promptly: bool = False) -> bytearray:
        status = MPI.Status()
        self._wait(lambda: self._comm.Iprobe(peer, tag, status), promptly)
        message = bytearray(status.Get_count())
        self._finish([self._comm.Irecv(message, peer, tag)])
        return message

    def _finish(self, requests: list[MPI.Request]) -> None:
        # If the wait fails, MPI may still write to the buffers, which the requests keep alive.
        self._in_flight = requests
        self._wait(lambda: MPI.Request.Testall(requests))

    def _wait(self, is_done: Callable[[], bool], promptly: bool = False) -> None:
        limit = self._timeout if promptly else math.inf
        if not self._poller.wait(is_done, limit, self._raise_if_lost):
            self._watchdog.failure = self._explain_absence()
            self._raise_if_lost()

    def _raise_if_lost(self) -> None:
        if (peer := self._watchdog.departed_peer()) is not None:
            self._watchdog.failure = f"rank {peer} has left the job"
        if self._watchdog.failure is not None:
            raise EngineError(self._watchdog.failure)

    def _explain_absence(self) -> str:
        return (
            f"the other ranks did not arrive within {self._timeout:g} seconds "
            f"({TIMEOUT_VARIABLE} sets this limit): every rank must construct the model"
        )


class Poller:
    def __init__(self) -> None:
        self._crowded_until = 0.0

    def wait(
        self,
        is_done: Callable[[], bool],
        limit: float,
        before_sleep: Callable[[], None] = lambda: None,
    ) -> bool:
        """False if `limit` seconds pass first."""
        stopwatch = Stopwatch()
        while not is_done():
            waited, now = stopwatch.read(), time.monotonic()
            if waited < _YIELD_SECONDS and now >= self._crowded_until:
                _yield_core()
                if time.monotonic() - now > _CROWDED_YIELD_SECONDS:
                    self._crowded_until = now + _CROWDED_SPELL_SECONDS
            elif waited >= limit:
                return False
            elif waited >= _SPIN_SECONDS:
                before_sleep()
                time.sleep(min(waited * _SLEEP_SHARE, _LONGEST_SLEEP_SECONDS))
        return True


def abort_job(cause: str) -> NoReturn:
    """End every rank, even one that is stopped, with a failing status."""
    print(f"scaffold_cpu, rank {MPI.COMM_WORLD.rank}: {cause}", file=sys.stderr, flush=True)
    try:
        sys.stdout.flush()
        # The launcher drops any output that it has not forwarded yet.
        time.sleep(_BEAT_SECONDS)
    finally:
        MPI.COMM_WORLD.Abort(1)
        os._exit(1)


class Watchdog:
    """Trades heartbeats between rank 0 and each other rank, until the process exits.

    They come from a thread of their own, so a slow load or a long step is never taken for a loss.
    """

    def __init__(self, comm: MPI.Intracomm, timeout: float) -> None:
        self.failure: str | None = None
        """Once set, no message can be relied on and the job is about to end."""
        self._comm = comm
        self._timeout = timeout
        peers = range(1, comm.size) if comm.rank == 0 else [0]
        self._silence = {peer: Stopwatch() for peer in peers}
        self._departures: dict[int, float] = {}
        self._sends: list[MPI.Request] = []
        self._pid = os.getpid()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._run, name="scaffold_cpu-mpi", daemon=True)
        self._thread.start()

    def departed_peer(self) -> int | None:
        """A rank that has said goodbye, long enough ago for its last message to have arrived."""
        cutoff = time.monotonic() - 2 * _BEAT_SECONDS
        return next((peer for peer, at in self._departures.copy().items() if at < cutoff), None)

    def leave(self) -> None:
        """Say goodbye and sleep until the peers do, because `MPI_Finalize` may wait by spinning."""
        if os.getpid() == self._pid:
            self._leaving.set()
            self._thread.join()

    def _run(self) -> None:
        try:
            while self.failure is None and not self._leaving.wait(_BEAT_SECONDS):
                self._send(_ALIVE, list(self._silence))
                self._listen()
            self._part()
        except MPI.Exception as error:
            self.failure = f"MPI failed: {error}"
        if self.failure is not None:
            self._leaving.wait(_GRACE_SECONDS if self._comm.rank == 0 else 0)
            abort_job(self.failure)

    def _part(self) -> None:
        if self.failure is None:
            self._send(_GOODBYE, [*self._silence, *self._departures])
        while self.failure is None and (self._silence or self._sends):
            time.sleep(_BEAT_SECONDS / 5)
            self._listen()

    def _send(self, word: bytes, peers: list[int]) -> None:
        self._sends += [self._comm.Isend(word, peer, _TAG) for peer in peers]

    def _listen(self) -> None:
        self._sends = [send for send in self._sends if not send.Test()]
        word, status = bytearray(1), MPI.Status()
        while self._comm.Iprobe(MPI.ANY_SOURCE, _TAG, status):
            self._comm.Recv(word, status.source, _TAG)
            self._silence[status.source] = Stopwatch()
            if word == _GOODBYE:
                del self._silence[status.source]
                self._departures[status.source] = time.monotonic()
        # A rank that has finished does not time rank 0, whose script may run on.
        if self._leaving.is_set() and self._comm.rank != 0:
            return
        for peer, silence in self._silence.items():
            if silence.read() > self._timeout:
                self.failure = (
                    f"rank {peer} has been silent for {self._timeout:g} seconds "
                    f"({TIMEOUT_VARIABLE} sets this limit)"
                )
