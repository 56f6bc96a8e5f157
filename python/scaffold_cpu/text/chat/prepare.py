"""Turns a conversation into a prompt, a grammar for the reply, and a way to read that reply."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from scaffold_cpu._native import RequestError, lark_literal
from scaffold_cpu.records import GuidedDecodingParams, SamplingParams, checked_params, json_schema

from ..control_tokens import ChatPrompt, Guard
from ..thinking import HARMONY, markers_of
from ..tokenizer import Tokenizer
from . import conversation
from .capabilities import Message, TemplateCapabilities, Tools
from .formats import HERMES
from .lark import ANY_TEXT, SOME_TEXT, Lark, regex
from .parser import ChannelParser, ReplyFormat, ReplyParser, ThinkingState, thinking_of
from .tools import ToolChoice, read_tool_use, tools_to_show

_NOT_TEMPLATE_OPTIONS = ("self", "conversation", "messages", "tokenize", "tools")


@dataclass(frozen=True, kw_only=True)
class PreparedChat:
    prompt: ChatPrompt
    params: SamplingParams
    format: ReplyFormat
    hide_special_of: Tokenizer | None

    @property
    def may_think(self) -> bool:
        return self.format.thinking is not ThinkingState.UNEXPECTED

    def after_thinking(self) -> "PreparedChat":
        """For parsing a reply from which the thinking has been taken."""
        return replace(self, format=replace(self.format, thinking=ThinkingState.UNEXPECTED))

    def new_parser(self) -> ReplyParser:
        parser = ChannelParser if self.format.spelling is HARMONY else ReplyParser
        return parser(self.format, self.hide_special_of)


def prepare_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    sampling_params: SamplingParams | None,
    *,
    tools: Tools = None,
    tool_choice: ToolChoice | None = None,
    parallel_tool_calls: bool = True,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    allow_special_tokens: bool = False,
) -> PreparedChat:
    params = checked_params(sampling_params)
    use = read_tool_use(tools, tool_choice, parallel_tool_calls)
    offered = tools_to_show(tools, use)
    options = _template_options(chat_template_kwargs)
    template, guard, capabilities, marked = _rendered(
        tokenizer, messages, offered, options, allow_special_tokens
    )
    if offered and capabilities.shows_tools and capabilities.format is None and not use.required:
        warnings.warn(
            "this chat template's tool calls are in an unknown format, so they stay in the "
            'text; tool_choice="required" works with any model',
            stacklevel=3,
        )
    if options["add_generation_prompt"] and marked.endswith("<turn|>\n"):
        # Gemma 4's template opens no turn after results, though it closes one that had text.
        marked += "<|turn>model\n"

    calls = (capabilities.format if offered else None) or HERMES
    # With the guard's marks still in it, a user's text cannot pass for open thinking.
    format = ReplyFormat(
        thinking=thinking_of(template, marked), calls=calls, use=use, spelling=markers_of(tokenizer)
    )
    special = _special_markers(tokenizer, format)
    # The engine would skip markers that are special tokens, so the parser does the skipping.
    hide_special = bool(special) and params.skip_special_tokens is not False
    params = replace(
        params,
        guided_decoding=reply_guide(params.guided_decoding, format, special),
        skip_special_tokens=False if hide_special else params.skip_special_tokens,
        stop_in_thinking=False if params.stop_in_thinking is None else params.stop_in_thinking,
    )
    return PreparedChat(
        prompt=guard.prompt(marked),
        params=params,
        format=format,
        hide_special_of=tokenizer if hide_special else None,
    )


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    options: Mapping[str, Any],
    *,
    allow_special_tokens: bool,
) -> ChatPrompt:
    """`apply_chat_template`, under a guard and with nothing left out."""
    options = {"add_generation_prompt": False, "continue_final_message": False, **options}
    tools = options.pop("tools", None)
    _, guard, _, marked = _rendered(tokenizer, messages, tools, options, allow_special_tokens)
    return guard.prompt(marked)


def _rendered(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    tools: Tools,
    options: Mapping[str, Any],
    allow_special_tokens: bool,
) -> tuple[str, Guard, TemplateCapabilities, str]:
    """The template, and what it makes of the conversation, with the guard's marks still in it."""
    template = tokenizer._choose_template(options.get("chat_template"), has_tools=bool(tools))
    guard = Guard(tokenizer, template, allow_special_tokens=allow_special_tokens)
    variables = guard.options({k: v for k, v in options.items() if k != "chat_template"})

    def render(turns: list[Message], tools: Tools, **changes: Any) -> str:
        return tokenizer._render(template, turns, tools, variables | changes)

    turns = guard.messages(conversation.for_template(messages))
    capabilities = TemplateCapabilities(
        lambda turns, tools: render(turns, tools, continue_final_message=False),
        [turn for turn in turns[:1] if turn["role"] == "system"],
        offers_tools=bool(tools),
        has_token=lambda token: tokenizer.token_to_id(token) is not None,
    )
    try:
        marked = conversation.shown_whole(render, turns, guard.data(tools), capabilities)
    except RequestError as error:
        raise guard.explain(error) from None
    return template, guard, capabilities, marked


def _template_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    options = {"chat_template": None, "continue_final_message": False, **(given or {})}
    for name in _NOT_TEMPLATE_OPTIONS:
        if name in options:
            raise RequestError(f"chat_template_kwargs cannot set {name}")
    options.setdefault("add_generation_prompt", not options["continue_final_message"])
    return options


def _special_markers(tokenizer: Tokenizer, format: ReplyFormat) -> dict[str, int]:
    ids = {marker: tokenizer.token_to_id(marker) for marker in format.markers}
    return {marker: id for marker, id in ids.items() if id is not None and tokenizer.is_special(id)}


def reply_guide(
    answer: GuidedDecodingParams | None, format: ReplyFormat, special_markers: Mapping[str, int]
) -> GuidedDecodingParams | None:
    """The guide for a reply whose content must match `answer`, if it needs one."""
    use = format.use
    if answer is None and not use.required and not any(tool.strict for tool in use.tools):
        return None
    if not use.tools and format.thinking is ThinkingState.UNEXPECTED:
        return answer
    lark = Lark(special_markers)
    if use.required:
        body = _calls(lark, format)
    elif answer is None:
        body = _text_or_calls(lark, format)
    elif use.tools:
        calls = _calls(lark, replace(format, use=replace(use, guided=True)))
        body = f"{_reply_start(lark, format)} {_answer(lark, answer)} | {calls}"
    else:
        body = f"{_reply_start(lark, format)} {_answer(lark, answer)}"
    return GuidedDecodingParams(grammar=lark.grammar(f"{_reasoning(lark, format)} ({body})"))


def _reasoning(lark: Lark, format: ReplyFormat) -> str:
    if format.thinking is ThinkingState.UNEXPECTED:
        return ""
    start, rest = format.spelling.start, lark.text_through(format.spelling.end)
    if not format.spelling.reply_start:
        # One lexeme for each newline: a greedy one would take the answer's first character too.
        rest += ' ("\\n" "\\n"?)?'
    return rest if format.thinking is ThinkingState.STARTED else f"({lark.marker(start)} {rest})?"


def _reply_start(lark: Lark, format: ReplyFormat) -> str:
    is_due = format.spelling.reply_start and format.thinking is not ThinkingState.UNEXPECTED
    return lark.marker(format.spelling.reply_start) if is_due else ""


def _answer(lark: Lark, guide: GuidedDecodingParams) -> str:
    if (schema := json_schema(guide)) is not None:
        return lark.json(schema)
    if guide.choice is not None:
        return lark.rule(" | ".join(map(lark_literal, guide.choice)))
    if guide.regex is not None:
        return lark.rule(regex(guide.regex))
    return lark.rule(f"%lark {{\n{guide.grammar}\n}}")


def _calls(lark: Lark, format: ReplyFormat) -> str:
    calls, use = format.calls, format.use
    block = calls.enforce(lark, use)
    if calls.start:
        block = f"{lark.marker(calls.lead + calls.start)} {block}"
    if not use.parallel or calls.between is None:
        return block
    return f"{block} ({lark_literal(calls.between) if calls.between else ''} {block})*"


def _text_or_calls(lark: Lark, format: ReplyFormat) -> str:
    if reply_start := _reply_start(lark, format):
        return f"{_calls(lark, format)} | {reply_start} {SOME_TEXT}"
    calls, use = format.calls, format.use
    block = calls.enforce(lark, use)
    free = ANY_TEXT
    if format.thinking is ThinkingState.POSSIBLE:
        # Otherwise the lexer would read thinking as text, and a call that it mentions as real.
        free = lark.lexeme(f"{ANY_TEXT} & ~({lark_literal(format.spelling.start)} {ANY_TEXT})")
    if not calls.start:
        return f"{block} | " + lark.lexeme(rf"{free} & /[^{{\[\s](?s:.*)/")
    if calls.misspelt_start is None:
        block = f"{lark.text_through(calls.start, free)} {block}"
    else:
        misspelt = lark_literal(calls.misspelt_start)
        free = lark.lexeme(f"{free} & ~({misspelt} {ANY_TEXT})")
        block = f"({misspelt} | {lark.text_through(calls.start, free)}) {block}"
    text = f"{lark.text_without(calls.start, f'{free} & {SOME_TEXT}')}?"
    repeats = use.parallel and calls.between is not None
    return f"({block})* {text}" if repeats else f"{block} | {text}"
