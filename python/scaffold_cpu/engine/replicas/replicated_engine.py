"""Several replicas behind the interface of one engine."""

import atexit
import logging
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from scaffold_cpu._native import EngineError, Request, RequestError
from scaffold_cpu.records import EngineStats, GenerationStep, ModelInfo, require_positive

from ..identity import LoadedModel
from ..options import EngineOptions
from ..protocol import Outbox
from .prefix_router import PrefixRouter
from .replica import ReplayableRequest

if TYPE_CHECKING:
    from .ray_actors import Actor

_log = logging.getLogger("scaffold_cpu")

_JOIN_SECONDS = 5.0
# A replica that dies this often, from a lack of memory for example, would die again.
MAX_RESTARTS = 3
# The statistics that describe the present, of which a lost replica has none.
_NO_GAUGES: dict[str, Any] = dict.fromkeys(
    ("running", "waiting", "kv_pages_in_use", "kv_pages_total", "num_threads"), 0
)


@dataclass
class Link:
    """What is known of one replica, and what it has yet to be told."""

    index: int
    actor: "Actor"
    stats: EngineStats
    alive: bool = True
    restarts: int = 0
    is_given_up: bool = False
    earlier: EngineStats | None = None
    """What its lost processes had counted."""
    requests: dict[int, ReplayableRequest] = field(default_factory=dict)
    unsent: dict[int, bytes] = field(default_factory=dict)
    unsent_cancels: set[int] = field(default_factory=set)

    def report(self, stats: EngineStats) -> None:
        self.stats = stats if self.earlier is None else _sum([stats, self.earlier])


class ReplicatedEngine:
    """Gives each request to a replica, and to another if that one is lost, which is restarted.

    One thread talks to each replica, so no caller waits on the network. The price is that a
    replica's refusal of a request arrives as an error step.
    """

    def __init__(self, count: int, options: EngineOptions) -> None:
        try:
            from .ray_actors import running_actors
        except ImportError as error:
            raise ImportError(
                f'replicas need the ray extra: pip install ".[ray]" ({error})'
            ) from error
        self._pid = os.getpid()
        self._cleanup = ExitStack()
        actors = self._cleanup.enter_context(running_actors(count, options))
        self.links = [Link(index, actor, actor.loaded.stats) for index, actor in enumerate(actors)]
        caches = options.enable_prefix_caching is not False
        pages = [link.stats.kv_pages_total if caches else 0 for link in self.links]
        self._router = PrefixRouter(self.model_info().kv_page_tokens, pages)
        self._outbox = Outbox()
        self._stopped: str | None = None
        self._changed = threading.Condition()
        self._threads = [
            threading.Thread(
                target=self._serve, args=[link], name="scaffold_cpu-replica", daemon=True
            )
            for link in self.links
        ]
        for thread in self._threads:
            thread.start()
        # Registered after Ray's own handler, so that it runs while Ray is still up.
        atexit.register(self.shutdown)

    def model_info(self) -> ModelInfo:
        """That of the replica with the smallest cache."""
        infos = (link.actor.loaded.model_info for link in self.links)
        return min(infos, key=lambda info: info.kv_tokens)

    def submit(self, requests: Sequence[Request]) -> None:
        accepted = list(map(ReplayableRequest, requests))
        with self._changed:
            self._raise_if_stopped()
            for request in accepted:
                self._assign(request)
            self._changed.notify_all()

    def want(self, request_id: int, steps: float) -> None:
        """Replicas compute every request without waiting to be asked."""

    def pull_tokens(self, timeout: float | None) -> list[GenerationStep]:
        return self._outbox.take(timeout)

    def cancel(self, request_id: int) -> None:
        with self._changed:
            for link in self.links:
                if request_id not in link.requests:
                    continue
                if link.alive:
                    link.requests[request_id].cancelled = True
                    link.unsent_cancels.add(request_id)
                else:  # The replica is restarting, and a cancel must not wait for that.
                    del link.unsent[request_id]
                    self._outbox.put(link.requests.pop(request_id).end())

    def stats(self) -> EngineStats:
        with self._changed:
            self._raise_if_stopped()
            total = _sum([link.stats for link in self.links])
            unsent = sum(len(link.unsent) for link in self.links)
        return replace(total, waiting=total.waiting + unsent)

    def shutdown(self) -> None:
        if os.getpid() != self._pid:  # A forked child's exit must not kill its parent's replicas.
            return
        with self._changed:
            self._stop("the engine was shut down")
            threads, self._threads = self._threads, []
        if not threads:
            return
        atexit.unregister(self.shutdown)
        with self._cleanup:
            # Killing them first ends the calls that the threads are waiting on.
            for link in self.links:
                link.actor.kill()
            for thread in threads:
                if thread is not threading.current_thread():
                    thread.join(_JOIN_SECONDS)

    def _raise_if_stopped(self) -> None:
        if self._stopped is not None:
            raise EngineError(self._stopped)

    def _assign(self, request: ReplayableRequest) -> None:
        # With none alive, a request waits for one that is starting again.
        links = [link for link in self.links if link.alive] or self._hopeful_links()
        loads = {link.index: len(link.requests) for link in links}
        link = self.links[self._router.choose(request.prompt, loads)]
        self._router.remember(link.index, request.prompt)
        link.requests[request.id] = request
        link.unsent[request.id] = request.data

    def _hopeful_links(self) -> list[Link]:
        return [link for link in self.links if not link.is_given_up]

    def _serve(self, link: Link) -> None:
        while not (self._stopped or link.is_given_up):
            try:
                if link.alive:
                    self._exchange(link)
                else:
                    self._restart(link)
            except Exception as error:
                self._lose(link, str(error))
        if link.is_given_up:
            link.actor.kill()

    def _exchange(self, link: Link) -> None:
        with self._changed:
            self._changed.wait_for(lambda: link.requests or link.unsent_cancels or self._stopped)
            if self._stopped:
                return
            requests, link.unsent = link.unsent, {}
            cancels, link.unsent_cancels = link.unsent_cancels, set()
        self._deliver(link, *link.actor.exchange(list(requests.values()), cancels))

    def _restart(self, link: Link) -> None:
        link.restarts += 1
        link.actor.restart()
        with self._changed:
            link.alive = True
            link.report(link.actor.loaded.stats)
            for other in self.links:
                if not other.alive:
                    self._move_requests(other)
        _log.info("replica %d runs again, as process %d", link.index, link.actor.loaded.pid)

    def _deliver(self, link: Link, steps: list[GenerationStep], stats: EngineStats) -> None:
        with self._changed:
            if self._stopped:
                return
            link.report(stats)
            admitted = []
            for sent in steps:
                request = link.requests.get(sent.request_id)
                if request is None or (step := request.admit(sent)) is None:
                    continue
                admitted.append(step)
                if step.is_final:
                    # A search will extend this text, which only this replica has cached.
                    self._router.remember(link.index, request.tokens_of(step.index))
                if request.finished:
                    del link.requests[request.id]
                    if not sent.is_final:  # The replay went astray, and is still running.
                        link.unsent_cancels.add(request.id)
            self._outbox.put(admitted)

    def _lose(self, link: Link, cause: str) -> None:
        with self._changed:
            if self._stopped:
                return
            link.alive, link.is_given_up = False, link.restarts == MAX_RESTARTS
            link.stats = link.earlier = replace(link.stats, **_NO_GAUGES)
            self._router.forget(link.index)
            if not self._hopeful_links():
                self._stop(
                    f"every replica is lost, after {MAX_RESTARTS} restarts each. "
                    f"The last one: {cause}"
                )
                return
            fate = "is given up" if link.is_given_up else "is started again"
            message = "replica %d is lost and %s, and its %d requests run again: %s"
            _log.warning(message, link.index, fate, len(link.requests), cause)
            self._move_requests(link)

    def _move_requests(self, link: Link) -> None:
        requests, link.requests, link.unsent = link.requests, {}, {}
        link.unsent_cancels = set()
        for request in requests.values():
            if request.cancelled:
                self._outbox.put(request.end())
            else:
                request.restart()
                self._assign(request)
        self._changed.notify_all()

    def _stop(self, cause: str) -> None:
        self._stopped = self._stopped or cause
        for link in self.links:
            requests, link.requests = link.requests, {}
            for request in requests.values():
                self._outbox.put(request.end(EngineError(cause)))
        self._outbox.close(self._stopped)
        self._changed.notify_all()


def start_replicas(options: EngineOptions) -> LoadedModel:
    address = options.ray_address
    require_positive(replicas=options.replicas)
    if address is not None and not (isinstance(address, str) and address):
        raise RequestError(f"address must be text such as 'host:6379', not {address!r}")
    if options.tensor_parallel_size not in (None, 1):
        raise RequestError("a replica is one process, so tensor_parallel_size cannot apply")
    # First, so that a mistake costs no wait for Ray.
    tokenizer = options.load_tokenizer()
    engine = ReplicatedEngine(options.replicas or 1, options)
    identities = [link.actor.loaded.identity for link in engine.links]
    return LoadedModel(engine, tokenizer, options, identities)


def _sum(parts: list[EngineStats]) -> EngineStats:
    counts = {
        name: sum(getattr(p, name) for p in parts) for name in vars(parts[0]) if name != "isa"
    }
    return EngineStats(**counts, isa="+".join(sorted({part.isa for part in parts})))
