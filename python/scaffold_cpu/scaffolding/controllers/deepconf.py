"""DeepConf (Fu et al., 2025, "Deep Think with Confidence"), in its online form."""

import heapq
from typing import Any

import numpy as np

from scaffold_cpu.records import require_positive, require_share

from ..runtime.branches import fork
from ..runtime.controller import Controller, Steps
from ..runtime.tracing.notes import note
from ..tasks.task import GenerationTask, StreamGenerationTask, is_open_stream
from .native import as_streams, cancel_streams, require_started
from .vote import Drawing, MajorityVoteController

_TOP_LOGPROBS = 20
_STEP_TOKENS = 8


class DeepConfController(MajorityVoteController):
    """A vote weighted by confidence, which drops a sample as soon as it loses confidence.

    A sample's confidence is that of its worst `window` tokens. The first `warmup` samples (half,
    by default) run to the end, and the most confident share `keep` of them sets the bar. If the
    leader then has the share `consensus` of the weight, the vote is over. Otherwise the other
    samples run, and each is cancelled once it falls below the bar.
    """

    def __init__(
        self,
        generation_controller: Controller,
        default_sample_num: int = 8,
        *,
        warmup: int | None = None,
        window: int = 32,
        keep: float = 0.9,
        consensus: float = 0.95,
        **answer_hooks: Any,
    ) -> None:
        super().__init__(generation_controller, default_sample_num, **answer_hooks)
        require_positive(window=window, warmup=1 if warmup is None else warmup)
        require_share(keep=keep, consensus=consensus)
        self.warmup = warmup
        self.window = window
        self.keep = keep
        self.consensus = consensus

    def _sample(self, candidates: list[list[Any]], kwargs: dict[str, Any]) -> Drawing:
        samples = as_streams(candidates, _STEP_TOKENS)
        for sample in samples:
            sample.num_logprobs = _TOP_LOGPROBS
        warmup = self.warmup or (len(samples) + 1) // 2

        yield from self._run(samples[:warmup], kwargs, first_branch=0, bar=0.0)
        bar = float(np.quantile([self._confidence(s) for s in samples[:warmup]], 1 - self.keep))
        note("the warm-up has set the bar", bar=bar)
        voters = self._above(bar, samples[:warmup])
        weights = [group.votes for group in (yield from self._counted(voters))]
        # One sample always agrees with itself.
        if len(voters) < 2 or not weights or weights[0] < self.consensus * sum(weights):
            yield from self._run(samples[warmup:], kwargs, first_branch=warmup, bar=bar)
            voters += self._above(bar, samples[warmup:])
        voted = set(map(id, voters))
        drawn = [sample for sample in samples if sample.logprobs is not None]
        for sample in drawn:
            note(task=sample, score=self._confidence(sample), pruned=id(sample) not in voted)
        candidates[:] = [[sample] for sample in voters]
        return drawn

    def _run(
        self,
        samples: list[StreamGenerationTask],
        kwargs: dict[str, Any],
        first_branch: int,
        bar: float,
    ) -> Steps:
        branches = [[sample] for sample in samples]
        yield fork(self.generation_controller, branches, kwargs=kwargs, first_branch=first_branch)
        require_started(samples, self.generation_controller)
        while running := [sample for sample in samples if is_open_stream(sample)]:
            # A sample is judged only once it has filled a window.
            judged = [sample for sample in running if len(sample.logprobs or ()) >= self.window]
            yield from cancel_streams(sample for sample in judged if self._confidence(sample) < bar)
            yield [sample for sample in running if is_open_stream(sample)]

    def _above(self, bar: float, samples: list[StreamGenerationTask]) -> list[StreamGenerationTask]:
        return [sample for sample in samples if self._confidence(sample) >= bar]

    def _weight(self, sample: GenerationTask) -> float:
        return self._confidence(sample)

    def _confidence(self, sample: GenerationTask) -> float:
        """The lowest mean confidence of `window` tokens in a row."""
        if sample.logprobs is None:
            raise ValueError("DeepConf needs a worker that reports logprobs")
        # Kept on the sample, so that each token is looked at once.
        windows: _Windows = vars(sample).setdefault("confidence", _Windows(self.window))
        for alternatives in sample.logprobs[len(windows.sums) - 1 :]:
            windows.add(token_confidence(alternatives))
        return windows.worst


class _Windows:
    """The lowest mean of `size` values in a row, or the mean of all while there are fewer."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.sums = [0.0]
        self.worst = 0.0

    def add(self, value: float) -> None:
        self.sums.append(self.sums[-1] + value)
        count = len(self.sums) - 1
        size = min(self.size, count)
        mean = (self.sums[count] - self.sums[count - size]) / size
        self.worst = mean if count <= self.size else min(self.worst, mean)


def token_confidence(alternatives: dict[Any, Any]) -> float:
    """Minus the mean of the top logprobs: a model that is sure leaves little for the rest."""
    # The sampled token is listed even when it is not among the top ones.
    top: list[float] = heapq.nlargest(_TOP_LOGPROBS, (a.logprob for a in alternatives.values()))
    return -sum(top) / len(top)
