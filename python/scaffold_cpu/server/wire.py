"""What goes on the wire: JSON, server-sent events, and errors in OpenAI's shape."""

import json
import logging
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi.responses import Response, StreamingResponse

from scaffold_cpu import EngineError, RequestError
from scaffold_cpu.scaffolding import TaskError

END_OF_STREAM = "data: [DONE]\n\n"
# X-Accel-Buffering keeps nginx from holding events back.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
RETRY = {"Retry-After": "1"}


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_to_json(body), status, headers, "application/json")


def stream_response(events: AsyncIterator[str]) -> Response:
    return StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")


def event(body: object, name: str | None = None) -> str:
    data = f"data: {_to_json(body)}\n\n"
    return data if name is None else f"event: {name}\n{data}"


def is_json(value: object) -> bool:
    """What was parsed as JSON may still hold a NaN, or a number that overflowed."""
    try:
        _to_json(value)
    except ValueError:
        return False
    return True


def _to_json(body: object) -> str:
    # ASCII only, since some clients split a stream at Unicode's line separators.
    return json.dumps(body, separators=(",", ":"), allow_nan=False)


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self._headers = headers
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self) -> Response:
        return json_response(self.body, self.status, self._headers)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        # Clients look at the code, to shorten a conversation and try again.
        return ApiError(400, str(error), code=error.code)
    if isinstance(error, MemoryError):
        _log.error("a request was refused for lack of memory")
        return ApiError(503, "the server is out of memory", code="out_of_memory", headers=RETRY)
    if isinstance(error, EngineError):
        _log.error("a request failed in the engine: %s", error)
        return ApiError(500, str(error), code="engine_error")
    if isinstance(error, TaskError):
        return ApiError(500, str(error), code="strategy_error")
    _log.error("a request failed", exc_info=error)
    return ApiError(500, f"{type(error).__name__} in the server; its log has the details")
