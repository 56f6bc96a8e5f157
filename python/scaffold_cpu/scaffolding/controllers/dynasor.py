"""Dynasor (Fu et al., 2024, "Efficiently Serving LLM Reasoning Programs with Certaindex")."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from scaffold_cpu import RequestError
from scaffold_cpu.answers import SameAnswer, extract_answer, extract_answer_from_boxed, same_value
from scaffold_cpu.records import require_positive
from scaffold_cpu.text import THINK, open_markers

from ..runtime.controller import Controller, Steps
from ..runtime.tracing.notes import mark_samples, note
from ..tasks.prompts import prompt_token_ids
from ..tasks.settings import refuse_guide
from ..tasks.task import (
    GenerationTask,
    StreamGenerationTask,
    adopt_output,
    is_open_stream,
    split_output,
)
from .native import as_streams, cancel_streams, require_started
from .vote import compared

_PROBE = "So the final answer is \\boxed{"
_PROBE_TOKENS = 20
_CHUNK_TOKENS = 32
# Thinking opens by restating the problem, and meanwhile a model gives the same guess each time.
_CHUNKS_IN_THINKING = 3
_HESITATION = re.compile(r"\b(?:wait|hmm+|but|maybe|hold on)\b", re.IGNORECASE)


class DynasorController(Controller):
    """Stops one chain of reasoning once its answer has settled.

    Every `chunk_size` tokens, a side branch makes the model state its answer so far. When the
    last `certainty_threshold` of these probes agree, the chain is cancelled and ends with that
    answer. By default a chunk is 32 tokens, or 96 while the model is thinking. The result's
    metadata has `probes`, the answers in order, and `stopped_early`.
    """

    _inner = ("generation_controller",)
    _shared = ("tokenizer", "same_answer")

    def __init__(
        self,
        generation_controller: Controller,
        tokenizer: Any,
        *,
        certainty_threshold: int = 3,
        chunk_size: int | None = None,
        same_answer: SameAnswer = same_value,
    ) -> None:
        super().__init__()
        self._chunks_in_thinking = _CHUNKS_IN_THINKING if chunk_size is None else 1
        chunk_size = _CHUNK_TOKENS if chunk_size is None else chunk_size
        require_positive(certainty_threshold=certainty_threshold, chunk_size=chunk_size)
        self.generation_controller = generation_controller
        self.tokenizer = tokenizer
        self.certainty_threshold = certainty_threshold
        self.chunk_size = chunk_size
        self.same_answer = same_answer

    def process(self, tasks: Sequence[GenerationTask], **kwargs: Any) -> Steps:
        (chain,) = as_streams([copy.deepcopy(tasks)], self.chunk_size)
        prompt_ids = prompt_token_ids(chain, self.tokenizer)
        yield from self.generation_controller.process([chain], **kwargs)
        require_started([chain], self.generation_controller)
        refuse_guide(chain, "Dynasor")

        probes: list[str | None] = []
        chunks = 0
        while is_open_stream(chain):
            chunks += 1
            if chunks % self._chunks_in_thinking and split_output(chain).unfinished:
                yield [chain]
                continue
            lead = _lead_in(chain) + _PROBE
            probe = GenerationTask(
                worker_tag=chain.worker_tag,
                input_tokens=prompt_ids + self._ids_of(chain) + self._encode(lead),
                max_tokens=_PROBE_TOKENS,
                temperature=0.0,
                stop=["\n"],
            )
            try:
                yield [probe]
            except RequestError:
                # A probe no longer fits the context, so the chain is about to end anyway.
                probe.output_str = ""
            boxed = _boxed_answer(probe.output_str or "")
            probes.append(boxed and extract_answer(f"\\boxed{{{boxed}}}"))
            yield from compared(probes[-self.certainty_threshold :], self.same_answer)
            if self._settled(probes):
                note("the answer has settled", answer=probes[-1])
                yield from cancel_streams([chain])
                self._conclude(chain, f"{lead}{boxed}}}")
            else:
                yield [chain]

        adopt_output(tasks[0], chain)
        mark_samples(self, tasks[0], chain)
        tasks[0].customized_result_fields.update(probes=probes, stopped_early=chain.cancel_flag)

    def _settled(self, probes: list[str | None]) -> bool:
        recent = [answer for answer in probes[-self.certainty_threshold :] if answer]
        return len(recent) == self.certainty_threshold and all(
            self.same_answer(recent[0], answer) for answer in recent[1:]
        )

    def _conclude(self, chain: StreamGenerationTask, ending: str) -> None:
        chain.output_tokens = self._ids_of(chain) + self._encode(ending)
        chain.output_str = (chain.output_str or "") + ending
        chain.finish_reason = "stop"
        # The ending was not sampled, so scores that cover every token do not exist.
        chain.logprobs = chain.cumulative_logprob = None

    def _ids_of(self, chain: StreamGenerationTask) -> list[int]:
        # Text tokenised again might differ and miss the cache, but a server may give only text.
        return chain.output_tokens or self._encode(chain.output_str or "")

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))


def _lead_in(chain: StreamGenerationTask) -> str:
    """Only a reply counts as an answer, so the thinking is closed first."""
    if not split_output(chain).unfinished:
        return "\n\n"
    markers = open_markers(chain.output_str or "") or open_markers(chain.input_str or "")
    return (markers or THINK).closing


def _boxed_answer(reply: str) -> str | None:
    """What a probe put in the box, unless it left the box open or went on to doubt it."""
    if _HESITATION.search(reply):
        return None
    return (extract_answer_from_boxed(_PROBE + reply) or "").strip() or None
