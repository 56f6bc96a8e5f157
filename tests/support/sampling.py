"""Prompts, parameters and comparisons for tests on the tiny checkpoints."""

import random

from scaffold_cpu import SamplingParams

ENDLESS = SamplingParams(ignore_eos=True, temperature=1.0)
"""With a long context, this runs until it is cancelled."""


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 259), k=length)


def exactly(max_tokens, **fields):
    """Parameters for just this many tokens, with their logprobs."""
    return SamplingParams(**{"ignore_eos": True, "logprobs": 0, **fields}, max_tokens=max_tokens)


def forcing(token_id, max_tokens, **fields):
    return SamplingParams(max_tokens=max_tokens, logit_bias={token_id: 100.0}, **fields)
