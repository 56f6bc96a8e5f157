"""What `/health` and `/metrics` report."""

import time
from collections.abc import Callable, Iterable, Iterator

from fastapi.responses import Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from scaffold_cpu import LLM, EngineError

from .jobs import Admission
from .wire import ApiError

# Far longer than one step of any model that a CPU can serve.
_STUCK_SECONDS = 300.0
_PREFIX = "scaffold_cpu_"
_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 25, 60, 150, 600)
# By the name that each has in `EngineStats`.
_ENGINE_GAUGES = {
    "running": "Samples in the batch.",
    "waiting": "Samples in the engine's queue.",
    "kv_pages_in_use": "KV cache pages held by live requests.",
}
_ENGINE_COUNTERS = {
    "prefill_tokens": "Prompt tokens computed.",
    "cached_tokens": "Prompt tokens reused.",
    "generated_tokens": "Tokens generated.",
    "replayed_tokens": "Tokens taken from the sample store.",
    "drafted_tokens": "Guesses at later tokens that were computed.",
    "accepted_tokens": "Guesses that were right.",
    "preemptions": "Samples put back in the queue for lack of KV cache.",
}


class Health:
    """That of all the engines: the model's, and those that its strategies use."""

    def __init__(self, llms: Iterable[LLM], clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # How many tokens each had computed, if it was busy, and since when.
        self._progress: dict[LLM, tuple[int | None, float]] = dict.fromkeys(llms, (None, 0.0))

    def fault(self) -> ApiError | None:
        """The 503 to give, if an engine is dead, or has work and has long done none of it."""
        return next(filter(None, map(self._fault_of, self._progress)), None)

    def require(self) -> None:
        if (fault := self.fault()) is not None:
            raise fault

    def _fault_of(self, llm: LLM) -> ApiError | None:
        try:
            stats = llm.stats()
        except EngineError as error:
            return ApiError(503, str(error), code="engine_stopped")
        tokens = stats.prefill_tokens + stats.generated_tokens if stats.running else None
        before, since = self._progress[llm]
        if tokens is None or tokens != before:
            self._progress[llm] = tokens, self._clock()
        elif (seconds := self._clock() - since) > _STUCK_SECONDS:
            message = f"the engine has computed no token for {seconds:.0f} seconds"
            return ApiError(503, message, code="engine_stuck")
        return None


class Metrics(Collector):
    def __init__(self, llm: LLM, admission: Admission, health: Health) -> None:
        self._health = health
        self._llm = llm
        self._admission = admission
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._requests = Counter(
            f"{_PREFIX}requests", "Requests ended.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            f"{_PREFIX}request_seconds",
            "Time from a request's arrival to the end of its reply.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )

    def observe(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    async def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        try:
            stats = self._llm.stats()
        except EngineError:
            stats = None
        yield _gauge("up", "1 while /health gives 200.", self._health.fault() is None)
        yield _gauge("queued_choices", "Choices running or waiting.", self._admission.choices)
        if stats is None:
            return
        # Not `kv_pages_total`: to Prometheus, that suffix means a counter.
        yield _gauge("kv_pages_limit", "KV cache pages in all.", stats.kv_pages_total)
        for name, meaning in _ENGINE_GAUGES.items():
            yield _gauge(name, meaning, getattr(stats, name))
        for name, meaning in _ENGINE_COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, meaning, getattr(stats, name))


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, meaning, value)
