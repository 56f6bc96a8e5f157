"""What the operator of a server chooses. Importing this needs no extra."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 4 << 20
    max_n: int = 128
    """Choices in one request: `n` times its prompts."""
    max_queue: int = 256
    """Choices of all requests, running or waiting."""
    client_timeout: int = 30
    """Seconds for a client to send its request, and in all to hold up the reply."""
    drain_seconds: int = 30
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] | None = ()
    """Names for the `Host` header, beside localhost and addresses. None allows any."""

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("the API key is empty")
        for origin in self.allowed_origins:
            # Browsers send exactly this form, so any other would match nothing.
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#@*\sA-Z]+", origin):
                raise ValueError(
                    "an origin is * or like http://localhost:3000, in lower case and with no path, "
                    f"not {origin!r}"
                )
