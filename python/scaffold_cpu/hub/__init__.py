"""Finding a model's files, and fetching those that are needed."""

from .files import Needed as Needed
from .files import entry_of_weights as entry_of_weights
from .location import Location as Location
from .location import absolute_name as absolute_name
from .location import advised_sampling as advised_sampling
from .location import generation_config as generation_config
from .location import is_gguf_on_hub as is_gguf_on_hub
from .location import locate as locate
from .location import preview as preview
from .tokenizer_config import TokenizerConfig as TokenizerConfig
