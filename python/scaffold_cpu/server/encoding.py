"""JSON and server-sent events on the wire."""

import json
from collections.abc import Mapping

from fastapi.responses import Response

END_OF_STREAM = "data: [DONE]\n\n"


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_to_json(body), status, headers, "application/json")


def event(body: object) -> str:
    return f"data: {_to_json(body)}\n\n"


def _to_json(body: object) -> str:
    # ASCII only, since some clients split a stream at Unicode's line separators.
    return json.dumps(body, separators=(",", ":"), allow_nan=False)
