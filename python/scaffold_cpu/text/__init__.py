"""Text to token ids and back: the tokenizer, chat templates, and the forms of a reply."""

from .chat.conversation import for_template as for_template
from .chat.parser import ReplyParser as ReplyParser
from .chat.prepare import PreparedChat as PreparedChat
from .chat.prepare import prepare_chat as prepare_chat
from .chat.prepare import render_chat as render_chat
from .template import strftime_now as strftime_now
from .thinking import EFFORTS as EFFORTS
from .thinking import THINK as THINK
from .thinking import Split as Split
from .thinking import ends_in_thinking as ends_in_thinking
from .thinking import markers_of as markers_of
from .thinking import may_think as may_think
from .thinking import open_markers as open_markers
from .thinking import split_thinking as split_thinking
from .thinking import thinking_rule as thinking_rule
from .thinking import thinking_variables as thinking_variables
from .thinking import without_special_tokens as without_special_tokens
from .tokenizer import Tokenizer as Tokenizer
from .tokenizer import encode_prompt as encode_prompt
from .tokenizer import loaded_tokenizer as loaded_tokenizer
