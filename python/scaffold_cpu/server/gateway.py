"""What every request passes before its route: host, key, origin, size and a watch on its client."""

import asyncio
import hmac
import re
import time
from collections.abc import Awaitable
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .monitoring import Metrics
from .settings import ServerSettings
from .wire import ApiError, as_api_error

# What nginx logs for a client that left before its reply.
_CLIENT_LEFT = 499


class Gateway:
    """ASGI middleware. It reads the body, so that it alone listens to the connection.

    Routes find `request.state.body`, and `request.state.cleanup`: an `ExitStack` that unwinds
    however the request ends, even if its stream never gets to start.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), None

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._serve(Request(scope, receive), send_noting_status)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:
            # uvicorn cancels the requests that outlast a drain. This one ends here either way.
            if status is None:
                refusal = ApiError(503, "the server is shutting down")
                await refusal.response()(scope, receive, send_noting_status)
        except Exception as error:
            if status is not None:
                raise
            await as_api_error(error).response()(scope, receive, send_noting_status)
        finally:
            # Never the client's own path, which could make any number of labels.
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.observe(route, status or _CLIENT_LEFT, time.perf_counter() - started)

    async def _serve(self, request: Request, send: Send) -> None:
        self._check_host(request.headers)
        if request.scope["path"] != "/health":
            self._check_key(request.headers)
        if request.method == "POST":
            self._check_origin(request.headers)
        request.state.body = await self._read_body(request)
        with ExitStack() as request.state.cleanup:
            await _until_disconnect(self._app(request.scope, _silence, send), request.receive)

    def _check_host(self, headers: Headers) -> None:
        """A web page can point its own name at this machine, and then counts as our origin."""
        allowed = self._settings.allowed_hosts
        name = re.sub(r":\d*$|\.(?=:|$)", "", headers.get("host", "localhost").lower())
        is_local = re.fullmatch(r"(.+\.)?localhost|[0-9.]+|\[.+\]", name)
        if not is_local and allowed is not None and {name, "*"}.isdisjoint(allowed):
            message = f"this server does not answer to the name {name:.100}: see --allow-host"
            raise ApiError(403, message, code="host_not_allowed")

    def _check_key(self, headers: Headers) -> None:
        if (key := self._settings.api_key) is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), key.strip().encode())
        if scheme.lower() != "bearer" or not matches:
            raise ApiError(
                401,
                "the API key is missing or wrong",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def _check_origin(self, headers: Headers) -> None:
        """A browser posts any body but JSON without asking first, and only hides the reply."""
        if (origin := headers.get("origin")) is None:
            return
        was_asked = headers.get("content-type", "").lower().startswith("application/json")
        is_own = origin.partition("://")[2] == headers.get("host")
        if not (was_asked or is_own) and {origin, "*"}.isdisjoint(self._settings.allowed_origins):
            message = f"pages from {origin} may not call this server: see --allow-origin"
            raise ApiError(403, message, code="origin_not_allowed")

    async def _read_body(self, request: Request) -> bytes:
        limit = self._settings.max_body_bytes
        too_large = ApiError(413, f"the body is larger than the limit of {limit} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)


async def _until_disconnect(work: Awaitable[None], receive: Receive) -> None:
    # Once the body has been read, the only message left to receive is the disconnection.
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        working.cancel()
        await asyncio.wait([working])
    if not working.cancelled():
        working.result()


async def _silence() -> Message:
    return await asyncio.Future[Message]()
