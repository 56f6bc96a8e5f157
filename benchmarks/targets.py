"""What we aim for, and which peers each of our weight formats is held against."""

import statistics

from .engines import GGUF_TYPES
from .workloads import WORKLOADS

# The first of each list is the one whose accuracy we must match.
RIVALS = {
    "ours:q8": ["llama.cpp:Q8_0", "openvino:int8"],
    "ours:q4": ["llama.cpp:Q4_0", "openvino:int4"],
    **{f"ours:{kind}": [f"llama.cpp:{kind}"] for kind in GGUF_TYPES},
}

# Our speed over the faster rival's. Everywhere else, the aim is to lead.
_MARGINS = {
    ("360M", "ours:q8"): dict(zip(WORKLOADS, (1.2, 1.2, 1.4, 1.8, 1.8), strict=True)),
    ("360M", "ours:q4"): dict(zip(WORKLOADS, (1.4, 1.5, 2.0, 2.3, 2.3), strict=True)),
}
VOTE_OVER_BASELINE = 5.0
HTTP_OVER_IN_PROCESS = 0.9
LOAD_SECONDS = {"360M": 2.0}


def speed_ratio_target(model: str, engine: str, workload: str) -> float:
    return _MARGINS.get((model, engine), {}).get(workload, 1.0)


def kl_ratio_limit(engine: str) -> float:
    """Our own rounding may lose no more than llama.cpp's; the same file, a fifth more."""
    return 1.2 if engine.partition(":")[2] in GGUF_TYPES else 1.0


def resident_bytes_limit(weight_bytes: int) -> float:
    return 1.2 * weight_bytes + 150e6


def speed_ratio(ours: list[float], rivals: list[list[float]]) -> float:
    """The median, over rounds, of our speed over that of the rival with the best median."""
    fastest = max(rivals, key=statistics.median)
    return statistics.median(a / b for a, b in zip(ours, fastest, strict=True))
