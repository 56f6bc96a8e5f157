"""Plain data: what a request asks for, and what comes back."""

from .checks import FileError as FileError
from .checks import error_of as error_of
from .checks import opening as opening
from .checks import require_above_zero as require_above_zero
from .checks import require_positive as require_positive
from .checks import require_share as require_share
from .guided_decoding import GuidedDecodingParams as GuidedDecodingParams
from .guided_decoding import json_schema as json_schema
from .guided_decoding import plain_form as plain_form
from .guided_decoding import schema_text as schema_text
from .json_data import plain as plain
from .json_data import printable as printable
from .json_schemas import lenient as lenient
from .outputs import CompletionOutput as CompletionOutput
from .outputs import EngineStats as EngineStats
from .outputs import FunctionCall as FunctionCall
from .outputs import GenerationStep as GenerationStep
from .outputs import Logprob as Logprob
from .outputs import ModelInfo as ModelInfo
from .outputs import ToolCall as ToolCall
from .outputs import parsed_arguments as parsed_arguments
from .sampling_params import Overrides as Overrides
from .sampling_params import SamplingParams as SamplingParams
from .sampling_params import checked_params as checked_params
from .sampling_params import engine_fields as engine_fields
from .sampling_params import stop_strings as stop_strings
