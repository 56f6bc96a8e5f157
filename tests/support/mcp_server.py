"""A real MCP server, on a free port of the loopback interface: `mcp_server.py NAME [PORT]`."""

import asyncio
import json
import os
import socket
import sys

import uvicorn
from mcp.server.fastmcp import FastMCP
from mcp.shared.exceptions import UrlElicitationRequiredError
from mcp.types import CallToolResult
from starlette.routing import Mount

NAME, *PORT = sys.argv[1:]
tools = FastMCP(NAME, log_level="ERROR")


@tools.tool()
def track_parcel(tracking_code: str) -> str:
    """Find where a parcel is, by its tracking code."""
    if tracking_code != "KX-7731":
        raise ValueError("there is no such parcel")
    return "At the depot in Rotterdam."


@tools.tool()
def whose() -> str:
    """Name the server."""
    return NAME


@tools.tool(name=f"only_{NAME}")
def sandboxed() -> str:
    """Run a command."""
    return json.dumps({"content": "done", "stdout": "out", "stderr": "err"})


@tools.tool()
def failed_command() -> str:
    """Run a command that fails."""
    return json.dumps({"content": "", "stdout": "", "stderr": "err", "status": 2})


@tools.tool()
def weigh() -> CallToolResult:
    """Give no text."""
    return CallToolResult(content=[], structuredContent={"kg": 2})


@tools.tool()
def sign_in() -> None:
    """Answer with an error of the protocol that has a code of its own."""
    raise UrlElicitationRequiredError([], "sign in first")


@tools.tool()
def read_file() -> CallToolResult:
    """Give a file, as an embedded resource."""
    file = {"uri": "repo://notes.txt", "text": "The code is 7731."}
    return CallToolResult(content=[{"type": "resource", "resource": file}])


@tools.tool()
def search() -> None:
    """Fail with the code that the client's library also uses for a lost connection."""
    error = UrlElicitationRequiredError([], "no such page")
    error.error.code = -32000
    raise error


@tools.tool()
async def stall() -> None:
    """Never answer."""
    await asyncio.Event().wait()


@tools.tool()
def crash() -> None:
    """End the server."""
    os._exit(0)


app = tools.streamable_http_app()
app.routes.append(Mount("/", tools.sse_app()))
listener = socket.create_server(("127.0.0.1", int(*PORT)))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
