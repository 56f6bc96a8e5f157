"""What the operator of a server chooses. Importing this needs no extra."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 4 << 20
    max_n: int = 128
    """Choices in one request: `n` times its prompts."""
    max_queue: int = 256
    """Choices of all requests, running or waiting."""
    drain_seconds: int = 30

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("the API key is empty")
