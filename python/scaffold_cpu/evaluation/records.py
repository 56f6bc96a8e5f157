"""What an evaluation keeps: a run, its result for each problem, and their samples."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import PurePath
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One attempt at a problem, whether the controller chose it or not."""

    branch: list[int]
    text: str
    answer: str
    correct: bool
    tokens: int
    # Whether it ends at the token limit.
    truncated: bool
    # Whether it ends before the reply, and so has no answer.
    ended_in_thinking: bool = False
    # How many characters at the start of `text` come before the reply.
    thinking: int | None = None
    # In a vote, the samples of a problem that agree have the same number. None abstains.
    group: int | None = None
    # In best-of-N or a weighted vote, what the scorer made of it.
    score: float | None = None
    # Of a program: the test that it failed, and how.
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class Trial:
    """How a method did on a problem with fewer samples, if that took a run of its own."""

    samples: int
    correct: bool
    any_correct: bool
    tokens: int
    prefill_tokens: int | None = None


@dataclass(frozen=True)
class Result:
    # The problem's position in its file, from 0.
    index: int
    fingerprint: str
    expected: str
    answer: str
    correct: bool
    # Whether the text ends at the token limit.
    truncated: bool
    # What the controller received, in all of its samples and probes.
    tokens: int
    # Generated before a cancel reached the engine, and never seen. It varies with timing.
    discarded_tokens: int
    prompt_tokens: int
    # Seconds from the start of the run, with those of earlier calls on its file added.
    elapsed: float
    text: str

    # Results that version 1 of the format held have none of the rest.
    _: KW_ONLY
    question: str = ""
    thinking: int | None = None
    # What version 1 knew the problem by: its question cell and its answer, and no other column.
    released_fingerprint: str | None = None
    # The prompt tokens that all models computed, and those that they found in their caches.
    prefill_tokens: int | None = None
    cached_tokens: int | None = None
    # The part of `prefill_tokens` that a judge or a reward model computed.
    scoring_tokens: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    trace: dict[str, Any] | None = None
    # A digest of the references, the kind of answer and whatever else decided its verdicts.
    graded_with: str | None = None
    failure: str | None = None

    @property
    def any_correct(self) -> bool:
        return self.correct or any(sample.correct for sample in self.samples)


@dataclass(frozen=True)
class Run:
    # Whatever the user chose that can change an answer, with defaults spelt out.
    settings: dict[str, Any]
    results: list[Result]

    _: KW_ONLY
    # The sample counts of its curve, in order. The results are those of the last.
    counts: list[int] = field(default_factory=list)
    # What the model and the calendar supplied. A resumed run takes these from its file.
    defaults: dict[str, Any] = field(default_factory=dict)
    # What computed it: the weights, the build, the instruction set and the KV cache's size.
    engine: dict[str, Any] = field(default_factory=dict)
    # How its file was read: how many rows have each layout of columns, and each kind of answer.
    mapping: dict[str, Any] = field(default_factory=dict)

    @property
    def is_code(self) -> bool:
        return "code" in self.mapping.get("kinds", ())

    @property
    def name(self) -> str:
        strategy, samples = str(self.settings.get("strategy")), self.settings.get("samples")
        name = strategy if samples in (None, 1) else f"{strategy} of {samples}"
        options = self.settings.get("options")
        scorer = options.get("scorer") if isinstance(options, dict) else None
        scorer = scorer or PurePath(str(self.settings.get("reward_model") or "")).name
        return f"{name}, by {scorer}" if scorer else name


def differences(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The settings that differ. One that is absent counts as None, as in a file from before it."""
    return {name: (a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)}
