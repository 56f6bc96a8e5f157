"""What the store keeps of one sample, in which form, and under which key."""

import hashlib
import itertools
import json
import struct
import sys
import zlib
from array import array
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from scaffold_cpu._native import Request
from scaffold_cpu.records import GenerationStep, Logprob, ModelInfo, PromptReport, States

CACHE_FULL = "kv_cache_full"
KEY_BYTES = 20
_SECTIONS = struct.Struct("<8Q")
_NO_REPORT = {"prompt_logprobs": None, "return_context_logits": None, "logits_from": None}


@dataclass
class SampleRecord:
    """What is known of one sample. Its steps get their request and index as they are replayed."""

    report: PromptReport | None = None
    steps: list[GenerationStep] = field(default_factory=list)
    """Those that did not end the sample, and so are the same under any token limit."""
    ending: GenerationStep | None = None
    """The step after those. One that met a token limit holds for that limit only."""

    @property
    def progress(self) -> int:
        """Of two records of one sample, the one that knows more has the greater."""
        ending = 0 if self.ending is None else 2 if self.ending.finish_reason == "stop" else 1
        return (self.report is not None) + 3 * len(self.steps) + ending

    @property
    def logit_bytes(self) -> int:
        logits = self.report.context_logits if self.report else None
        return 0 if logits is None else logits.nbytes

    def encode(self) -> bytes:
        """Columns of 32-bit numbers, which is what the engine computes, after a JSON header."""
        report, ending = self.report, self.ending
        steps = self.steps if ending is None else [*self.steps, ending]
        tokens = [step for step in steps if step.token_id is not None]
        tops = [step.top_logprobs for step in tokens if step.top_logprobs is not None]
        cached, prompt, logits, _ = report or PromptReport()
        header = {
            "texts": [step.text for step in steps],
            "thinking": [(step.thinking, step.in_thinking) for step in steps],
            "ending": ending and [ending.finish_reason, ending.stop_reason],
            "report": report and [cached, prompt is not None, logits is not None and logits.shape],
            "tops": len(tops),
        }
        rows = tops + (prompt or [])
        scores = [(token, *score) for row in rows for token, score in row.items()]
        sections = [
            json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode(),
            array("I", [step.token_id or 0 for step in tokens]).tobytes(),
            array("f", [step.log_prob or 0.0 for step in tokens]).tobytes(),
            array("I", map(len, rows)).tobytes(),
            *(array(kind, [s[at] for s in scores]).tobytes() for at, kind in enumerate("IfI")),
            b"" if logits is None else logits.tobytes(),
        ]
        return zlib.compress(b"".join([_SECTIONS.pack(*map(len, sections)), *sections]), 1)

    @classmethod
    def decode(cls, data: bytes) -> "SampleRecord":
        data = zlib.decompress(data)
        bounds = itertools.accumulate(_SECTIONS.unpack_from(data), initial=_SECTIONS.size)
        text, ids, logprobs, *columns, logits = (data[a:b] for a, b in itertools.pairwise(bounds))
        header, (lengths, tokens, values, ranks) = json.loads(text), map(array, "IIfI", columns)
        scores = zip(tokens, map(Logprob, values, ranks), strict=True)
        rows = [dict(itertools.islice(scores, length)) for length in lengths]
        tops, prompt = rows[: header["tops"]], rows[header["tops"] :]
        record = cls()
        for token, logprob, top, piece, (thinking, in_thinking) in itertools.zip_longest(
            array("I", ids), array("f", logprobs), tops, header["texts"], header["thinking"]
        ):
            drawn: dict[str, Any] = {"token_id": token, "log_prob": logprob, "top_logprobs": top}
            written = {"text": piece, "thinking": thinking, "in_thinking": in_thinking}
            record.steps.append(GenerationStep(request_id=0, index=0, **drawn, **written))
        if header["ending"]:
            last, (reason, stop) = record.steps.pop(), header["ending"]
            record.ending = replace(last, is_final=True, finish_reason=reason, stop_reason=stop)
        if header["report"]:
            cached, has_prompt, shape = header["report"]
            matrix = np.frombuffer(logits, np.float32).reshape(shape) if shape else None
            record.report = PromptReport(cached, prompt if has_prompt else None, matrix)
        return record

    def add_states(self, states: States, prompt_tokens: int) -> None:
        """The file keeps none. These are of the prompt's last tokens, and then of the sample's."""
        if self.report:
            self.report = self.report._replace(prompt_hidden_states=states[:prompt_tokens])
        predicting = states[prompt_tokens - 1 :]
        for at, state in enumerate(predicting[: len(self.steps)]):
            self.steps[at] = replace(self.steps[at], hidden_state=state)
        if self.ending and self.ending.token_id is not None:
            self.ending = replace(self.ending, hidden_state=predicting[-1])

    def token_ids(self, length: int | None = None) -> list[int | None]:
        return [step.token_id for step in self.steps[:length]]


@dataclass(frozen=True)
class RepeatableRequest:
    """A request that is seeded or greedy, and so has keys under which its samples are stored."""

    request: Request
    keys: list[bytes]
    """One for each sample. Greedy samples are all the same one. The file has the first
    `KEY_BYTES`, and the rest says which hidden states the sample has in memory."""
    budget: int
    """The most tokens that a sample can have."""
    fills_cache: bool
    """Whether it is the KV cache that sets the budget."""
    longest: int
    """The budget that it would have without `max_tokens`."""

    @classmethod
    def of(cls, request: Request, engine: bytes, info: ModelInfo) -> "RepeatableRequest | None":
        """None if it is not repeatable, or if the engine might refuse it.

        The engine has accepted whatever has a stored key, so only what a key leaves out needs
        checking: the token limit, `n` and the size of the cache.
        """
        is_scorer, prompt = info.num_labels is not None, request.prompt_tokens
        wanted = (
            0 if is_scorer else sys.maxsize if request.max_tokens is None else request.max_tokens
        )
        fits = prompt + min(wanted, 1) <= min(info.max_seq_len, info.kv_tokens)
        if not fits or request.seed is None and not request.is_greedy:
            return None
        if is_scorer and request.n > 1 or request.hidden_layers and not wanted:
            return None
        keyed = request if is_scorer else request.replace(n=1, max_tokens=None)
        keyed = keyed.replace(seed=None) if request.is_greedy else keyed
        states = b""
        if request.hidden_layers:
            if (request.logits_from or 0) >= prompt:
                return None
            states = ascii((request.hidden_layers, request.logits_from)).encode()
            keyed = keyed if request.scores_prompt else keyed.replace(logits_from=None)
        digest = hashlib.sha256(engine + keyed.content()).digest()
        draws = [0] * request.n if request.is_greedy else range(request.n)
        hashes = (hashlib.sha256(b"%b %d" % (digest, draw)).digest() for draw in draws)
        keys = [each[:KEY_BYTES] + states for each in hashes]
        allowed, capacity = min(wanted, info.max_seq_len - prompt), info.kv_tokens - prompt
        longest = min(info.max_seq_len, info.kv_tokens) - prompt
        return cls(request, keys, min(allowed, capacity), allowed > capacity, longest)

    def states(self, index: int, record: SampleRecord) -> tuple[Request, int]:
        """A request for the hidden states of a stored sample, and how many are the prompt's."""
        prompt, is_first = self.request.prompt, self.keys[index] == self.keys[0]
        reported = len(prompt[self.request.logits_from :]) if is_first else 1
        tokens: list[Any] = record.token_ids(self.longest)
        request = Request(
            prompt + tokens,
            max_tokens=0,
            hidden_layers=self.request.hidden_layers,
            logits_from=len(prompt) - reported,
        )
        return request, reported

    def rest(self, index: int, record: SampleRecord) -> Request:
        """A request for what `record` lacks of one sample."""
        is_first = self.keys[index] == self.keys[0]
        changes = {} if is_first and record.report is None else _NO_REPORT
        sample_index = 0 if is_first else index
        return self.request.replace(
            n=1, sample_index=sample_index, resume=record.token_ids(), **changes
        )

    def cut(self, record: SampleRecord, length: int) -> Request:
        """A request that computes nothing, but tells what text is held back after `length`."""
        changes: dict[str, Any] = {"n": 1, "resume": record.token_ids(length), **_NO_REPORT}
        changes["hidden_layers"] = None
        if length < self.budget:
            changes["max_tokens"] = length
            if length < self.request.min_tokens:  # Stops do not count yet.
                changes |= {"min_tokens": None, "stop": None, "stop_line": None}
        return self.request.replace(**changes)

    def ends_with(self, ending: GenerationStep, position: int) -> bool:
        """Whether a sample that has come to `position` would take this step next."""
        if ending.finish_reason != "length":
            return True
        by_cache = ending.stop_reason == CACHE_FULL
        return position + 1 == self.budget and by_cache == self.fills_cache
