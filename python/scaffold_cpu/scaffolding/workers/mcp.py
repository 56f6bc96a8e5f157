"""`MCPWorker`: runs tool calls on servers that speak the Model Context Protocol."""

import asyncio
import json
import math
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from scaffold_cpu import RequestError
from scaffold_cpu.records import parsed_arguments

from ..runtime.loops import run_loop, stop_loop, wait_for
from ..runtime.worker import TaskError, Worker
from ..tasks.task import MCPCallTask, TaskStatus

if TYPE_CHECKING:
    from .mcp_session import McpSession

_T = TypeVar("_T")
_CLOSING_SECONDS = 2.0


class MCPWorker(Worker):
    """Sends each `MCPCallTask` to the first of `urls` that has the tool, from any event loop.

    A URL that ends in `/sse` uses that transport, and any other streamable HTTP. Sessions open
    on first use, and again after a failure or a shutdown. A model's mistake, such as an unknown
    tool, becomes the call's result, for the model to read. A server that fails, or takes more
    than `timeout` seconds, is a `TaskError`.
    """

    def __init__(self, urls: Iterable[str] | str, *, timeout: float = 120.0) -> None:
        if find_spec("mcp") is None or not version("mcp").startswith("1."):
            raise ImportError('MCPWorker needs mcp 1: pip install ".[mcp]" in a clone')
        self.urls = [urls] if isinstance(urls, str) else list(urls)
        schemes = {urlsplit(url).scheme if isinstance(url, str) else None for url in self.urls}
        if not schemes or schemes - {"http", "https"}:
            raise RequestError(f"MCPWorker needs http or https URLs, not {self.urls!r}")
        if not (type(timeout) in (int, float) and 0 < timeout < math.inf):
            raise RequestError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        self.timeout = timeout
        self._lock = threading.Lock()
        self._client: _Client | None = None

    @classmethod
    def init_with_urls(cls, urls: Iterable[str]) -> "MCPWorker":
        return cls(urls)

    async def init_in_asyncio_event_loop(self) -> None:
        """Connect now, so that a server that is down is noticed before the first call."""
        await asyncio.wrap_future(self._submit(_Client.tools))

    def list_tools(self) -> list[dict[str, Any]]:
        """What the servers offer, as the `tools` of a `ChatTask`."""
        wait_for(listing := self._submit(_Client.tools), None)
        return [
            {
                "type": "function",
                "function": {
                    "name": name,
                    "description": session.tools[name].description or "",
                    "parameters": session.tools[name].inputSchema,
                },
            }
            for name, session in listing.result().items()
        ]

    async def async_shutdown(self) -> None:
        # A call in flight belongs to another runtime, which shares this worker.
        if self._client is not None and not self._client.jobs:
            await asyncio.to_thread(self.shutdown)

    def shutdown(self) -> None:
        with self._lock:
            client, self._client = self._client, None
        if client is not None:
            client.close()

    async def _call(self, task: MCPCallTask) -> TaskStatus:
        text = await asyncio.wrap_future(self._submit(_Client.call, task.tool_name, task.args))
        task.result_str, task.result_stdout, task.result_stderr = _unpacked(text)
        return TaskStatus.SUCCESS

    def _submit(
        self, method: Callable[..., Coroutine[Any, Any, _T]], *arguments: Any
    ) -> "Future[_T]":
        with self._lock:
            self._client = self._client or _Client(self.urls, self.timeout)
            return self._client.submit(method(self._client, *arguments))

    task_handlers = {MCPCallTask: _call}


class _Client:
    """The sessions, on a loop of their own: one cannot move between the loops of its callers."""

    def __init__(self, urls: list[str], timeout: float) -> None:
        self.jobs: set[Future[Any]] = set()
        self._urls, self._timeout = urls, timeout
        self._sessions: dict[str, McpSession] = {}
        self._is_closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=run_loop, args=(self._loop,), name="mcp", daemon=True
        )
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, _T]) -> "Future[_T]":
        self.jobs.add(job := asyncio.run_coroutine_threadsafe(work, self._loop))
        job.add_done_callback(self.jobs.discard)
        return job

    async def tools(self, wanted: str | None = None) -> dict[str, "McpSession"]:
        """The session that serves each tool. Servers after the one with `wanted` may be down."""
        from .mcp_session import McpSession

        if self._is_closed:
            raise TaskError("the MCPWorker was shut down")
        for url in self._urls:
            if url not in self._sessions or self._sessions[url].is_broken:
                self._sessions[url] = McpSession(url, self._timeout)
        tools: dict[str, McpSession] = {}
        for session in list(self._sessions.values()):
            await session.wait_until_open()
            tools |= {name: session for name in session.tools if name not in tools}
            if wanted in tools:
                break
        return tools

    async def call(self, name: str, arguments: Any) -> str:
        if name not in (tools := await self.tools(name)):
            return f"Error: there is no tool {name!r}. The tools are: {', '.join(tools)}."
        if not isinstance(arguments := parsed_arguments(arguments), Mapping | None):
            return "Error: the arguments must be a JSON object."
        return await tools[name].call(name, dict(arguments or {}))

    def close(self) -> None:
        async def close_sessions() -> None:
            self._is_closed = True
            await asyncio.gather(
                *(each.close(_CLOSING_SECONDS) for each in self._sessions.values())
            )

        self.submit(close_sessions())
        # The calls in flight end with their sessions.
        for job in list(self.jobs):
            wait_for(job, 3 * _CLOSING_SECONDS)
        stop_loop(self._loop, self._thread)


def _unpacked(text: str) -> tuple[str, str | None, str | None]:
    """Upstream's sandbox tools wrap their result in JSON, with the two streams of the process."""
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"content": str(content), "stdout": stdout, "stderr": stderr, **rest}:
                # The model would never see the other keys, such as an exit status.
                return text if rest else content, str(stdout or ""), str(stderr or "")
    return text, None, None
