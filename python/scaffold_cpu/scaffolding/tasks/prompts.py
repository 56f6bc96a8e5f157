"""Prompts, as text or token ids: reading a task's, and making one from a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

from scaffold_cpu import RequestError, Tokenizer
from scaffold_cpu.text.control_tokens import render_chat

from .conversation import Conversation, with_conversation
from .task import Task


def prompt_of(task: Any) -> str | list[int]:
    """Text wins over ids, because controllers reuse a task by giving it a new `input_str`."""
    text, token_ids = getattr(task, "input_str", None), getattr(task, "input_tokens", None)
    if getattr(task, "skip_tokenizer", False):
        if token_ids is None:
            raise RequestError("a task with skip_tokenizer needs input_tokens")
    elif text is not None:
        if not isinstance(text, str):
            raise RequestError(f"input_str must be a string, not {type(text).__name__}")
        return text
    elif token_ids is None:
        raise RequestError("a task needs input_str or input_tokens")
    return list(token_ids)


def prompt_token_ids(task: Task, tokenizer: Any) -> list[int]:
    prompt = prompt_of(task)
    return list(tokenizer.encode(prompt)) if isinstance(prompt, str) else prompt


def conversation_behind(task: Any, reader: str) -> Conversation:
    """What another model is to be shown of a task's prompt. Plain text counts as a question."""
    if isinstance(conversation := getattr(task, "conversation", None), Conversation):
        return conversation
    if task.input_str is None:
        raise ValueError(
            f"{reader} needs input_str or a chat_prompt: models do not share token ids"
        )
    return Conversation.of_question(task.input_str)


def question_of(task: Any) -> str:
    """Empty for a prompt of bare token ids."""
    conversation = getattr(task, "conversation", None)
    return conversation.question if isinstance(conversation, Conversation) else task.input_str or ""


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    allow_special_tokens: bool = False,
    **template_options: Any,
) -> str | list[int]:
    """A conversation as a prompt for `ScaffoldingLlm`, with no second BOS token.

    It is text wherever text gives the right ids, because most controllers read `input_str`.
    What users and tools wrote cannot spell control tokens, unless `allow_special_tokens`.
    A task that has this prompt has the messages too, as its `conversation`.
    """
    options = {"add_generation_prompt": True, **template_options}
    text, token_ids = rendered(tokenizer, messages, options, allow_special_tokens)
    if allow_special_tokens:
        template_options["allow_special_tokens"] = True
    conversation = Conversation(messages, template_options=template_options)
    return with_conversation(text_or_ids(tokenizer, text, token_ids), conversation)


def rendered(
    tokenizer: Any,
    messages: Sequence[Mapping[str, Any]],
    options: Mapping[str, Any],
    allow_special_tokens: bool = False,
) -> tuple[str, list[int]]:
    """The text of a chat, and its token ids."""
    if isinstance(tokenizer, Tokenizer):
        chat = render_chat(tokenizer, messages, options, allow_special_tokens=allow_special_tokens)
        return chat.text, chat.encode(tokenizer)
    # A worker may hold one of transformers' tokenizers, which reads control tokens anywhere.
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return text, list(tokenizer.encode(text, add_special_tokens=False))


def text_or_ids(tokenizer: Tokenizer, text: str, token_ids: list[int]) -> str | list[int]:
    """A prompt that gives `token_ids`. They spell `text`, which has its special tokens already."""
    without_first = text.removeprefix(tokenizer.decode(token_ids[:1]))
    return next((t for t in (text, without_first) if tokenizer.encode(t) == token_ids), token_ids)
