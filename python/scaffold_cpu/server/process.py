"""The server's socket and its connections, from the start to the drain."""

import asyncio
import ipaddress
import logging
import signal
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import HANDLED_SIGNALS

from scaffold_cpu.scaffolding import Setup

from .app import create_app
from .jobs import Threads
from .monitoring import Health
from .settings import ServerSettings
from .strategy import StrategyRunner

_UNSENT_BYTES = 64 << 10
_PROBES = 3
# Linux refuses intervals of many hours.
_LONGEST_PROBE_SECONDS = 3600
_log = logging.getLogger(__name__)

# Tokens that may queue up for a client that is not reading.
MAX_BACKLOG = 1 << 15
_CHECK_SECONDS = 1.0
_NO_LINGERING = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)


def _bind(host: str, port: int) -> socket.socket:
    """Take the address without listening yet, so that a busy port is known before a long load."""
    listener = None
    try:
        # The protocol must be explicit, or asyncio leaves Nagle's delay on each streamed token.
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        listener = socket.socket(family, kind, protocol)
        # On Windows, `SO_REUSEADDR` would let two servers share the port.
        reuse = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
        listener.setsockopt(socket.SOL_SOCKET, reuse, 1)
        listener.bind(address)
    except OSError as error:
        if listener is not None:
            listener.close()
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def run_server(settings: ServerSettings, setup: Setup, host: str, port: int) -> None:
    with _bind(host, port) as listener, setup.worker() as worker:
        if not (settings.allowed_hosts or _is_loopback(listener)):
            settings = replace(settings, allowed_hosts=None)  # It may have any name out there.
        setup.plain_sampling(worker)
        threads = Threads()
        with closing(StrategyRunner(setup, worker, threads)) as strategies:
            health = Health(strategies.engines())
            app = create_app(worker.llm, settings, setup, strategies, threads, health)
            _serve(listener, app, settings)


def _serve(listener: socket.socket, app: Any, settings: ServerSettings) -> None:
    """Serve until SIGTERM, Ctrl-C or Ctrl-Break, and then until the requests in flight end."""
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            http=cast(Any, partial(Connection, timeout=settings.client_timeout)),
            lifespan="off",
            ws="none",
            log_level="warning",
            server_header=False,
            # uvicorn's 5 seconds are also when clients drop an idle connection, and the two race.
            timeout_keep_alive=settings.client_timeout,
            timeout_graceful_shutdown=settings.drain_seconds,
        )
    )
    # After a drain, uvicorn raises the signal again for this handler. The default one would
    # kill the process, and report a failure.
    for number in set(HANDLED_SIGNALS) - {signal.SIGINT}:
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    _watch_clients(listener, settings.client_timeout)
    listener.listen()
    _announce(listener, settings)
    server.run([listener])


def _watch_clients(listener: socket.socket, seconds: int) -> None:
    """Connections inherit these options."""
    # Keep-alive probes find a client whose host has vanished without closing.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    interval = min(max(1, seconds // (_PROBES + 1)), _LONGEST_PROBE_SECONDS)
    options = {"TCP_KEEPIDLE": interval, "TCP_KEEPINTVL": interval, "TCP_KEEPCNT": _PROBES}
    options["TCP_KEEPALIVE"] = interval  # macOS's name for the first.
    # The kernel would take megabytes for a client that reads nothing, and so hide that from us.
    options["TCP_NOTSENT_LOWAT"] = _UNSENT_BYTES
    for name, value in options.items():
        if hasattr(socket, name):
            with suppress(OSError):  # A sandbox may lack an option. The timeouts still apply.
                listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _announce(listener: socket.socket, settings: ServerSettings) -> None:
    host, port = listener.getsockname()[:2]
    if settings.api_key is None and not _is_loopback(listener):
        print("scaffold-cpu: warning: open to the network with no --api-key", file=sys.stderr)
    authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    print(f"Serving {settings.model_name!r} at http://{authority}/v1", flush=True)


class Connection(H11Protocol):
    """A client has `timeout` seconds to send a request, and as many in all to hold up its reply.

    The second is a sum, or a client could go on for ever by reading a little now and then.
    Routes find this object as `request.state.connection`.
    """

    def __init__(self, *, timeout: float, app_state: dict[str, Any], **uvicorns: Any) -> None:
        super().__init__(app_state={**app_state, "connection": self}, **uvicorns)
        self.backlog: Callable[[], int] = _no_backlog
        """How many tokens of the reply wait to be written. A route sets it."""
        self._timeout = self._seconds_left = timeout
        self._request_timer: asyncio.TimerHandle | None = None
        self._reply_timer: asyncio.TimerHandle | None = None
        self._blocked_since = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Even one unsent byte would keep a closing connection open.
        transport.set_write_buffer_limits(0)
        self._time_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._request_timer, self._reply_timer)):
            timer.cancel()
        self.backlog = _no_backlog

    def handle_events(self) -> None:
        super().handle_events()
        self._time_request()

    def on_response_complete(self) -> None:
        self.backlog = _no_backlog
        super().on_response_complete()
        self._time_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._blocked_since = self.loop.time()
        self._check_reader_later(self._seconds_left)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._seconds_left -= self.loop.time() - self._blocked_since
        if self._reply_timer is not None:
            self._reply_timer.cancel()

    def _time_request(self) -> None:
        is_awaited = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        if is_awaited and self._request_timer is None:
            self._request_timer = self.loop.call_later(self._timeout, self._give_up_request)
        elif not is_awaited and self._request_timer is not None:
            self._request_timer.cancel()
            self._request_timer, self._seconds_left = None, self._timeout

    def _give_up_request(self) -> None:
        # The last reply may still be on its way out. That has its own time.
        self.transport.close()

    def _check_reader_later(self, seconds_left: float) -> None:
        delay = min(seconds_left, _CHECK_SECONDS)
        self._reply_timer = self.loop.call_later(delay, self._check_reader)

    def _check_reader(self) -> None:
        left = self._seconds_left - (self.loop.time() - self._blocked_since)
        if left > 0 and self.backlog() <= MAX_BACKLOG:
            self._check_reader_later(left)
            return
        lag = f"{MAX_BACKLOG} tokens" if left > 0 else f"{self._timeout:g} seconds"
        _log.warning("dropped a client that fell %s behind in reading its reply", lag)
        # Reset the connection, so that the kernel drops the unsent bytes too.
        with suppress(OSError):
            client = self.transport.get_extra_info("socket")
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGERING)
        self.transport.abort()


def _no_backlog() -> int:
    return 0
