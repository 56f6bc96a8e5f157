"""Prompts, as text or token ids, and the conversation that travels with one."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, overload

from scaffold_cpu import RequestError, Tokenizer
from scaffold_cpu.text import render_chat


@dataclass(frozen=True)
class Conversation:
    """The `messages` behind a prompt, and the `template_options` that they were rendered with.

    `question` is the last user message, unless whoever wrapped it in instructions gave it bare.
    `row` has those columns of its problem that the model is shown.
    """

    messages: Sequence[Mapping[str, Any]]
    _: KW_ONLY
    question: str = ""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    row: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A copy, because callers go on appending to their list.
        object.__setattr__(self, "messages", tuple(self.messages))
        if not self.question:
            asked = [turn.get("content") for turn in self.messages if turn.get("role") == "user"]
            object.__setattr__(self, "question", _text(asked[-1]) if asked else "")

    @classmethod
    def of_question(cls, question: str) -> "Conversation":
        return cls([{"role": "user", "content": question}])

    def followed_by(self, reply: str, request: str) -> list[Mapping[str, Any]]:
        """The messages, once the assistant has said `reply` and the user `request`."""
        turns = (("assistant", reply), ("user", request))
        return [*self.messages, *({"role": role, "content": text} for role, text in turns)]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Conversation":
        return self


# The conversation is kept on the prompt, so that a task loses it when it is given another prompt.
# Both kinds of prompt pickle as plain values.
class _PromptText(str):
    conversation: Conversation

    def __deepcopy__(self, memo: dict[int, Any]) -> "_PromptText":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _PromptIds(list[int]):
    conversation: Conversation

    def __init__(self, token_ids: Sequence[int]) -> None:
        super().__init__(token_ids)
        # A list can also become another prompt in place, as with `+=`.
        self.first_length = len(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return with_conversation(self, conversation_of(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


@overload
def with_conversation(prompt: list[int], conversation: Conversation | None) -> list[int]: ...
@overload
def with_conversation(
    prompt: str | Sequence[int], conversation: Conversation | None
) -> str | list[int]: ...
def with_conversation(prompt: Any, conversation: Conversation | None) -> Any:
    """An equal prompt, as a str or a list, that `conversation_of` can be asked about."""
    if conversation is None:
        return prompt if isinstance(prompt, str) else list(prompt)
    carrier = _PromptText(prompt) if isinstance(prompt, str) else _PromptIds(prompt)
    carrier.conversation = conversation
    return carrier


def conversation_of(prompt: object) -> Conversation | None:
    if isinstance(prompt, _PromptIds):
        return prompt.conversation if len(prompt) == prompt.first_length else None
    return prompt.conversation if isinstance(prompt, _PromptText) else None


def _text(content: Any) -> str:
    """A message's content may be a list of parts, as in OpenAI's protocol."""
    if isinstance(content, list | tuple):
        return "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    return content if isinstance(content, str) else ""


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


def prompt_token_ids(task: Any, tokenizer: Any) -> list[int]:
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
    tokenizer: Tokenizer | None,
    messages: Sequence[Mapping[str, Any]],
    *,
    allow_special_tokens: bool = False,
    **template_options: Any,
) -> str | list[int]:
    """A conversation as a prompt for `ScaffoldingLlm`, with no second BOS token.

    It is text wherever text gives the right ids, because most controllers read `input_str`.
    What users and tools wrote cannot spell control tokens, unless `allow_special_tokens`.
    A task that has this prompt has the messages too, as its `conversation`.
    With no tokenizer, as for a server that applies the template itself, the text is what was said.
    """
    if tokenizer is None:
        said = (_text(each.get("content")) for each in messages if each.get("role") != "system")
        conversation = Conversation(messages, template_options=template_options)
        return with_conversation("\n\n".join(said), conversation)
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
