"""Token scores in the layouts of the chat and completions routes."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any

from scaffold_cpu import Logprob, Tokenizer

Scores = Mapping[int, Logprob]

# JSON has no infinity, and this is what OpenAI writes instead.
_LOWEST = -9999.0
# How far past its expected place a token is looked for in a prompt that was normalised.
_SLACK_CHARACTERS = 4


def chat_logprobs(
    tokenizer: Tokenizer, token_ids: Sequence[int], scores: Sequence[Scores], alternatives: int
) -> dict[str, Any]:
    def entry(token_id: int, score: Logprob) -> dict[str, Any]:
        data = tokenizer.token_bytes(token_id)
        return {"token": _spell(data), "logprob": _finite(score), "bytes": list(data)}

    content = [
        {
            **entry(token_id, options[token_id]),
            "top_logprobs": [entry(*option) for option in list(options.items())[:alternatives]],
        }
        for token_id, options in zip(token_ids, scores, strict=True)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Lays out one choice, piece by piece. Offsets count characters of prompt plus completion."""

    def __init__(self, tokenizer: Tokenizer, prompt: str, *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._skip_special_tokens = skip_special_tokens
        self._offset = len(prompt)
        self._decoder = _utf8_decoder()

    def of_prompt(self, token_ids: Sequence[int], scores: Sequence[Scores]) -> dict[str, list[Any]]:
        # Tokens need not spell their prompt: a tokenizer may add a BOS or a space, or normalise.
        offsets, offset, decoder = [], 0, _utf8_decoder()
        for token_id in token_ids:
            offsets.append(offset)
            piece = decoder.decode(self._tokenizer.token_bytes(token_id))
            for spelling, slack in ((piece, 0), (piece.lstrip(" "), 0), (piece, _SLACK_CHARACTERS)):
                found = self._prompt.find(spelling, offset, offset + len(spelling) + slack)
                if found >= 0:
                    offset = found + len(spelling)
                    break
        return self._layout(token_ids, scores, offsets)

    def of_output(self, token_ids: Sequence[int], scores: Sequence[Scores]) -> dict[str, list[Any]]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._offset)
            if not (self._skip_special_tokens and self._tokenizer.is_special(token_id)):
                self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        return self._layout(token_ids, scores, offsets)

    def _layout(
        self, token_ids: Sequence[int], scores: Sequence[Scores], offsets: list[int]
    ) -> dict[str, list[Any]]:
        # A prompt's first token has no scores, because nothing predicts it.
        pairs = zip(token_ids, scores, strict=True)
        return {
            "tokens": [_spell(self._tokenizer.token_bytes(token_id)) for token_id in token_ids],
            "token_logprobs": [_finite(options[id]) if options else None for id, options in pairs],
            "top_logprobs": [self._by_spelling(options) or None for options in scores],
            "text_offset": offsets,
        }

    def _by_spelling(self, options: Scores) -> dict[str, float]:
        by_spelling: dict[str, float] = {}
        for token_id, score in options.items():
            # Of two tokens that are spelt alike, the likelier comes first and stays.
            by_spelling.setdefault(_spell(self._tokenizer.token_bytes(token_id)), _finite(score))
        return by_spelling


def _spell(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(score: Logprob) -> float:
    return max(score.logprob, _LOWEST)


def _utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("replace")
