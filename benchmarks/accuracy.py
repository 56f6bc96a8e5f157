"""How far each engine's rounding moves its predictions from those of transformers in f32."""

import hashlib
import sys
from pathlib import Path

from . import layout
from .engines import BASELINE, Engine
from .peer_settings import best_settings
from .process import EngineProcess


def _reference(model: str, text_file: Path, passages: tuple[int, int], threads: int) -> Path:
    count, length = passages
    digest = hashlib.sha256(text_file.read_bytes()).hexdigest()[:12]
    file = layout.PEERS / "references" / f"{model}-{digest}-{count}x{length}.json"
    if not file.exists():
        with EngineProcess(BASELINE, model, threads) as process:
            process.call(
                "save_reference",
                model=model,
                text_file=str(text_file),
                count=count,
                length=length,
                file=str(file),
            )
    return file


def measure(
    model: str, engines: list[Engine], text_file: Path, passages: tuple[int, int], threads: int
) -> list[dict]:
    """`passages` is their number and their length."""
    reference = _reference(model, text_file.resolve(), passages, threads)
    rows = []
    for engine in engines:
        if engine == BASELINE:
            continue
        with EngineProcess(engine, model, threads, best_settings(engine, "vote")) as process:
            rows.append({"engine": str(engine), **process.call("compare", file=str(reference))})
        print(f"{model} {engine}: mean KL {rows[-1]['mean_kl']:.5f}", file=sys.stderr)
    return rows
