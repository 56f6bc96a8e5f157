"""Connects to Ray, starts replicas as its actors, and calls them with a time limit."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from scaffold_cpu import _native
from scaffold_cpu._native import EngineError, ModelLoadError, RequestError
from scaffold_cpu.records import require_positive

from ..options import EngineOptions
from ..peers import TIMEOUT_VARIABLE, Stopwatch, peer_timeout, share_of_cores
from .replica import Replica, ReplicaInfo

_log = logging.getLogger("scaffold_cpu")

_WAIT_SLICE_SECONDS = 0.5
# Starting Python on a busy machine is slow, and loading may include a download.
_START_SECONDS = 60.0
_LOAD_SECONDS = 3600.0
_CONNECT_SECONDS = 10.0
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Despite its name, this holds on Linux too. Without it Ray listens on every interface, and finds
# its own address by opening a socket towards a public DNS server.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Even with reports and dashboard off, Ray's head asks three clouds' metadata services over plain
# HTTP where it runs, and has no setting for that. A proxy without a host makes `requests` refuse
# before it opens a socket.
_NO_METADATA_PROBES = {"http_proxy": "http://", "no_proxy": "localhost,127.0.0.1,::1"}


class Actor:
    """The caller's end of one `Replica`. Any failure of it is an `EngineError`."""

    loaded: ReplicaInfo

    def __init__(self, reserved_cpus: int, timeout: float, load_arguments: tuple[Any, ...]) -> None:
        self._reserved_cpus = reserved_cpus
        self._timeout = timeout
        self._load_arguments = load_arguments
        # Orders a restart and a kill, so that no process outlives the kill.
        self._lock = threading.Lock()
        self._is_killed = False
        self._handle = self._spawn()

    def exchange(self, requests: list[bytes], cancels: set[int]) -> Any:
        """What `Replica.exchange` gives."""
        return _result(self._call("exchange", requests, cancels), self._timeout)

    def restart(self) -> None:
        """Replace the process with a new one, and wait until that has loaded the same model."""
        with self._lock:
            if self._is_killed:
                raise EngineError("the replica was shut down")
            self._end_process()
            self._handle = self._spawn()
        before = self.loaded
        _result(self._call("__ray_ready__"), max(self._timeout, _START_SECONDS))
        loaded = self._await_load(self._start_load())
        # A sample store goes on filing this replica's samples under its first identity.
        if loaded.identity != before.identity:
            raise EngineError("it came back with other weights, or on another kind of CPU")
        self.loaded = loaded

    def kill(self) -> None:
        with self._lock:
            self._is_killed = True
            self._end_process()

    def _spawn(self) -> Any:
        _require_ray()
        return ray.remote(Replica).options(num_cpus=self._reserved_cpus).remote()

    def _end_process(self) -> None:
        if ray.is_initialized():
            ray.kill(self._handle)

    def _start_load(self) -> Any:
        return self._call("load", *self._load_arguments)

    def _await_load(self, load: Any) -> ReplicaInfo:
        loaded: ReplicaInfo = _result(load, max(self._timeout, _LOAD_SECONDS))
        return loaded

    def _call(self, method: str, *arguments: Any) -> Any:
        _require_ray()
        return getattr(self._handle, method).remote(*arguments)


@contextmanager
def running_actors(count: int, options: EngineOptions) -> Iterator[list[Actor]]:
    """`count` replicas with the model loaded, which are killed afterwards."""
    timeout, threads = peer_timeout(), options.num_threads
    if threads is not None:
        require_positive(num_threads=threads)
    with ExitStack() as stack:
        if stack.enter_context(use_ray(options.ray_address, local_cpus=count)):
            options.locate()  # One download, with one progress bar, for all of them.
            cores = _native.machine_info()[1]
            shares = [share_of_cores(cores, count, index) for index in range(count)]
            # Our own Ray reserves no CPUs, so that a scorer can share cores with a generator.
            reserved = 0
        else:
            reserved = cpus_per_replica(_cpus_of_nodes(), count, threads)
            shares = [reserved] * count
        actors = [Actor(reserved, timeout, (options.absolute(), share)) for share in shares]
        for actor in actors:
            stack.callback(actor.kill)
        _await_placement(actors, reserved, max(timeout, _START_SECONDS))
        loads = [actor._start_load() for actor in actors]
        for index, (actor, load) in enumerate(zip(actors, loads, strict=True)):
            host, pid, _, stats, _ = actor.loaded = actor._await_load(load)
            message = "replica %d runs on %s as process %d with num_threads=%d"
            _log.info(message, index, host, pid, stats.num_threads)
        yield actors


def cpus_per_replica(nodes: list[int], count: int, threads: int | None) -> int:
    """`threads`, or else the most that lets `count` replicas fit on nodes with these CPUs."""
    for cpus in [threads] if threads else range(max(nodes, default=0), 0, -1):
        if sum(node // cpus for node in nodes) >= count:
            return cpus
    raise RequestError(
        f"{count} replicas with num_threads={threads or 1} do not fit on Ray's nodes, "
        f"whose CPUs number {nodes}"
    )


def _cpus_of_nodes() -> list[int]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]


def _await_placement(actors: list[Actor], cpus: int, timeout: float) -> None:
    try:
        _result([actor._call("__ray_ready__") for actor in actors], timeout)
    except EngineError as error:
        raise ModelLoadError(
            f"Ray could not start {len(actors)} replicas that reserve {cpus} CPUs each. Are that "
            f"many free, and is scaffold_cpu installed on every node? ({error})"
        ) from error


def _require_ray() -> None:
    # Any call to Ray after its shutdown would start a new one.
    if not ray.is_initialized():
        raise EngineError("Ray was shut down")


def _result(reference: Any, timeout: float) -> Any:
    stopwatch = Stopwatch()
    while stopwatch.read() < timeout:
        _require_ray()
        try:
            return ray.get(reference, timeout=_WAIT_SLICE_SECONDS)
        except GetTimeoutError:
            continue
        except RayTaskError as error:
            if isinstance(error.cause, RequestError | ModelLoadError | EngineError):
                raise error.cause from None
            raise EngineError(f"the replica failed: {error.cause!r}") from error
        except RayError as error:
            raise EngineError(" ".join(str(error).split())) from error
    raise EngineError(f"no answer for {timeout:g} seconds ({TIMEOUT_VARIABLE} sets this limit)")


class _RayConnection:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._address: str | None = None

    @contextmanager
    def use(self, address: str | None, local_cpus: int) -> Iterator[bool]:
        """Connect, and yield whether Ray is a local one of our own. The last user disconnects.

        A connection that the program made itself is used as it is, and left open.
        """
        with self._lock:
            is_ours = self._users > 0 or not ray.is_initialized()
            if address is not None and ray.is_initialized() and address != self._address:
                raise RequestError(
                    f"this process is connected to Ray already, so it cannot join {address}: "
                    "leave out the address"
                )
            if not ray.is_initialized():
                self._connect(address, local_cpus)
            self._users += is_ours
            is_private = is_ours and self._address is None
        try:
            yield is_private
        finally:
            with self._lock:
                self._users -= is_ours
                if is_ours and self._users == 0:
                    self._address = None
                    handler = signal.getsignal(signal.SIGTERM)
                    ray.shutdown()
                    _handle_sigterm(signal.SIG_DFL if handler is _exit_cleanly else handler)

    def _connect(self, address: str | None, local_cpus: int) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        try:
            if address is None:
                _start_local(local_cpus)
            else:
                _join(address)
        finally:
            # Ray's own handler dumps a native stack, and ends Ray under the threads that use it.
            _handle_sigterm(handler)
        if handler is signal.SIG_DFL:
            _handle_sigterm(_exit_cleanly)
        self._address = address


use_ray = _RayConnection().use


def _handle_sigterm(handler: Any) -> None:
    # None is a handler that was set outside Python.
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _exit_cleanly(number: int, frame: object) -> NoReturn:
    """Unwind, so that Ray's processes are stopped, and end with the status of this signal."""
    signal.signal(number, signal.SIG_DFL)
    raise SystemExit(128 + number)


def _start_local(cpus: int) -> None:
    with _settings(_NO_REPORTS | _LOOPBACK | _NO_METADATA_PROBES):
        ray.init(
            "local",
            num_cpus=cpus,
            # Stated counts switch off detection, which for TPUs asks a metadata service.
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


def _join(address: str) -> None:
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.port is not None:
        # Ray would go on trying for minutes.
        try:
            socket.create_connection((url.hostname, url.port), _CONNECT_SECONDS).close()
        except OSError as error:
            raise ConnectionError(f"no Ray answers at {address}: {error}") from error
    is_here = url.hostname in ("localhost", "127.0.0.1", "::1")
    with _settings(_NO_REPORTS | (_LOOPBACK if is_here else {})):
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)


@contextmanager
def _settings(variables: dict[str, str]) -> Iterator[None]:
    """Set variables for Ray and the processes that it starts, but not for the rest of ours."""
    before = {name: os.environ.get(name) for name in variables}
    clusters_allowed = ray_constants.ENABLE_RAY_CLUSTER
    follows_uv = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    os.environ.update(variables)
    # Under `uv run`, Ray would pack the working directory, and build an environment from it.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    if _LOOPBACK.items() <= variables.items():
        # This process read the variable when it imported Ray.
        ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = clusters_allowed
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = follows_uv
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
