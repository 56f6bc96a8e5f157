"""One session with an MCP server. Importing this needs the `mcp` extra."""

import asyncio
import json
from collections.abc import Awaitable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
from mcp import ClientSession, McpError, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from ..runtime.worker import TaskError

_T = TypeVar("_T")
_PING_SECONDS = 1.0
# The library makes these errors itself. The second is for a session that the server forgot.
# Servers use the first code for their own errors too, so the words must match.
_LOST_SESSION = ((types.CONNECTION_CLOSED, "Connection closed"), (32600, "Session terminated"))


class McpSession:
    """Connects as it is made, and lives on the loop that made it. Every wait ends at `timeout`."""

    def __init__(self, url: str, timeout: float) -> None:
        self.tools: dict[str, types.Tool] = {}
        self._url, self._timeout = url, timeout
        self._is_open = asyncio.Event()
        self._is_over = asyncio.Event()
        # The library's contexts must be left by the task that entered them.
        self._holder = asyncio.create_task(self._hold())

    @property
    def is_broken(self) -> bool:
        return self._holder.done() or self._is_over.is_set()

    async def wait_until_open(self) -> None:
        try:
            await self._guarded(self._is_open.wait(), "connect")
        except TaskError:
            self._holder.cancel()
            raise

    async def call(self, tool: str, arguments: dict[str, Any]) -> str:
        """The result's text, or that of the tool's refusal: a model can act on either."""
        watch = asyncio.create_task(self._watch())
        try:
            result = await self._guarded(self._client.call_tool(tool, arguments), f"run {tool}")
        except McpError as error:
            return f"Error: {error}"
        finally:
            watch.cancel()
        if not result.content and result.structuredContent is not None:
            return json.dumps(result.structuredContent, ensure_ascii=False)
        # An embedded resource may be a file's text. An image has none.
        parts = ((getattr(block, "resource", block), block.type) for block in result.content)
        return "\n".join(getattr(part, "text", f"[{kind}]") for part, kind in parts)

    async def close(self, timeout: float) -> None:
        self._is_over.set()
        await asyncio.wait([self._holder], timeout=timeout if self._is_open.is_set() else 0)
        self._holder.cancel()
        await asyncio.wait([self._holder], timeout=timeout)

    async def _hold(self) -> Exception | None:
        """Gives what broke the connection."""
        # The client's own limit on a read is 300 seconds, whatever `timeout` is.
        http = httpx.AsyncClient(follow_redirects=True, timeout=None)
        transport: Any = streamable_http_client(self._url, http_client=http)
        if urlsplit(self._url).path.rstrip("/").endswith("/sse"):
            # Between two calls, the stream may be silent for any length of time.
            transport = sse_client(self._url, sse_read_timeout=None)  # type: ignore[arg-type]
        try:
            async with http, transport as streams, ClientSession(*streams[:2]) as self._client:
                await self._client.initialize()
                await self._list_tools()
                self._is_open.set()
                await self._is_over.wait()
        except Exception as error:
            return error
        return None

    async def _watch(self) -> None:
        """Over streamable HTTP, only another request shows that the server has gone."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            try:
                await self._client.send_ping()
            except Exception as error:
                if not _is_a_reply(error):
                    self._is_over.set()
                return

    async def _list_tools(self) -> None:
        page = await self._client.list_tools()
        self.tools |= {tool.name: tool for tool in page.tools}
        while page.nextCursor:
            after = types.PaginatedRequestParams(cursor=page.nextCursor)
            page = await self._client.list_tools(params=after)
            self.tools |= {tool.name: tool for tool in page.tools}

    async def _guarded(self, work: Awaitable[_T], aim: str) -> _T:
        """The library leaves a request waiting when its connection is lost."""
        job = asyncio.ensure_future(work)
        try:
            done, _ = await asyncio.wait(
                [job, self._holder], timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            job.cancel()
        failure = f"the MCP server at {self._url} could not {aim}"
        if not done:
            raise TaskError(f"{failure} within {self._timeout:g} seconds")
        if job not in done:
            error = None if self._holder.cancelled() else self._holder.result()
        elif (error := job.exception()) is None or _is_a_reply(error):  # type: ignore[assignment]
            return job.result()
        self._is_over.set()
        raise TaskError(f"{failure}: {_cause(error)}") from error


def _is_a_reply(error: BaseException) -> bool:
    return isinstance(error, McpError) and (error.error.code, str(error)) not in _LOST_SESSION


def _cause(error: BaseException | None) -> str:
    # The library's task groups wrap an error in several groups.
    while inner := getattr(error, "exceptions", None):
        error = inner[0]
    return "the session was closed" if error is None else str(error) or type(error).__name__
