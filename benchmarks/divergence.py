"""KL divergence of an engine's next-token distributions from stored reference ones."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from . import layout
from .workloads import Tokens

Logits = Callable[[Tokens], np.ndarray]


def read_passages(model: str, gsm8k_file: Path, count: int, length: int) -> list[Tokens]:
    """Cut the first problems of a GSM8K file, with their solutions, into equal runs of ids."""
    from tokenizers import Tokenizer  # only the peers' environment has it

    tokenizer = Tokenizer.from_file(str(layout.checkpoint(model) / "tokenizer.json"))
    wanted = count * length
    ids: Tokens = []
    for line in gsm8k_file.read_text(encoding="utf-8").splitlines():
        problem = json.loads(line)
        ids += tokenizer.encode(f"{problem['question']}\n{problem['answer']}\n\n").ids
        if len(ids) >= wanted:
            return [ids[i : i + length] for i in range(0, wanted, length)]
    raise ValueError(f"{gsm8k_file} has {len(ids)} tokens, and {wanted} are needed")


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def save_reference(logits: Logits, passages: list[Tokens], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    np.save(file.with_suffix(".npy"), [_log_softmax(logits(passage)) for passage in passages])
    # Written last, so that its presence means that the reference is whole.
    file.write_text(json.dumps(passages))


def compare(logits: Logits, file: Path) -> dict[str, float]:
    """Mean KL(reference || engine) in nats over every position, and how often the best agrees."""
    references = np.load(file.with_suffix(".npy"), mmap_mode="r")
    divergences, agreements = [], []
    for passage, reference in zip(json.loads(file.read_text()), references, strict=True):
        log_probs = _log_softmax(logits(passage))
        divergences.append((np.exp(reference) * (reference - log_probs)).sum(axis=-1))
        agreements.append(reference.argmax(axis=-1) == log_probs.argmax(axis=-1))
    return {"mean_kl": float(np.mean(divergences)), "same_top_token": float(np.mean(agreements))}
