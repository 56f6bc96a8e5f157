"""`LLM` and its results: an engine's steps, routed to whoever waits for them."""

from .llm import LLM as LLM
from .llm import Prompt as Prompt
from .llm import is_batch as is_batch
from .result import GenerationResult as GenerationResult
from .result import extend_output as extend_output
