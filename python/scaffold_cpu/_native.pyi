"""The Rust engine. Private: `Looper` and `LLM` are the public ways in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, final, type_check_only

__version__: str
MAX_UNFINISHED_SAMPLES: int

class RequestError(ValueError):
    """A request or option was refused. The message names the field."""

    code: str | None
    """What kind of refusal it is, by OpenAI's name for that."""

class PromptTooLong(RequestError):
    """Its `code` is `context_length_exceeded`."""

class ModelLoadError(RuntimeError):
    """A model could not be loaded. The message names the file or setting."""

class PeerLoadError(ModelLoadError):
    """This rank loaded its share, but another did not. The cause is in that rank's error."""

class EngineError(RuntimeError):
    """The engine is shut down, has died, or belongs to the parent of a forked process."""

@type_check_only
class Communicator(Protocol):
    """The ranks that share a model. The looper's thread calls it; an exception stops the engine."""

    rank: int
    size: int
    def broadcast(self, message: bytes, /) -> bytearray:
        """Rank 0's message, on every rank. The others wait here while the engine is idle."""
    def all_gather(self, values: bytes, /) -> bytearray:
        """Every rank's bytes, which have one length, end to end in rank order."""

@final
class Tokenizer:
    def __new__(cls, path: str) -> Tokenizer:
        """Read a model folder, a tokenizer.json or a GGUF file, without its weights."""
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...
    def encode_with_text_spans(self, text: str, spans: Sequence[tuple[int, int]]) -> list[int]:
        """Add no special tokens, and take an added token that overlaps a span as plain text."""
    def added_tokens(self) -> dict[str, bool]:
        """The spelling of each, and whether it is special."""
    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str: ...
    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. Empty for an id with no entry."""
    def is_special(self, token_id: int) -> bool:
        """Whether `skip_special_tokens` leaves the token out. False for an id with no entry."""
    def token_to_id(self, token: str) -> int | None: ...
    @property
    def longest_token(self) -> int:
        """The most bytes that one token stands for."""
    @property
    def vocab_size(self) -> int: ...
    @property
    def embedded_config(self) -> dict[str, str]:
        """A GGUF file's `chat_template`, `bos_token` and `eos_token`; otherwise empty."""

@final
class Request:
    """A prompt and its sampling fields: checked, immutable, and with an id of its own."""

    id: int
    prompt: list[int]
    prompt_tokens: int
    n: int
    seed: int | None
    max_tokens: int | None
    min_tokens: int
    hidden_layers: list[int]
    logits_from: int | None
    scores_prompt: bool
    is_greedy: bool
    begins_in_thinking: bool
    on_demand: bool
    """An engine may hold its steps back until `want` asks for them."""

    def __new__(cls, prompt: Sequence[int], *, on_demand: bool = False, **fields: Any) -> Request:
        """Check types and ranges. The fields are those of the engine's `SamplingParams`.

        None means the default. `guided_decoding` is a mapping with one of `json` (a schema as
        text), `regex`, `choice` (a list) and `grammar` (Lark).
        """

    def replace(self, **fields: Any) -> Request:
        """Another request, with a new id."""

    def content(self) -> bytes:
        """Equal for two requests only if their prompts and fields are, but for `hidden_layers`."""

    def to_bytes(self) -> bytes:
        """For another process. The copy has the same id, and draws the same random numbers."""

    @staticmethod
    def from_bytes(data: bytes, /) -> Request: ...

@final
class Engine:
    """Every method is thread-safe and releases the GIL while it waits or computes."""

    def __new__(cls, path: str, options: Mapping[str, Any], classes: object) -> Engine:
        """Load a folder or GGUF file and start the looper.

        `options` may hold `quantization`, `num_threads`, `max_batch_size`, `max_num_tokens`,
        `max_seq_len`, `kv_cache_bytes`, `kv_cache_bits`, `enable_prefix_caching`,
        `enable_speculation`, the paths `draft_model` and `tokenizer` and, on rank 0 of several,
        `communicator`.
        None means the default. An unknown name or a bad value is a `RequestError`.
        `classes` has `GenerationStep`, `Logprob`, `EngineStats` and `ModelInfo`, for the results.
        """
    @property
    def tokenizer(self) -> Tokenizer: ...
    def model_info(self) -> Any: ...
    def submit(self, requests: Sequence[Request]) -> None:
        """Queue all or none. Each sample of an accepted request gets exactly one final step.

        The caller waits while grammars compile. Ctrl-C interrupts that, and then none is queued.
        """

    def want(self, request_id: int, steps: float) -> None:
        """The caller of an `on_demand` request waits for this many of its steps, in all."""

    def pull_tokens(self, timeout: float | None) -> list[Any]:
        """Wait for steps; empty on timeout. Ctrl-C interrupts it.

        A stopped engine ends its requests with error steps, then raises `EngineError`.
        """
    def cancel(self, request_id: int) -> None:
        """End the request's unfinished samples. Late or repeated calls do nothing."""
    def stats(self) -> Any:
        """At least as new as the last step pulled. Raises `EngineError` once stopped."""
    def shutdown(self) -> None: ...
    def inject_panic(self) -> None:
        """Kill the looper, to test what callers see. Only in builds with the `faults` feature."""

def machine_info() -> tuple[str, int]:
    """The instruction set and thread count that a new engine would use."""

def refuse_forked_child() -> None:
    """Raise `EngineError` in a forked child of the first process to call this or load a model."""

def read_settings_text(path: str) -> str:
    """A config or chat template of at most 16 MiB, without its byte-order mark.

    A `ModelLoadError` names the file.
    """

def shard_files(index_path: str) -> list[str]:
    """The files that a safetensors index names, sorted. A `ModelLoadError` names the index."""

def gguf_parts(path: str | Path) -> list[Path]:
    """All the files of the model that `path` is one of, going by its name."""

def check_before_loading(settings: Path | None, options: Mapping[str, Any]) -> None:
    """Raise what `Engine` would, as far as a `config.json` or the start of a GGUF file shows."""

def lark_literal(text: str) -> str:
    """The text as a string in a Lark grammar."""

def compact_json_schema(schema_text: str) -> str:
    """The schema with the engine's bound on whitespace, for use inside a Lark grammar.

    Keys keep their order, and the schema's own `x-guidance` settings stand.
    """

def serve_rank(path: str, options: Mapping[str, Any]) -> None:
    """On a rank after the first: load its share, and compute until rank 0's engine shuts down.

    `options` are rank 0's, with this rank's `communicator`. A failed load fails on every rank.
    """
