"""The tokens and logprobs of a few seeded requests, on the instruction set that is in use.

To record another one: SCAFFOLD_CPU_ISA=NAME python tests/release/golden_bits.py
"""

import json
import struct
from pathlib import Path

from scaffold_cpu import LLM, SamplingParams
from scaffold_cpu.engine.identity import arithmetic_isa

FOLDER = Path(__file__).parent / "golden_bits"
GOLDENS = Path(__file__).parents[1] / "goldens"
# Between them, every kind of layer and every format of weights.
MODELS = {
    "SmolLM2 q8": ("HuggingFaceTB/SmolLM2-135M-Instruct", "q8"),
    "llama f32": (GOLDENS / "families/llama", "none"),
    "llama q5": (GOLDENS / "families/llama", "q5"),
    "llama q4": (GOLDENS / "families/llama", "q4"),
    "gemma4": (GOLDENS / "families/gemma4_experts", "q8"),
    "gpt-oss": (GOLDENS / "families/gpt_oss_mxfp4", "auto"),
    "lfm2": (GOLDENS / "families/lfm2", "q8"),
    "qwen3.5": (GOLDENS / "families/qwen3_5", "q8"),
    "mixed gguf": (GOLDENS / "gguf/mixed.gguf", "auto"),
}
# Longer than a page of the cache.
PROMPT = [3 + 7 * position % 29 for position in range(37)]
REQUESTS = {
    "greedy": {},
    "filtered": {"seed": 1, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "n": 2},
    "penalised": {"seed": -2, "min_p": 0.01, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
}


def bits_of(name):
    """(instruction set, a line of `token:logprob` for each sample). A logprob is its f32 in hex."""
    model, quantization = MODELS[name]
    params = [
        SamplingParams(max_tokens=6, ignore_eos=True, logprobs=0, **fields)
        for fields in REQUESTS.values()
    ]
    with LLM(model, quantization=quantization) as llm:
        results = llm.generate([PROMPT] * len(params), params)
        lines = {
            f"{request} {output.index}": " ".join(
                f"{token}:{struct.pack('>f', scores[token].logprob).hex()}"
                for token, scores in zip(output.token_ids, output.logprobs, strict=True)
            )
            for request, result in zip(REQUESTS, results, strict=True)
            for output in result.outputs
        }
        return arithmetic_isa(), lines


if __name__ == "__main__":
    recorded = {name: bits_of(name) for name in MODELS}
    (isa,) = {isa for isa, _ in recorded.values()}
    lines = {name: samples for name, (_, samples) in recorded.items()}
    (FOLDER / f"{isa}.json").write_text(json.dumps(lines, indent=1) + "\n")
