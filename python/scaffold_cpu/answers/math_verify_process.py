"""The other end of `MathVerify`, run as a script. It ends when its parent does."""

import cmath
import faulthandler
import json
import logging
import os
import signal
import sys
import warnings
import zlib
from functools import lru_cache
from typing import Any

# If the parent is killed mid-comparison, the child ends itself after this long.
_ORPHAN_SECONDS = 60


@lru_cache(maxsize=4096)
def _read(text: str) -> tuple[list[Any], list[complex] | None]:
    from math_verify import parse  # type: ignore[import-untyped]

    # A box makes math-verify read the text as one expression. Its time-outs fail on Windows.
    parsed = parse(f"\\boxed{{{text}}}", parsing_timeout=None)
    if "=" in text and parsed and getattr(parsed[0], "is_number", False):
        # math-verify has kept only the right-hand side of an equation that it cannot parse.
        parsed = [text]
    try:
        return parsed, None if "%" in text else _sizes(parsed[0])
    except Exception:
        return parsed, None


def _sizes(formula: Any, shift: float = 0.5) -> list[complex]:
    """Its values at one arbitrary point. Raises if it is not made of numbers."""
    if getattr(formula, "is_Matrix", False) or type(formula).__name__ == "Tuple":
        return [size for part in formula for size in _sizes(part)]
    point = {s: shift + zlib.crc32(s.name.lower().encode()) / 2**32 for s in formula.free_symbols}
    return [complex(formula.evalf(30, subs=point, chop=False))]


def _key(formula: Any) -> complex:
    """Equal formulas have the same. An equation's is a ratio, since it may be scaled."""
    if getattr(formula, "is_Relational", False):
        difference = formula.lhs - formula.rhs
        return _sizes(difference)[0] / _sizes(difference, 1.5)[0]
    if hasattr(formula, "as_coeff_Mul") or getattr(formula, "is_Matrix", False):
        return sum(size for size in _sizes(formula) if cmath.isfinite(size))
    return sum(map(_key, formula.args))


def _keys(text: str) -> list[float]:
    try:
        key = _key(_read(text)[0][0])
        return [key.real + key.imag]
    except Exception:
        return []


def _far_apart(a: complex, b: complex) -> bool:
    # Where terms cancel exactly, SymPy leaves a trace of rounding in place of 0.
    return abs(a - b) > max(1e-5 * max(abs(a), abs(b)), 1e-100)


def _equivalent(reference: str, answer: str) -> bool:
    from math_verify import verify

    (gold, ours), (target, theirs) = _read(reference), _read(answer)
    # math-verify rounds to six decimals, which makes all tiny numbers equal. This is quicker, too.
    if ours and theirs and len(ours) == len(theirs) and any(map(_far_apart, ours, theirs)):
        return False
    return bool(verify(gold, target, timeout_seconds=None))


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    logging.disable()
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr
    # The first comparison loads the parser, which must not count against an answer.
    _equivalent("x + x", "2x")
    print("ready", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            faulthandler.dump_traceback_later(_ORPHAN_SECONDS, exit=True, file=nowhere)
            for text in (texts := json.loads(line)):
                _read(text)
                print("read", file=replies, flush=True)
            print(
                json.dumps((_equivalent if texts[1:] else _keys)(*texts)), file=replies, flush=True
            )
            faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve()
