"""The ways in which models write tool calls."""

from .base import CallFormat
from .json_calls import Addressed, BareJson, JsonList, NameThenJson, TaggedJson
from .keyword_calls import Braced, Pythonic
from .xml_calls import TaggedXml

HERMES = TaggedJson()
LLAMA3 = BareJson()
QWEN_XML = TaggedXml()
GRANITE3 = JsonList("<|tool_call|>", misspelt_start="<tool_call>")
MISTRAL = NameThenJson()
MISTRAL_LIST = JsonList("[TOOL_CALLS]")
PYTHONIC = Pythonic()
GEMMA4 = Braced()
GPT_OSS = Addressed()

# Where the markers of one include those of another, it comes first.
FORMATS: tuple[CallFormat, ...] = (
    QWEN_XML,
    HERMES,
    GRANITE3,
    MISTRAL,
    MISTRAL_LIST,
    PYTHONIC,
    GEMMA4,
    GPT_OSS,
    LLAMA3,
)

__all__ = ["FORMATS", "HERMES", "PYTHONIC", "CallFormat"]
