"""Text to token ids and back, with the model's chat template."""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, overload

from scaffold_cpu import _native
from scaffold_cpu._native import PromptTooLong, RequestError
from scaffold_cpu.hub import Location, Needed, TokenizerConfig, locate
from scaffold_cpu.records import Overrides

from . import template


class Tokenizer:
    """A model's tokenizer, with transformers' method names and defaults.

    `model` is anything that `LLM` takes, or a tokenizer.json. No weights are loaded. It never
    changes, so a deep copy is the same object and a pickle holds only where it came from.
    """

    def __init__(self, model: str | os.PathLike[str], *, revision: str | None = None) -> None:
        if (new := Overrides.active.model(model)) is not None:
            model, revision = new, None
        location = locate(model, revision, Needed.TOKENIZER)
        self._adopt(_native.Tokenizer(str(location.path)), location)

    def _adopt(self, native: _native.Tokenizer, location: Location) -> None:
        self._name = location.name
        self._revision = location.revision
        self._config = TokenizerConfig.read(location.path, native.embedded_config)
        self._native_tokenizer = native

    @cached_property
    def _native_tokenizer(self) -> _native.Tokenizer:
        # Only an unpickled tokenizer gets here, on first use.
        return Tokenizer(self._name, revision=self._revision)._native_tokenizer

    @property
    def vocab_size(self) -> int:
        return self._native_tokenizer.vocab_size

    @property
    def chat_template(self) -> str | None:
        """The source of the default template, if there is one."""
        return self._config.templates.get("default")

    @property
    def bos_token_id(self) -> int | None:
        return self._special_token_id("bos_token")

    @property
    def eos_token_id(self) -> int | None:
        return self._special_token_id("eos_token")

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._native_tokenizer.encode(text, add_special_tokens)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._native_tokenizer.decode(token_ids, skip_special_tokens)

    def token_to_id(self, token: str) -> int | None:
        return self._native_tokenizer.token_to_id(token)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        return self._native_tokenizer.token_bytes(token_id)

    def is_special(self, token_id: int) -> bool:
        """Whether `skip_special_tokens` leaves the token out of a text."""
        return self._native_tokenizer.is_special(token_id)

    @overload
    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        *,
        tokenize: Literal[True] = True,
        **options: Any,
    ) -> list[int]: ...

    @overload
    def apply_chat_template(
        self, conversation: Sequence[Mapping[str, Any]], *, tokenize: Literal[False], **options: Any
    ) -> str: ...

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        *,
        tokenize: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        **variables: Any,
    ) -> list[int] | str:
        """Render a conversation. `chat_template` is a template's source or name.

        Other keywords become variables of the template, such as `enable_thinking`.
        """
        source = self._choose_template(chat_template, has_tools=tools is not None)
        variables["add_generation_prompt"] = add_generation_prompt
        variables["continue_final_message"] = continue_final_message
        text = self._render(source, conversation, tools, variables)
        if tools and "tools" not in source:
            warnings.warn("this chat template does not show tools to the model", stacklevel=2)
        # The template writes whatever special tokens it wants, so none may be added again.
        return self.encode(text, add_special_tokens=False) if tokenize else text

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tokenizer":
        return self

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("_native_tokenizer", "_added_tokens")
        return {key: value for key, value in vars(self).items() if key not in rebuilt}

    def __repr__(self) -> str:
        return f"Tokenizer({self._name!r})"

    @cached_property
    def _longest_token(self) -> int:
        return self._native_tokenizer.longest_token

    @cached_property
    def _added_tokens(self) -> frozenset[tuple[str, bool]]:
        """Each one's spelling, and whether it is special."""
        return frozenset(self._native_tokenizer.added_tokens().items())

    def _render(
        self,
        source: str,
        conversation: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        options: Mapping[str, Any],
    ) -> str:
        variables = {**self._config.special_tokens, **options}
        return template.render(
            source,
            conversation,
            tools=tools,
            add_generation_prompt=variables.pop("add_generation_prompt"),
            continue_final_message=variables.pop("continue_final_message"),
            variables=variables,
        )

    def _special_token_id(self, role: str) -> int | None:
        token = self._config.special_tokens.get(role)
        return None if token is None else self.token_to_id(token)

    def _choose_template(self, asked_for: str | None, *, has_tools: bool) -> str:
        templates = self._config.templates
        if asked_for is not None:
            if asked_for not in templates and "{" not in asked_for:
                raise RequestError(
                    f"{self._name} has no chat template named {asked_for!r}; "
                    f"it has {sorted(templates)}"
                )
            return templates.get(asked_for, asked_for)
        if has_tools and "tool_use" in templates:
            return templates["tool_use"]
        if "default" in templates:
            return templates["default"]
        if templates:
            raise RequestError(
                f"{self._name} has no default chat template: "
                f"pass one of {sorted(templates)} as chat_template"
            )
        raise RequestError(
            f"{self._name} has no chat template: use an instruction-tuned model, "
            "send a plain prompt, or pass a chat_template of your own"
        )


def loaded_tokenizer(native: _native.Tokenizer, location: Location) -> Tokenizer:
    """The tokenizer that an engine has read already."""
    tokenizer = Tokenizer.__new__(Tokenizer)
    tokenizer._adopt(native, location)
    return tokenizer


def encode_prompt(
    tokenizer: Tokenizer,
    text: str,
    max_seq_len: int | None,
    *,
    add_special_tokens: bool = True,
    text_spans: Sequence[tuple[int, int]] = (),
) -> list[int]:
    """`encode`, but text that cannot fit is refused first: megabytes of it take seconds.

    In a rendered chat, which needs no special tokens added, none is read at `text_spans`.
    """
    if max_seq_len is not None and len(text) > max_seq_len * tokenizer._longest_token:
        raise PromptTooLong(
            f"the prompt has {len(text)} characters, but max_seq_len allows {max_seq_len} "
            f"tokens, of {tokenizer._longest_token} characters at most"
        )
    if text_spans:
        return tokenizer._native_tokenizer.encode_with_text_spans(text, text_spans)
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)
